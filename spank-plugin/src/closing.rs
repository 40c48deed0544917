//! Ends a job's output with one line of what it used: a batch job's from slurmstepd, and any other's from srun or salloc.

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use host::config::Config;
use host::node_files::NodeFiles;

use crate::environment::{FOR_STEP, set_variable};
use crate::job::JobFiles;
use crate::spank::{self, Spank, SpankContext, SpankItem};
use crate::{helper, step};

/// Tells a step that its srun cannot get the figures.
const LEFT_TO_NODE: &str = "GPUPOWER_CLOSES";

/// The srun or salloc that makes a job.
struct Submitter {
    process: u32,
    /// The id of the job that this one is submitted from.
    outer_job: Option<String>,
    is_wanted: bool,
}

static SUBMITTER: OnceLock<Submitter> = OnceLock::new();

/// In srun and salloc, before they make a job.
pub fn prepare(spank: &Spank, has_options: bool) {
    let joins_a_job = std::env::args_os().any(|it| it.as_encoded_bytes().starts_with(b"--jobid"));
    let config = Config::load(spank.argument("config").map(Path::new));
    let Ok(config) = config.or_else(Config::last_good) else {
        return;
    };
    if joins_a_job || config.jobs.closing_line == Some(false) {
        return;
    }
    let is_on_a_node = || NodeFiles::all(&config.state_dir).is_ok_and(|nodes| !nodes.is_empty());
    if spank::context() == SpankContext::Local && config.server.url.is_empty() && !is_on_a_node() {
        return set_variable(&format!("{FOR_STEP}{LEFT_TO_NODE}"), Some("1"));
    }
    SUBMITTER.get_or_init(|| Submitter {
        process: std::process::id(),
        outer_job: std::env::var("SLURM_JOB_ID").ok(),
        is_wanted: has_options || config.jobs.closing_line == Some(true),
    });
}

pub fn at_exit(spank: &Spank) {
    if spank::context() == SpankContext::Remote {
        if spank.step_id() == Some(step::BATCH_STEP) {
            tell_from_node(spank);
        }
    } else if let Some(submitter) = SUBMITTER.get()
        && submitter.process == std::process::id()
        // Both commands set it in their own environment once they have their job.
        && let Ok(job) = std::env::var("SLURM_JOB_ID")
        && submitter.outer_job.as_ref() != Some(&job)
    {
        let mut command = helper::as_user(spank, "close");
        command.env("GPUPOWER_HAS_ENDED", "1");
        tell(command, &job, submitter.is_wanted);
    }
}

/// Without a server, only a job's nodes have its figures, so its first one speaks for an srun elsewhere.
pub fn after_last_task(spank: &Spank) {
    if spank
        .job_variable(&format!("{FOR_STEP}{LEFT_TO_NODE}"))
        .is_some()
        && spank.step_id() == Some(0)
        && spank.item(SpankItem::NodeInStep) == Some(0)
    {
        tell_from_node(spank);
    }
}

fn tell_from_node(spank: &Spank) {
    let Ok(job) = JobFiles::open(spank) else {
        return;
    };
    let allocation = job
        .open_entry()
        .ok()
        .flatten()
        .map(|entry| entry.allocation);
    let nodes = spank
        .job_variable("SLURM_JOB_NUM_NODES")
        .unwrap_or_default();
    // A heterogeneous job may have all its GPUs in later parts.
    let is_heterogeneous = spank.job_variable("SLURM_HET_SIZE").is_some();
    let mut is_wanted = job.closing_line == Some(true);
    let (mut may_be_due, mut was_stopped) = (is_heterogeneous, false);
    if let Some(allocation) = allocation {
        was_stopped = allocation.job_policy.refusal.is_some()
            || allocation.request.strict && !allocation.satisfied;
        is_wanted |= allocation.gave_options();
        may_be_due |= is_wanted || nodes != "1" || allocation.was_held_back();
    }
    if may_be_due
        && !was_stopped
        && job.closing_line != Some(false)
        && let Ok(mut command) = helper::on_node(&job, "close")
    {
        command.env("SLURM_JOB_NUM_NODES", nodes);
        tell(command, &job.id.to_string(), is_wanted);
    }
}

fn tell(mut command: Command, job: &str, is_wanted: bool) {
    command.env("GPUPOWER_IS_WANTED", if is_wanted { "1" } else { "" });
    match helper::answer_of(command) {
        Some(line) if !line.is_empty() => spank::tell(&line),
        None if is_wanted => spank::tell(&format!(
            "job {job} has no figures yet; see `gpupower job {job}` later"
        )),
        _ => {}
    }
}
