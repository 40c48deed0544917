//! `gpupower-hook close`, which the plugin starts as a job ends. It prints the job's closing line, if one is due.
//!
//! The plugin waits for less than a second, so every source has a part of that time and the next one stands in for it.

use std::time::{Duration, Instant};

use api::calls::CloseJob;
use api::client::Client;
use host::config::Config;
use host::node_files::NodeFiles;
use host::system::{node_name, now};
use libpower::allocation::NodeAllocation;
use libpower::report::{Closing, RunReport};
use libpower::run::runs_of;
use libpower::units::JobId;
use libpower::usage::Tariffs;
use slurm::environment;

use crate::guard;
use crate::hooks::perform;
use crate::node::NodeContext;
use crate::outcome::{self, HookError, Status};
use crate::task::Work;

const TIME_FOR_THIS_NODE: Duration = Duration::from_millis(250);
const TIME_IN_ALL: Duration = Duration::from_millis(800);
const POLL: Duration = Duration::from_millis(20);

pub fn run(config: Config) -> Result<Status, HookError> {
    let deadline = Instant::now() + TIME_IN_ALL;
    let mut closing = Closing {
        job_id: JobId(environment::number("SLURM_JOB_ID").ok_or(HookError::NotFromPlugin)?),
        is_wanted: environment::variable("GPUPOWER_IS_WANTED").is_some(),
        has_ended: environment::variable("GPUPOWER_HAS_ENDED").is_some(),
    };
    if !closing.has_ended
        && (closing.is_wanted || closing.consider(&local_allocations(&config, closing)))
    {
        let read = guard::wait_at_most(TIME_FOR_THIS_NODE, || {
            if let Ok(mut node) = NodeContext::new(config.clone(), &node_name()) {
                perform(&mut node, closing.job_id, Work::ReadTotals);
            }
        });
        // The line says so if it has only older readings.
        read.ok();
    }
    let time_left = deadline.saturating_duration_since(Instant::now());
    let asked = Client::of(&config).map(|client| client?.call(&CloseJob { closing }, time_left));
    let line = match asked {
        Some(Ok(line)) => line,
        Some(Err(_)) => local_line(&config, closing, deadline)
            .or_else(|| unknown(closing, "gpupowerd did not answer in time", "later")),
        None if NodeFiles::all(&config.state_dir).is_ok_and(|nodes| nodes.is_empty()) => unknown(
            closing,
            "the cluster runs no gpupowerd",
            "on one of its nodes",
        ),
        None => local_line(&config, closing, deadline),
    };
    Ok(line.map_or(Status::Done, |line| outcome::print(&line)))
}

/// Those of the job's latest run, on the nodes whose files are on this machine.
fn local_allocations(config: &Config, closing: Closing) -> Vec<NodeAllocation> {
    let nodes = NodeFiles::all(&config.state_dir).unwrap_or_default();
    let allocations = nodes
        .iter()
        .flat_map(|files| files.job_allocations(closing.job_id).unwrap_or_default());
    let latest = runs_of(allocations.collect(), &config.policy)
        .into_iter()
        .next();
    latest
        .map(|(_, allocations)| allocations)
        .unwrap_or_default()
}

fn local_line(config: &Config, mut closing: Closing, deadline: Instant) -> Option<String> {
    let mut allocations = local_allocations(config, closing);
    if !closing.consider(&allocations) {
        return None;
    }
    while closing.has_ended
        && allocations.iter().any(NodeAllocation::is_open)
        && Instant::now() < deadline
    {
        std::thread::sleep(POLL);
        allocations = local_allocations(config, closing);
    }
    let nodes = environment::number("SLURM_JOB_NUM_NODES").unwrap_or(0) as usize;
    let missing_nodes = nodes.saturating_sub(allocations.len());
    let tariffs = Tariffs::of_allocations(&allocations);
    let (run, allocations) = runs_of(allocations, &config.policy).into_iter().next()?;
    let report = RunReport::new(run, allocations, &tariffs, now());
    closing
        .is_due(&report)
        .then(|| report.closing_line(missing_nodes, now()))
}

fn unknown(closing: Closing, why: &str, when: &str) -> Option<String> {
    let job = closing.job_id;
    let line =
        format!("job {job} has no figures here, because {why}; run `gpupower job {job}` {when}");
    closing.is_wanted.then_some(line)
}
