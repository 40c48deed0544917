//! News from Slurm and from the server, such as the check for lost hooks and powered-down nodes.

use std::collections::{BTreeMap, BTreeSet};

use libpower::allocation::{AllocationId, EndedBy};
use libpower::job::{Job, JobLocation, Queue, SlurmJob};
use libpower::pool::AccountTree;
use libpower::run::GroupId;
use libpower::units::{JobId, Timestamp};

use crate::Ledger;
use crate::commands::mig;

#[derive(Debug)]
pub enum Observation<'a> {
    /// EpilogSlurmctld has run.
    JobEnded(Job),
    /// One complete answer of squeue. What it shows gone is released.
    Queue(&'a ReconcileSnapshot, &'a Queue),
    /// The nodes that Slurm shows powered down. The silent ones among them are no longer charged.
    PoweredDown(&'a ReconcileSnapshot, &'a [String]),
    /// All nodes on which Slurm starts no job.
    Drained(BTreeSet<String>),
    /// By node, all jobs that Slurm runs on its GPUs without an allocation. Its agent adopts them.
    UnknownJobs(BTreeMap<String, Vec<JobId>>),
    AccountTree(AccountTree),
    /// Why the server's config cannot be read, or that it can be again.
    ConfigError(Option<String>),
    /// The jobs that Slurm showed once the nodes of a MIG change were drained, or why that failed.
    DrainedForMig(Result<Vec<SlurmJob>, String>),
    /// How undoing that drain went. After a failure it is to be tried again.
    ResumedAfterMig(Result<(), String>),
}

/// What the ledger had before Slurm was asked. Anything newer may be missing from Slurm's answer.
#[derive(Clone, Debug, Default)]
pub struct ReconcileSnapshot {
    groups: Vec<GroupId>,
    allocations: BTreeSet<AllocationId>,
    /// The silent nodes inside the topology, which may have been powered down.
    silent_nodes: BTreeSet<String>,
}

impl ReconcileSnapshot {
    pub fn of(ledger: &Ledger) -> ReconcileSnapshot {
        let cluster = &ledger.cluster;
        let jobs = cluster.jobs.iter();
        let live = jobs.filter(|job| job.has_gpus() || job.ending_since.is_none());
        let allocations = cluster.jobs.all_allocations();
        let present = cluster.nodes.present();
        let silent = present.filter(|node| node.is_silent() && node.topology_id.is_some());
        ReconcileSnapshot {
            groups: live.map(|job| job.run.id).collect(),
            allocations: allocations.map(|it| it.id.clone()).collect(),
            silent_nodes: silent.map(|node| node.name.clone()).collect(),
        }
    }

    pub fn has_jobs(&self) -> bool {
        !self.groups.is_empty()
    }

    pub fn has_silent_nodes(&self) -> bool {
        !self.silent_nodes.is_empty()
    }
}

pub fn take(ledger: &mut Ledger, observation: Observation, now: Timestamp) {
    let cluster = &mut ledger.cluster;
    match observation {
        Observation::JobEnded(job) => cluster.end_job(job.id, job.restart_count, now),
        Observation::Queue(snapshot, queue) => {
            for id in &snapshot.groups {
                release_if_gone(ledger, *id, snapshot, queue, now);
            }
        }
        Observation::PoweredDown(snapshot, names) => {
            for name in names
                .iter()
                .filter(|it| snapshot.silent_nodes.contains(*it))
            {
                note_powered_down(ledger, name, now);
            }
        }
        Observation::Drained(names) => cluster.nodes.set_drained(&names),
        Observation::UnknownJobs(mut by_node) => {
            for node in cluster.nodes.iter() {
                let mut jobs = by_node.remove(&node.name).unwrap_or_default();
                let on_node = cluster.jobs.on(node.index);
                jobs.retain(|job| on_node.may_lack_allocation_of(*job, node));
                cluster.jobs.set_unknown(node.index, jobs);
            }
        }
        Observation::AccountTree(tree) => cluster.site.set_account_tree(tree),
        Observation::ConfigError(error) => ledger.config_error = error,
        Observation::DrainedForMig(jobs) => mig::after_drain(ledger, jobs, now),
        Observation::ResumedAfterMig(result) => mig::after_resume(ledger, result, now),
    }
}

fn release_if_gone(
    ledger: &mut Ledger,
    id: GroupId,
    snapshot: &ReconcileSnapshot,
    queue: &Queue,
    now: Timestamp,
) {
    let Some(group) = ledger.cluster.jobs.get(id) else {
        return;
    };
    let job = group.run.job.id;
    for node in group.nodes.clone() {
        let name = &ledger.cluster.nodes[node].name;
        if !queue.is_gone_from(job, name) {
            continue;
        }
        let jobs = &mut ledger.cluster.jobs;
        let has_ended_any = jobs.end_unseen(node, EndedBy::Slurm, now, |allocation| {
            allocation.job.id == job && snapshot.allocations.contains(&allocation.id)
        });
        jobs.unreserve(id, node, now);
        if has_ended_any {
            let message = format!(
                "released job {job} on {name}: Slurm shows it gone, and no Epilog has reported"
            );
            ledger.log(now, message);
        }
    }
    if *queue.location(job) == JobLocation::Gone {
        let pools = ledger.cluster.site.pools();
        ledger.cluster.jobs.end_run(id, pools, now);
    }
}

fn note_powered_down(ledger: &mut Ledger, name: &str, now: Timestamp) {
    if let Some(node) = ledger.cluster.nodes.named(name)
        && node.is_silent()
        && !node.absent
    {
        ledger.cluster.mark_absent(node.index, now);
        let message = format!("{name} is powered down, and is charged nothing until it reports");
        ledger.log(now, message);
    }
}
