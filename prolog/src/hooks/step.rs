//! `gpupower-hook check`, `yield-clocks`, `step` and `requeue`, which the plugin starts before a step's tasks.
//!
//! Each writes one line when the plugin may go on. `step` then waits for its input to close, which also happens
//! when slurmstepd dies, and gives the job its settings back.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use host::config::Config;
use host::system::node_name;
use libpower::allocation::JobStep;
use libpower::request::Request;
use libpower::units::{JobId, StepId};
use slurm::commands::Slurm;
use slurm::environment;

use super::perform::{needs_check, perform};
use crate::guard;
use crate::node::NodeContext;
use crate::outcome::{HookError, Status};
use crate::task::Work;

/// Longer than a backup controller takes to take over, which is `SlurmctldTimeout`: 120 s by default.
const TIME_TO_REQUEUE: Duration = Duration::from_secs(300);
const TIME_FOR_ONE_TRY: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

fn number(variable: &str) -> Result<u32, HookError> {
    environment::number(variable).ok_or(HookError::NotFromPlugin)
}

/// The plugin may be gone, and then its step is over too.
fn let_plugin_go_on() {
    std::io::stdout().write_all(b"started\n").ok();
}

pub fn check(config: Config) -> Result<Status, HookError> {
    perform_once(config, Work::Check(environment::request().0))
}

pub fn yield_clocks(config: Config) -> Result<Status, HookError> {
    perform_once(config, Work::YieldClocks)
}

fn perform_once(config: Config, work: Work) -> Result<Status, HookError> {
    let job = JobId(number("SLURM_JOB_ID")?);
    if guard::leave_parent() {
        let mut node = NodeContext::new(config, &node_name())?;
        perform(&mut node, job, work);
        let_plugin_go_on();
    }
    Ok(Status::Done)
}

/// Sends a strict batch job back to the queue. A failed hook would do that too, but would drain the node.
pub fn requeue(config: &Config) -> Result<Status, HookError> {
    let job = JobId(number("SLURM_JOB_ID")?);
    let slurm = Slurm::new(&config.slurm, TIME_FOR_ONE_TRY);
    let until = Instant::now() + TIME_TO_REQUEUE;
    while let Err(error) = slurm.requeue(job) {
        if !error.is_outage() || Instant::now() >= until {
            return Err(HookError::Incomplete(error.to_string()));
        }
        std::thread::sleep(RETRY_PAUSE);
    }
    let_plugin_go_on();
    Ok(Status::Done)
}

pub fn run(config: Config) -> Result<Status, HookError> {
    let id = StepId(number("SLURM_STEP_ID")?);
    if !guard::leave_parent() {
        return Ok(Status::Done);
    }
    let job = JobId(number("SLURM_JOB_ID")?);
    let mut node = NodeContext::new(config, &node_name())?;
    let (request, notices) = environment::request();
    let keeper_pid = std::process::id();
    let step = JobStep {
        id,
        request,
        notices,
        gpus: Vec::new(),
        keeper_pid,
    };
    let devices = environment::indices("SLURM_STEP_GPUS");
    perform(&mut node, job, Work::StartStep(step, devices));
    if needs_check(&node, job) {
        perform(&mut node, job, Work::Check(Request::NONE));
    }
    let_plugin_go_on();
    std::io::stdin().read_exact(&mut [0]).ok();
    perform(&mut node, job, Work::EndStep { keeper_pid });
    Ok(Status::Done)
}
