//! Hands a task to the agent, or does it here where none runs.

use std::time::Instant;

use api::link::Link;
use libpower::units::JobId;
use slurm::environment;
use tracing::{error, warn};

use crate::exchange;
use crate::guard::{self, WorkerFailure};
use crate::handover::{AgentReply, hand_over};
use crate::node::NodeContext;
use crate::outcome::log_error;
use crate::task::{HookTask, Work};
use crate::watchdog::{DEADLINES_TO_START, TimeLimits};

/// Call it only while the process has one thread.
pub fn perform(node: &mut NodeContext, job: JobId, work: Work) {
    let task = HookTask {
        job,
        work,
        began: host::system::uptime(),
        slurm_conf: environment::variable("SLURM_CONF").map(Into::into),
    };
    let failure = match hand_over(&node.files, &task) {
        AgentReply::Done => return,
        AgentReply::Hung => Some(WorkerFailure::Hung),
        AgentReply::NoAgent => None,
    };
    // A job's steps may start NVML side by side.
    let is_shared = matches!(task.work, Work::StartStep(..) | Work::EndStep { .. });
    let _lock = node.files.lock_job(job, is_shared).map_err(log_error);
    if matches!(task.work, Work::Check(_)) && !needs_check(node, job) {
        return;
    }
    let deadline = node.config.hook.deadline.0;
    let limits = TimeLimits {
        plain: deadline,
        // After Prolog, a GPU that has settings is not cold.
        start: match task.work {
            Work::Prolog(_) => deadline * DEADLINES_TO_START,
            _ => deadline,
        },
    };
    let wait_until = Instant::now() + exchange::raise_wait(node);
    let failure = failure.or_else(|| {
        guard::supervise(limits, || {
            node.attach_as_hook();
            carry_out(node, &task, wait_until);
        })
        .err()
    });
    // The bookkeeping is done again without NVML, so that the job is recorded and its user is told.
    if let Some(failure) = failure {
        error!("job {job}: the hook's work in NVML {failure}");
        node.inventory = Err(format!("it {failure}"));
        carry_out(node, &task, wait_until);
    }
}

fn carry_out(node: &mut NodeContext, task: &HookTask, wait_until: Instant) {
    let tasks = std::slice::from_ref(task);
    let result = match Link::of(&node.config).transpose() {
        Ok(link) => exchange::carry_out(node, Ok(link.as_ref()), tasks, wait_until),
        Err(error) => exchange::carry_out(node, Err(error), tasks, wait_until),
    };
    if let Err(error) = result {
        warn!("job {}: {error}", task.job);
    }
}

pub fn needs_check(node: &NodeContext, job: JobId) -> bool {
    let record = node.record();
    // Without an agent, a job whose Prolog was lost is adopted only where it would be left at the idle limit.
    match record.allocation_of(job) {
        Some(allocation) => record.local_state(&allocation.id).needs_check,
        None => record.desired.budgeted,
    }
}
