//! Hands a task to the agent, or does it here where none runs.

use std::time::Instant;

use api::client::Client;
use libpower::units::JobId;

use crate::guard::{self, WorkerFailure};
use crate::handover::{Verdict, hand_over};
use crate::node::Node;
use crate::task::{Task, Work};
use crate::watchdog::{DEADLINES_TO_START, Limits};
use crate::{exchange, log};

/// Call it only while the process has one thread.
pub fn perform(mut node: Node, task: Task) {
    let job = task.job;
    let failure = match hand_over(&node.files, &task) {
        Verdict::Done => return,
        Verdict::Hung => Some(WorkerFailure::Hung),
        Verdict::NoAgent => None,
    };
    // A job's steps may start NVML side by side.
    let is_shared = matches!(task.work, Work::StartStep(..) | Work::EndStep { .. });
    let _turn = node.files.lock_job(job, is_shared).map_err(log::problem);
    if matches!(task.work, Work::Check(_)) && !needs_check(&node, job) {
        return;
    }
    let deadline = node.config.hook.deadline.0;
    let limits = Limits {
        plain: deadline,
        // After Prolog, a GPU that has settings is not cold.
        start: match task.work {
            Work::Prolog(_) => deadline * DEADLINES_TO_START,
            _ => deadline,
        },
    };
    let wait_until = Instant::now() + exchange::raise_wait(&node);
    let tasks = [task];
    let work = |node: &mut Node| {
        let result = match Client::of(&node.config).transpose() {
            Ok(client) => exchange::carry_out(node, Ok(client.as_ref()), &tasks, wait_until),
            Err(error) => exchange::carry_out(node, Err(error), &tasks, wait_until),
        };
        if let Err(error) = result {
            log::problem(format_args!("job {job}: {error}"));
        }
    };
    let failure = failure.or_else(|| {
        let with_driver = || {
            node.attach_as_hook();
            work(&mut node);
        };
        guard::supervise(limits, with_driver).err()
    });
    // The bookkeeping is done again without NVML, so that the job is recorded and its user is told.
    if let Some(failure) = failure {
        log::problem(format_args!("job {job}: the hook's work in NVML {failure}"));
        node.inventory = Err(format!("it {failure}"));
        work(&mut node);
    }
}

pub fn needs_check(node: &Node, job: JobId) -> bool {
    let record = node.files.read_record().unwrap_or_default();
    // Without an agent, a job whose Prolog was lost is adopted only where it would be left at the idle limit.
    record
        .allocation_of(job)
        .map_or(record.desired.budgeted, |allocation| allocation.needs_check)
}
