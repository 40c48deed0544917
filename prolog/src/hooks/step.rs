//! `gpupower-hook step`: the plugin starts it for a step that has options of its own.
//!
//! It applies them, writes one line, waits for its input to close, and gives the job its settings back.
//! It lives that long because the step's end is only known inside the job's device cgroup, where NVML is half blind.

use std::io::{Read, Write};

use host::config::Config;
use host::system::node_name;
use libpower::hold::Step as JobStep;
use libpower::node::Record;
use libpower::units::{JobId, StepId};

use super::node::{OpenDriver, exchange, wait_limit};
use super::with_second_try;
use crate::converge::{Link, Step};
use crate::entry::Status;
use crate::station::Station;
use crate::{HookError, environment, guard};

pub fn run(config: &Config) -> Result<Status, HookError> {
    let ids = environment::number("SLURM_JOB_ID").zip(environment::number("SLURM_STEP_ID"));
    let (job, id) = ids
        .ok_or_else(|| HookError::Incomplete("`step` is for the SPANK plugin to run".to_owned()))?;
    if !guard::leave_parent() {
        return Ok(Status::Done);
    }
    let (request, notices) = environment::request();
    let step = JobStep {
        id: StepId(id),
        request,
        notices,
        gpus: Vec::new(),
        keeper_pid: std::process::id(),
    };
    let devices = environment::indices("SLURM_STEP_GPUS");
    let start = |record: &mut Record| record.start_step(JobId(job), step.clone(), &devices);
    with_second_try(config, JobId(job), |driver| {
        change(config, JobId(job), driver, &start)
    });

    // The plugin may be gone, and then its step is over too.
    std::io::stdout().write_all(b"started\n").ok();
    std::io::stdin().read_exact(&mut [0]).ok();

    let end = |record: &mut Record| record.end_steps(|other| other.keeper_pid == step.keeper_pid);
    with_second_try(config, JobId(job), |driver| {
        change(config, JobId(job), driver, &end)
    });
    Ok(Status::Done)
}

fn change(
    config: &Config,
    job: JobId,
    driver: OpenDriver,
    change: &dyn Fn(&mut Record),
) -> Result<(), HookError> {
    let wait_until = wait_limit(config);
    let mut station = Station::new(config, &node_name(), driver())?;
    let known = station.files.read_record()?.inventory;
    // A report from inside a cgroup would tell the server that the other GPUs were taken out.
    if station
        .gpus
        .as_ref()
        .is_ok_and(|(_, seen)| seen.gpus.len() + seen.unreadable.len() < known.gpus.len())
    {
        station.gpus = Err("this step's slurmstepd cannot see all of the node's GPUs".to_owned());
    }
    let link = if config.server.url.is_some() {
        Link::AboutToAsk
    } else {
        Link::Down
    };
    let report = station.converge(Step {
        change,
        ..Step::after(link)
    })?;
    exchange(&station, report, Some((job, wait_until)))
}
