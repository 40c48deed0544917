//! The four Slurm hooks. Only a strict job's refusal exits with anything but 0.

mod controller;
mod node;
mod step;

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use api::hook_time::{self, Hook};
use host::config::Config;

use libpower::request::Request;
use libpower::units::JobId;

use node::OpenDriver;
pub use node::restore;
pub use step::run as step;

use crate::entry::Status;
use crate::guard::{self, Mishap, run_within};
use crate::station::open_driver;
use crate::{HookError, environment, log};

/// A slow EpilogSlurmctld stalls scheduling, and the server notices an ending without it.
const CONTROLLER_EPILOG_LIMIT: Duration = Duration::from_millis(250);
/// For the bookkeeping that is left when NVML has hung or crashed.
const SECOND_TRY_LIMIT: Duration = Duration::from_secs(4);

pub fn run(context: &str, config_path: Option<&Path>) -> Status {
    hook_time::start();
    guard::use_one_heap();
    let status = std::panic::catch_unwind(|| dispatch(context, config_path));
    status.ok().flatten().unwrap_or(Status::Done)
}

fn dispatch(context: &str, config_path: Option<&Path>) -> Option<Status> {
    if context == "prolog_slurmd"
        && environment::devices().is_empty()
        && environment::request().0 == Request::NONE
    {
        return None;
    }
    let config = Config::load(config_path).map_err(log::problem).ok()?;
    let job = environment::job()
        .ok_or("SLURM_JOB_ID is not set; this program is for Slurm to run")
        .map_err(log::problem)
        .ok()?;
    let id = job.id;
    let give_up_after = |limit| {
        guard::exit_after(
            limit,
            format_args!("job {id}: the {context} hook {}", Mishap::Hung(limit)),
        )
    };
    let node_hook = match context {
        "prolog_slurmctld" | "epilog_slurmctld"
            if config.server.url.is_none() && config.dps.is_none() =>
        {
            return None;
        }
        "prolog_slurmctld" => {
            give_up_after(controller::prolog_limit(&config));
            hook_time::tell_with_next_call(Hook::PrologSlurmctld);
            return Some(controller::prolog(&config, job));
        }
        "epilog_slurmctld" => {
            give_up_after(CONTROLLER_EPILOG_LIMIT);
            hook_time::tell_with_next_call(Hook::EpilogSlurmctld);
            return Some(controller::epilog(&config, job));
        }
        "prolog_slurmd" => node::prolog,
        "epilog_slurmd" if node::has_work_at_epilog(&config, &job) => node::epilog,
        "epilog_slurmd" => return None,
        _ => {
            log::problem(format_args!(
                "it has no work as {context}; use it as Prolog, Epilog, PrologSlurmctld and \
                 EpilogSlurmctld"
            ));
            return None;
        }
    };
    with_second_try(&config, job.id, |driver| node_hook(&config, &job, driver));
    None
}

/// Does a node's work under the deadline. If NVML hangs or crashes, the bookkeeping is done again without it.
fn with_second_try(
    config: &Config,
    job: JobId,
    work: impl Fn(OpenDriver) -> Result<(), HookError>,
) {
    let complain = |what: &dyn Display| log::problem(format_args!("job {job}: {what}"));
    let attempt = |limit, driver: OpenDriver| {
        let status = run_within(limit, || {
            work(driver)
                .map_err(|error| complain(&error))
                .is_err()
                .into()
        });
        status
            .inspect_err(|mishap| complain(&format_args!("the hook {mishap}")))
            .err()
    };
    if let Some(mishap) = attempt(config.hook.deadline.0, &|| open_driver(config)) {
        attempt(SECOND_TRY_LIMIT, &|| Err(format!("it {mishap}")));
    }
}
