//! `gpupower-hook check` and `gpupower-hook step`, which the plugin starts before a step's tasks.
//!
//! Each writes one line when the tasks may start. `step` then waits for its input to close, which also happens
//! when slurmstepd dies, and gives the job its settings back.

use std::io::{Read, Write};

use host::config::Config;
use host::system::node_name;
use libpower::allocation::JobStep;
use libpower::request::Request;
use libpower::units::{JobId, StepId};
use slurm::environment;

use super::perform::{needs_check, perform};
use crate::node::Node;
use crate::status::Status;
use crate::task::{Task, Work};
use crate::{HookError, guard};

fn number(variable: &str) -> Result<u32, HookError> {
    let misused =
        || HookError::Incomplete("this command is for the SPANK plugin to run".to_owned());
    environment::number(variable).ok_or_else(misused)
}

fn perform_for_job(config: &Config, work: Work) -> Result<(), HookError> {
    let task = Task::new(JobId(number("SLURM_JOB_ID")?), work);
    perform(Node::new(config.clone(), &node_name())?, task);
    Ok(())
}

/// The plugin may be gone, and then its step is over too.
fn let_tasks_start() {
    std::io::stdout().write_all(b"started\n").ok();
}

pub fn check(config: &Config) -> Result<Status, HookError> {
    number("SLURM_JOB_ID")?;
    if guard::leave_parent() {
        perform_for_job(config, Work::Check(environment::request().0))?;
        let_tasks_start();
    }
    Ok(Status::Done)
}

pub fn run(config: &Config) -> Result<Status, HookError> {
    let id = StepId(number("SLURM_STEP_ID")?);
    if !guard::leave_parent() {
        return Ok(Status::Done);
    }
    let (request, notices) = environment::request();
    let keeper_pid = std::process::id();
    let step = JobStep {
        id,
        request,
        notices,
        gpus: Vec::new(),
        keeper_pid,
    };
    perform_for_job(
        config,
        Work::StartStep(step, environment::indices("SLURM_STEP_GPUS")),
    )?;
    let node = Node::new(config.clone(), &node_name())?;
    let job = JobId(number("SLURM_JOB_ID")?);
    if needs_check(&node, job) {
        perform(node, Task::new(job, Work::Check(Request::NONE)));
    }
    let_tasks_start();
    std::io::stdin().read_exact(&mut [0]).ok();
    perform_for_job(config, Work::EndStep { keeper_pid })?;
    Ok(Status::Done)
}
