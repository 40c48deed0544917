//! What a task changes in the node's record. All that needs Slurm is worked out first, outside the node's lock.

use std::time::Duration;

use host::system::node_time;
use libpower::allocation::{
    AllocatedGpu, AllocationId, EndedBy, JobDevices, LocalAllocation, NodeAllocation,
};
use libpower::job::{Job, Queue};
use libpower::node::Record;
use libpower::request::Request;
use libpower::saving::Setting;
use libpower::units::JobId;
use tracing::warn;

use crate::new_allocation;
use crate::node::NodeContext;
use crate::outcome::log_error;
use crate::task::{HookTask, Prolog, Work};

/// Without a server, a node asks Slurm about its allocations at most this often.
pub const SLURM_CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// An answer of Slurm's may not yet show a job that is younger than this.
const MIN_AGE_TO_RELEASE: Duration = Duration::from_secs(1);

pub enum RecordChange {
    Open(LocalAllocation),
    /// The part of a task that needs nothing from Slurm.
    Task(JobId, Work),
    Identify(AllocationId, Vec<AllocatedGpu>),
    /// A job that has come and gone without an allocation.
    AddEnded(NodeAllocation),
    /// Slurm has been asked, and shows these allocations' jobs gone.
    Release(Vec<AllocationId>),
    /// What the agent's own searches want, where there is no server.
    ClockSettings(Vec<(AllocationId, Setting)>),
}

impl RecordChange {
    pub fn apply(&self, record: &mut Record, has_server: bool) {
        let now = node_time();
        match self {
            Self::Open(new) => record.open(new.clone(), &now),
            Self::Task(id, work) => match work {
                Work::Prolog(_) => {}
                Work::ReadTotals => record.totals_due.push(*id),
                Work::YieldClocks => record.yield_clocks(*id),
                Work::Epilog(job, _) => record.end_allocations(EndedBy::Epilog, &now, |open| {
                    Record::is_ended_by_epilog(open, job)
                }),
                Work::Check(request) => record.check(*id, *request, has_server),
                Work::StartStep(step, devices) => record.start_step(*id, step.clone(), devices),
                Work::EndStep { keeper_pid } => {
                    record.end_steps(|step| step.keeper_pid == *keeper_pid)
                }
            },
            Self::Identify(id, gpus) => record.identify(id, gpus, &now),
            Self::AddEnded(ended) => record.allocations.push(ended.clone()),
            Self::ClockSettings(settings) => record.desired.clock_settings.clone_from(settings),
            Self::Release(gone) => {
                record.checked_with_slurm = now.wall;
                record.end_allocations(EndedBy::Slurm, &now, |open| gone.contains(&open.id));
            }
        }
    }
}

/// `record` is as last saved, with the changes of the tasks before this one.
pub fn of_task(node: &mut NodeContext, record: &Record, task: &HookTask) -> Vec<RecordChange> {
    let slurm_conf = task.slurm_conf.as_deref();
    node.slurm.learn_conf(&node.config.slurm, slurm_conf);
    let mut changes = Vec::new();
    match &task.work {
        Work::Prolog(prolog) => {
            changes.extend(release_for_prolog(node, record, task.job));
            let allocation = new_allocation::of_prolog(node, prolog, &task.began);
            changes.push(RecordChange::Open(allocation));
        }
        Work::Epilog(job, devices) if record.allocations.iter().all(|it| it.job.id != job.id) => {
            changes.extend(missed_job(node, job, devices).map(RecordChange::AddEnded));
        }
        Work::Check(request)
            if record.allocation_of(task.job).is_none()
                && (node.is_agent || record.desired.budgeted) =>
        {
            changes.extend(adoption(node, task.job, *request));
        }
        _ => {}
    }
    changes.push(RecordChange::Task(task.job, task.work.clone()));
    changes
}

pub fn adoption(node: &mut NodeContext, job: JobId, request: Request) -> Option<RecordChange> {
    let allocation = new_allocation::by_slurm(node, job, request)
        .inspect_err(|error| warn!("job {job}: cannot adopt it: {error}"));
    allocation.ok()?.map(RecordChange::Open)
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
    if !devices.is_of_gpu_job() || !node.files.job_allocations(job.id).ok()?.is_empty() {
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
    let mut open = Vec::from_iter(record.open_allocations());
    open.retain(|it| it.time_at(&now).since(it.started) > MIN_AGE_TO_RELEASE);
    open
}

/// Asks Slurm for its queue, and ends the allocations of the jobs that are gone. A failed query ends nothing.
pub fn release(
    node: &NodeContext,
    record: &Record,
    except: Option<JobId>,
) -> (RecordChange, Option<Queue>) {
    let candidates = releasable(record);
    let queue = node
        .slurm
        .queue_for(&node.files.node)
        .map_err(log_error)
        .ok();
    let cluster = node.slurm.cluster_name();
    let mut gone = Vec::new();
    for allocation in candidates {
        let job = allocation.job.id;
        if let Some(queue) = &queue
            && Some(job) != except
            && allocation.job.other_cluster(cluster.as_deref()).is_none()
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
        || releasable(record).iter().all(|it| it.job.id == job)
    {
        return None;
    }
    Some(release(node, record, Some(job)).0)
}
