//! What a task changes in the node's record. All that needs Slurm is worked out first, outside the node's lock.

use std::time::Duration;

use host::system::node_time;
use libpower::allocation::{
    AllocatedGpu, AllocationId, Devices, EndedBy, Ending, JobStep, NodeAllocation,
};
use libpower::job::{Job, Queue};
use libpower::node::Record;
use libpower::request::Request;
use libpower::units::{JobId, SlurmIndex};

use crate::node::Node;
use crate::task::{Prolog, Task, Work};
use crate::{log, new_allocation};

/// Without a server, a node asks Slurm about its allocations at most this often.
pub const SLURM_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const YOUNGEST_SUSPECT: Duration = Duration::from_secs(1);

pub enum Change {
    Open(NodeAllocation),
    End(Job),
    /// A job that has come and gone without an allocation.
    AddEnded(NodeAllocation),
    Check {
        job: JobId,
        request: Request,
        has_server: bool,
    },
    Identify(AllocationId, Vec<AllocatedGpu>),
    StartStep(JobId, JobStep, Vec<SlurmIndex>),
    EndStep {
        keeper_pid: u32,
    },
    /// Slurm has been asked, and shows these allocations' jobs gone.
    Release(Vec<AllocationId>),
}

impl Change {
    pub fn apply(&self, record: &mut Record) {
        let now = node_time();
        match self {
            Change::Open(allocation) => record.open(allocation.clone(), &now),
            Change::End(job) => {
                record.end_allocations(EndedBy::Epilog, &now, |allocation| {
                    Record::is_ended_by_epilog(allocation, job)
                });
            }
            Change::AddEnded(allocation) => record.allocations.push(allocation.clone()),
            Change::Check {
                job,
                request,
                has_server,
            } => record.check(*job, *request, *has_server),
            Change::Identify(allocation, gpus) => record.identify(allocation, gpus, &now),
            Change::StartStep(job, step, devices) => record.start_step(*job, step.clone(), devices),
            Change::EndStep { keeper_pid } => {
                record.end_steps(|step| step.keeper_pid == *keeper_pid)
            }
            Change::Release(gone) => {
                record.checked_with_slurm = now.wall;
                record.end_allocations(EndedBy::Slurm, &now, |allocation| {
                    gone.contains(&allocation.id)
                });
            }
        }
    }
}

/// `record` is as last saved, with the changes of the tasks before this one.
pub fn of_task(node: &mut Node, record: &Record, task: &Task) -> Vec<Change> {
    node.slurm
        .learn_conf(&node.config.slurm, task.slurm_conf.as_deref());
    let mut changes = Vec::new();
    match &task.work {
        Work::Prolog(prolog) => {
            changes.extend(release_for_prolog(node, record, task.job));
            changes.push(Change::Open(new_allocation::of_prolog(
                node,
                prolog,
                &task.began,
            )));
        }
        Work::Epilog(job, devices) => {
            if record
                .allocations
                .iter()
                .all(|allocation| allocation.job.id != job.id)
            {
                changes.extend(missed_job(node, job, devices).map(Change::AddEnded));
            }
            changes.push(Change::End(job.clone()));
        }
        Work::Check(request) => {
            if (node.is_agent || record.desired.budgeted)
                && record.allocation_of(task.job).is_none()
            {
                changes.extend(adoption(node, task.job, *request));
            }
            changes.push(Change::Check {
                job: task.job,
                request: *request,
                has_server: node.has_server(),
            });
        }
        Work::StartStep(step, devices) => {
            changes.push(Change::StartStep(task.job, step.clone(), devices.clone()))
        }
        Work::EndStep { keeper_pid } => changes.push(Change::EndStep {
            keeper_pid: *keeper_pid,
        }),
    }
    changes
}

pub fn adoption(node: &mut Node, job: JobId, request: Request) -> Option<Change> {
    match new_allocation::by_slurm(node, job, request) {
        Ok(allocation) => allocation.map(Change::Open),
        Err(error) => {
            log::problem(format_args!("job {job}: cannot adopt it: {error}"));
            None
        }
    }
}

/// Tries again to identify the GPUs that an allocation's Prolog could not.
pub fn identification(node: &mut Node, allocation: &NodeAllocation) -> Option<Change> {
    let devices = &allocation.unidentified.as_ref()?.devices;
    let (gpus, unmapped) = new_allocation::gpus_of(node, allocation.job.id, devices);
    unmapped
        .is_empty()
        .then(|| Change::Identify(allocation.id.clone(), gpus))
}

/// Where nothing has adopted a job whose Prolog was lost, its Epilog records at least its time and its GPUs.
fn missed_job(node: &mut Node, job: &Job, devices: &Devices) -> Option<NodeAllocation> {
    if devices.names.is_empty() || !node.files.job_allocations(job.id).ok()?.is_empty() {
        return None;
    }
    let elapsed = node.slurm.show_job(job.id).ok()?.elapsed;
    let prolog = Prolog {
        job: job.clone(),
        devices: devices.clone(),
        ..Prolog::default()
    };
    let mut allocation = new_allocation::adopted(node, &prolog, elapsed);
    (allocation.awaits_job_policy, allocation.needs_check) = (false, false);
    allocation.ending = Some(Ending {
        at: allocation.time_at(&node_time()),
        by: EndedBy::Epilog,
    });
    Some(allocation)
}

/// The allocations that are old enough to be in any answer of Slurm's from now on.
fn suspects(record: &Record) -> Vec<&NodeAllocation> {
    let now = node_time();
    let allocations = record.open_allocations();
    allocations
        .filter(|allocation| allocation.time_at(&now).since(allocation.started) > YOUNGEST_SUSPECT)
        .collect()
}

/// Asks Slurm for its queue, and ends the allocations of the jobs that are gone. A failed query ends nothing.
pub fn release(node: &Node, record: &Record, except: Option<JobId>) -> (Change, Option<Queue>) {
    let mut gone = suspects(record);
    let queue = node.slurm.queue().map_err(log::problem).ok();
    gone.retain(|allocation| {
        Some(allocation.job.id) != except
            && queue
                .as_ref()
                .is_some_and(|queue| queue.is_gone_from(allocation.job.id, &node.files.node))
    });
    (
        Change::Release(
            gone.iter()
                .map(|allocation| allocation.id.clone())
                .collect(),
        ),
        queue,
    )
}

/// With neither a server nor an agent, it falls to Prolog to notice a lost Epilog.
fn release_for_prolog(node: &Node, record: &Record, job: JobId) -> Option<Change> {
    let since_ms = host::system::now().0.abs_diff(record.checked_with_slurm.0);
    if node.has_server()
        || node.is_agent
        || Duration::from_millis(since_ms) < SLURM_CHECK_INTERVAL
        || suspects(record)
            .iter()
            .all(|allocation| allocation.job.id == job)
    {
        return None;
    }
    Some(release(node, record, Some(job)).0)
}
