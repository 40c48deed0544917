//! News from Slurm and from the server, such as the check for lost hooks and powered-down nodes.

mod node_power;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::tz::TimeZone;
use libpower::accounts::AccountTree;
use libpower::allocation::{AllocationId, EndedBy};
use libpower::job::{Job, JobLocation, NodePower, Queue, SlurmJob};
use libpower::run::{GroupId, Run};
use libpower::units::{JobId, Timestamp};

use crate::Ledger;
use crate::cluster::Cluster;
use crate::commands::mig;
use crate::meters::{self, MeterAnswer};
use crate::plan::Ceiling;

#[derive(Debug)]
pub enum Observation<'a> {
    /// EpilogSlurmctld has run.
    JobEnded(Job),
    /// It was told an exit code other than 0.
    JobFailed(&'a Job),
    /// One complete answer of squeue. What it shows gone is released, and what it shows suspended is lowered.
    Queue(&'a ReconcileSnapshot, &'a Queue),
    /// squeue has given no such answer. A job that was suspended may be running again.
    NoQueue,
    /// A silent node is charged nothing if it is powered down, and its default limits if it has rebooted.
    NodePower(&'a ReconcileSnapshot, &'a HashMap<String, NodePower>),
    /// All nodes on which Slurm starts no job.
    Drained(BTreeSet<String>),
    /// By node, all jobs that Slurm runs on its GPUs without an allocation. Its agent adopts them.
    UnknownJobs(BTreeMap<String, Vec<JobId>>),
    /// A report has waited long for its turn, so the next ones may be late through no fault of their nodes.
    Backlog,
    /// A node of release 0.1.0 has tried to report.
    OutdatedNode(String),
    AccountTree(AccountTree),
    /// The QOS of jobs whose hooks were not told it.
    Qos(&'a BTreeMap<JobId, String>),
    /// Someone waits for these runs' figures as of now.
    WantsTotals(Vec<GroupId>),
    /// One round of all meters in the config, by domain.
    Meters(BTreeMap<String, MeterAnswer>),
    /// The rules of time zones that cuts may name. The one without a name is the server's own.
    TimeZones(Vec<(Option<String>, TimeZone)>),
    /// How the server's config file is broken or differs from what is in force, if it does.
    ConfigError(Option<String>),
    /// Why the effects cannot be stored, or that they can be again.
    StoreError(Option<String>),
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
    needs_node_power: bool,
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
            needs_node_power: cluster.nodes.iter().any(node_power::is_needed),
            groups: live.map(|job| job.run.id).collect(),
            allocations: allocations.map(|it| it.id.clone()).collect(),
            silent_nodes: silent.map(|node| node.name.clone()).collect(),
        }
    }

    pub fn has_jobs(&self) -> bool {
        !self.groups.is_empty()
    }

    pub fn needs_node_power(&self) -> bool {
        self.needs_node_power
    }

    /// Whether a budget holds a suspended job at its floor. No hook tells when Slurm resumes it.
    pub fn awaits_resume(ledger: &Ledger) -> bool {
        let jobs = ledger.cluster.jobs.iter();
        let suspended = jobs.filter(|job| job.run.is_suspended);
        let mut gpus = suspended
            .flat_map(|job| &job.nodes)
            .flat_map(|node| ledger.plan.on(*node));
        gpus.any(|gpu| {
            gpu.demand
                .is_some_and(|it| it.ceiling == Some(Ceiling::Suspended))
        })
    }
}

pub fn take(ledger: &mut Ledger, observation: Observation, now: Timestamp) {
    let cluster = &mut ledger.cluster;
    match observation {
        Observation::JobFailed(job) => cluster.jobs.mark_failed(job),
        Observation::JobEnded(job) => cluster.end_job(job.id, job.restart_count, now),
        Observation::Queue(snapshot, queue) => {
            for id in &snapshot.groups {
                release_if_gone(ledger, *id, snapshot, queue, now);
            }
            follow_suspensions(ledger, queue);
        }
        Observation::NoQueue => follow_suspensions(ledger, &Queue::default()),
        Observation::NodePower(snapshot, nodes) => node_power::take(ledger, snapshot, nodes, now),
        Observation::Drained(names) => cluster.nodes.set_drained(&names),
        Observation::UnknownJobs(mut by_node) => {
            for node in cluster.nodes.iter() {
                let mut jobs = by_node.remove(&node.name).unwrap_or_default();
                let on_node = cluster.jobs.on(node.index);
                jobs.retain(|job| on_node.may_lack_allocation_of(*job, node));
                cluster.jobs.set_unknown(node.index, jobs);
            }
        }
        Observation::OutdatedNode(name) => cluster.nodes.mark_outdated(&name),
        Observation::AccountTree(tree) => cluster.site.set_account_tree(tree),
        Observation::Qos(jobs) => {
            for (job, qos) in jobs {
                cluster.jobs.note_qos(*job, qos);
            }
        }
        Observation::WantsTotals(runs) => want_totals(cluster, &runs, now),
        Observation::Meters(answers) => meters::take(ledger, answers, now),
        Observation::TimeZones(zones) => {
            for (name, zone) in zones {
                cluster.site.add_time_zone(name, zone);
            }
        }
        Observation::ConfigError(error) => ledger.config_error = error,
        Observation::Backlog => ledger.gate.note_backlog(&ledger.cluster.timing, now),
        Observation::StoreError(error) => ledger.unsaved.set_store_error(error),
        Observation::DrainedForMig(jobs) => mig::after_drain(ledger, jobs, now),
        Observation::ResumedAfterMig(result) => mig::after_resume(ledger, result, now),
    }
}

fn want_totals(cluster: &mut Cluster, runs: &[GroupId], now: Timestamp) {
    for id in runs {
        let Some(job) = cluster.jobs.get(*id) else {
            continue;
        };
        let job_id = job.run.job.id;
        for node in job.nodes.clone() {
            if cluster.agent_is_alive(&cluster.nodes[node], now) {
                cluster.jobs.want_totals(node, job_id);
            }
        }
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

fn follow_suspensions(ledger: &mut Ledger, queue: &Queue) {
    let mut changed = Vec::new();
    for job in ledger.cluster.jobs.iter().filter(|job| job.has_gpus()) {
        let is_suspended = matches!(queue.location(job.run.job.id), JobLocation::Suspended(_));
        if is_suspended != job.run.is_suspended {
            changed.push(Run {
                is_suspended,
                ..job.run.clone()
            });
        }
    }
    for run in changed {
        ledger.cluster.jobs.update_run(run);
    }
}
