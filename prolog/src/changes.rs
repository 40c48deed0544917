//! What a task changes in the node's record. All that needs Slurm is worked out first, outside the node's lock.

use std::time::Duration;

use host::system::node_time;
use libpower::hold::{Devices, EndedBy, Ending, GpuUse, Hold, HoldId, Step};
use libpower::job::{Job, Queue};
use libpower::node::Record;
use libpower::request::Request;
use libpower::units::{JobId, SlurmIndex};

use crate::node::Node;
use crate::task::{Prolog, Task, Work};
use crate::{log, new_hold};

/// Without a server, a node asks Slurm about its holds at most this often.
pub const SLURM_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const YOUNGEST_SUSPECT: Duration = Duration::from_secs(1);

pub enum Change {
    Open(Hold),
    End(Job),
    /// A job that has come and gone without a hold.
    AddEnded(Hold),
    Check {
        job: JobId,
        request: Request,
        has_server: bool,
    },
    Identify(HoldId, Vec<GpuUse>),
    StartStep(JobId, Step, Vec<SlurmIndex>),
    EndStep {
        keeper_pid: u32,
    },
    /// Slurm has been asked, and shows these holds' jobs gone.
    Release(Vec<HoldId>),
}

impl Change {
    pub fn apply(&self, record: &mut Record) {
        let now = node_time();
        match self {
            Change::Open(hold) => record.open(hold.clone(), &now),
            Change::End(job) => {
                record.end_holds(EndedBy::Epilog, &now, |hold| {
                    Record::is_ended_by_epilog(hold, job)
                });
            }
            Change::AddEnded(hold) => record.holds.push(hold.clone()),
            Change::Check {
                job,
                request,
                has_server,
            } => record.check(*job, *request, *has_server),
            Change::Identify(hold, gpus) => record.identify(hold, gpus, &now),
            Change::StartStep(job, step, devices) => record.start_step(*job, step.clone(), devices),
            Change::EndStep { keeper_pid } => {
                record.end_steps(|step| step.keeper_pid == *keeper_pid)
            }
            Change::Release(gone) => {
                record.checked_with_slurm = now.wall;
                record.end_holds(EndedBy::Slurm, &now, |hold| gone.contains(&hold.id));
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
            changes.push(Change::Open(new_hold::of_prolog(node, prolog, &task.began)));
        }
        Work::Epilog(job, devices) => {
            if record.holds.iter().all(|hold| hold.job.id != job.id) {
                changes.extend(missed_job(node, job, devices).map(Change::AddEnded));
            }
            changes.push(Change::End(job.clone()));
        }
        Work::Check(request) => {
            if (node.is_agent || record.desired.budgeted) && record.hold_of(task.job).is_none() {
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
    match new_hold::by_slurm(node, job, request) {
        Ok(hold) => hold.map(Change::Open),
        Err(error) => {
            log::problem(format_args!("job {job}: cannot adopt it: {error}"));
            None
        }
    }
}

/// Tries again to identify the GPUs that a hold's Prolog could not.
pub fn identification(node: &mut Node, hold: &Hold) -> Option<Change> {
    let devices = &hold.unidentified.as_ref()?.devices;
    let (gpus, unmapped) = new_hold::gpus_of(node, hold.job.id, devices);
    unmapped
        .is_empty()
        .then(|| Change::Identify(hold.id.clone(), gpus))
}

/// Where nothing has adopted a job whose Prolog was lost, its Epilog records at least its time and its GPUs.
fn missed_job(node: &mut Node, job: &Job, devices: &Devices) -> Option<Hold> {
    if devices.names.is_empty() || !node.files.job_holds(job.id).ok()?.is_empty() {
        return None;
    }
    let elapsed = node.slurm.show_job(job.id).ok()?.elapsed;
    let prolog = Prolog {
        job: job.clone(),
        devices: devices.clone(),
        ..Prolog::default()
    };
    let mut hold = new_hold::adopted(node, &prolog, elapsed);
    (hold.awaits_ruling, hold.needs_check) = (false, false);
    hold.ending = Some(Ending {
        at: hold.time_at(&node_time()),
        by: EndedBy::Epilog,
    });
    Some(hold)
}

/// The holds that are old enough to be in any answer of Slurm's from now on.
fn suspects(record: &Record) -> Vec<&Hold> {
    let now = node_time();
    let holds = record.open_holds();
    holds
        .filter(|hold| hold.time_at(&now).since(hold.started) > YOUNGEST_SUSPECT)
        .collect()
}

/// Asks Slurm for its queue, and ends the holds of the jobs that are gone. A failed query ends nothing.
pub fn release(node: &Node, record: &Record, except: Option<JobId>) -> (Change, Option<Queue>) {
    let mut gone = suspects(record);
    let queue = node.slurm.queue().map_err(log::problem).ok();
    gone.retain(|hold| {
        Some(hold.job.id) != except
            && queue
                .as_ref()
                .is_some_and(|queue| queue.is_gone_from(hold.job.id, &node.files.node))
    });
    (
        Change::Release(gone.iter().map(|hold| hold.id.clone()).collect()),
        queue,
    )
}

/// With neither a server nor an agent, it falls to Prolog to notice a lost Epilog.
fn release_for_prolog(node: &Node, record: &Record, job: JobId) -> Option<Change> {
    let since_ms = host::system::now().0.abs_diff(record.checked_with_slurm.0);
    if node.has_server()
        || node.is_agent
        || Duration::from_millis(since_ms) < SLURM_CHECK_INTERVAL
        || suspects(record).iter().all(|hold| hold.job.id == job)
    {
        return None;
    }
    Some(release(node, record, Some(job)).0)
}
