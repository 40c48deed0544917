//! What a task changes in the node's record. All that needs Slurm is worked out first, outside the node's lock.

use std::time::Duration;

use host::system::node_time;
use libpower::allocation::{
    AllocatedGpu, AllocationId, EndedBy, JobDevices, JobStep, LocalAllocation, NodeAllocation,
};
use libpower::job::{Job, Queue};
use libpower::node::Record;
use libpower::request::Request;
use libpower::units::{JobId, SlurmIndex};
use tracing::warn;

use crate::error::log_error;
use crate::new_allocation;
use crate::node::NodeContext;
use crate::task::{HookTask, Prolog, Work};

/// Without a server, a node asks Slurm about its allocations at most this often.
pub const SLURM_CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// An answer of Slurm's may not yet show a job that is younger than this.
const MIN_AGE_TO_RELEASE: Duration = Duration::from_secs(1);

pub enum RecordChange {
    Open(LocalAllocation),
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

impl RecordChange {
    pub fn apply(&self, record: &mut Record) {
        let now = node_time();
        match self {
            RecordChange::Open(allocation) => record.open(allocation.clone(), &now),
            RecordChange::End(job) => {
                record.end_allocations(EndedBy::Epilog, &now, |allocation| {
                    Record::is_ended_by_epilog(allocation, job)
                });
            }
            RecordChange::AddEnded(allocation) => record.allocations.push(allocation.clone()),
            RecordChange::Check {
                job,
                request,
                has_server,
            } => record.check(*job, *request, *has_server),
            RecordChange::Identify(allocation, gpus) => record.identify(allocation, gpus, &now),
            RecordChange::StartStep(job, step, devices) => {
                record.start_step(*job, step.clone(), devices)
            }
            RecordChange::EndStep { keeper_pid } => {
                record.end_steps(|step| step.keeper_pid == *keeper_pid)
            }
            RecordChange::Release(gone) => {
                record.checked_with_slurm = now.wall;
                record.end_allocations(EndedBy::Slurm, &now, |allocation| {
                    gone.contains(&allocation.id)
                });
            }
        }
    }
}

/// `record` is as last saved, with the changes of the tasks before this one.
pub fn of_task(node: &mut NodeContext, record: &Record, task: &HookTask) -> Vec<RecordChange> {
    node.slurm
        .learn_conf(&node.config.slurm, task.slurm_conf.as_deref());
    let mut changes = Vec::new();
    match &task.work {
        Work::Prolog(prolog) => {
            changes.extend(release_for_prolog(node, record, task.job));
            let allocation = new_allocation::of_prolog(node, prolog, &task.began);
            changes.push(RecordChange::Open(allocation));
        }
        Work::Epilog(job, devices) => {
            if record
                .allocations
                .iter()
                .all(|allocation| allocation.job.id != job.id)
            {
                changes.extend(missed_job(node, job, devices).map(RecordChange::AddEnded));
            }
            changes.push(RecordChange::End(job.clone()));
        }
        Work::Check(request) => {
            if (node.is_agent || record.desired.budgeted)
                && record.allocation_of(task.job).is_none()
            {
                changes.extend(adoption(node, task.job, *request));
            }
            changes.push(RecordChange::Check {
                job: task.job,
                request: *request,
                has_server: node.has_server(),
            });
        }
        Work::StartStep(step, devices) => changes.push(RecordChange::StartStep(
            task.job,
            step.clone(),
            devices.clone(),
        )),
        Work::EndStep { keeper_pid } => changes.push(RecordChange::EndStep {
            keeper_pid: *keeper_pid,
        }),
    }
    changes
}

pub fn adoption(node: &mut NodeContext, job: JobId, request: Request) -> Option<RecordChange> {
    match new_allocation::by_slurm(node, job, request) {
        Ok(allocation) => allocation.map(RecordChange::Open),
        Err(error) => {
            warn!("job {job}: cannot adopt it: {error}");
            None
        }
    }
}

/// Tries again to identify the GPUs that an allocation's Prolog could not.
pub fn identification(
    node: &mut NodeContext,
    record: &Record,
    allocation: &NodeAllocation,
) -> Option<RecordChange> {
    let devices = &record.local_state(&allocation.id).unidentified?.devices;
    let (gpus, unmapped) = new_allocation::gpus_of(node, allocation.job.id, devices);
    if !unmapped.is_empty() {
        return None;
    }
    Some(RecordChange::Identify(allocation.id.clone(), gpus))
}

/// Where nothing has adopted a job whose Prolog was lost, its Epilog records at least its time and its GPUs.
fn missed_job(node: &mut NodeContext, job: &Job, devices: &JobDevices) -> Option<NodeAllocation> {
    if devices.names.is_empty() || !node.files.job_allocations(job.id).ok()?.is_empty() {
        return None;
    }
    let elapsed = node.slurm.show_job(job.id).ok()?.elapsed;
    let prolog = Prolog {
        job: job.clone(),
        devices: devices.clone(),
        ..Prolog::default()
    };
    let mut allocation = new_allocation::adopted(node, &prolog, elapsed).allocation;
    allocation.awaits_job_policy = false;
    allocation.end(EndedBy::Epilog, &node_time());
    Some(allocation)
}

/// The allocations that are old enough to be in any answer of Slurm's from now on.
fn releasable(record: &Record) -> Vec<&NodeAllocation> {
    let now = node_time();
    let allocations = record.open_allocations();
    allocations
        .filter(|allocation| {
            allocation.time_at(&now).since(allocation.started) > MIN_AGE_TO_RELEASE
        })
        .collect()
}

/// Asks Slurm for its queue, and ends the allocations of the jobs that are gone. A failed query ends nothing.
pub fn release(
    node: &NodeContext,
    record: &Record,
    except: Option<JobId>,
) -> (RecordChange, Option<Queue>) {
    let candidates = releasable(record);
    let queue = node.slurm.queue().map_err(log_error).ok();
    let mut gone = Vec::new();
    for allocation in candidates {
        let job = allocation.job.id;
        if let Some(queue) = &queue
            && Some(job) != except
            && queue.is_gone_from(job, &node.files.node)
        {
            gone.push(allocation.id.clone());
        }
    }
    (RecordChange::Release(gone), queue)
}

/// With neither a server nor an agent, it falls to Prolog to notice a lost Epilog.
fn release_for_prolog(node: &NodeContext, record: &Record, job: JobId) -> Option<RecordChange> {
    let since_ms = host::system::now().0.abs_diff(record.checked_with_slurm.0);
    if node.has_server()
        || node.is_agent
        || Duration::from_millis(since_ms) < SLURM_CHECK_INTERVAL
        || releasable(record)
            .iter()
            .all(|allocation| allocation.job.id == job)
    {
        return None;
    }
    Some(release(node, record, Some(job)).0)
}
