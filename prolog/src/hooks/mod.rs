//! The four Slurm hooks. Only a strict job's refusal exits with anything but 0.

mod controller;
mod node;
mod perform;
mod step;

use std::path::Path;
use std::time::{Duration, Instant};

use host::config::Config;
use libpower::request::Request;
use libpower::units::JobId;
use slurm::environment;
use tracing::{error, warn};

use crate::guard;
use crate::outcome::{Status, log_broken_config};

pub use perform::perform;
pub use step::{check, requeue, run as step, yield_clocks};

/// A slow EpilogSlurmctld stalls scheduling, and the server notices an ending without it.
const CONTROLLER_EPILOG_LIMIT: Duration = Duration::from_millis(250);

pub fn run(context: &str, config_path: Option<&Path>) -> Status {
    let status = std::panic::catch_unwind(|| dispatch(context, config_path));
    status.ok().flatten().unwrap_or(Status::Done)
}

fn dispatch(context: &str, config_path: Option<&Path>) -> Option<Status> {
    let began = Instant::now();
    if context == "prolog_slurmd"
        && environment::devices().names.is_empty()
        && environment::request().0 == Request::NONE
    {
        return None;
    }
    let config = Config::load(config_path).or_else(Config::last_good);
    let config = config.inspect_err(|error| error!("{error}")).ok()?;
    host::log::set_level(config.log.level);
    log_broken_config(&config);
    let Some(job) = environment::job() else {
        error!("SLURM_JOB_ID is not set; this program is for Slurm to run");
        return None;
    };
    match context {
        "prolog_slurmctld" | "epilog_slurmctld"
            if config.server.url.is_empty() && config.dps.is_none() => {}
        "prolog_slurmctld" => {
            give_up_after(context, job.id, controller::prolog_limit(&config));
            return Some(controller::prolog(&config, job, began));
        }
        "epilog_slurmctld" => {
            give_up_after(context, job.id, CONTROLLER_EPILOG_LIMIT);
            return Some(controller::epilog(&config, job, began));
        }
        "prolog_slurmd" => node::prolog(&config, job),
        "epilog_slurmd" => node::epilog(&config, job),
        _ => warn!(
            "it has no work as {context}; use it as Prolog, Epilog, PrologSlurmctld and \
             EpilogSlurmctld"
        ),
    }
    None
}

fn give_up_after(context: &str, job: JobId, limit: Duration) {
    let seconds = limit.as_secs_f32();
    let message = format!("job {job}: the {context} hook did not answer within {seconds} s");
    guard::exit_after(limit, message);
}
