//! The running jobs, for reports and for the check against Slurm.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use libpower::allocation::NodeAllocation;
use libpower::job::{JobName, Queue};
use libpower::privacy::Privacy;
use libpower::run::{GroupId, Run};
use libpower::units::{JobId, Timestamp};
use libpower::usage::Usage;

use crate::Ledger;

/// A running job's allocations, with telemetry that is newer than the history's.
pub fn open_allocations(ledger: &Ledger, run: GroupId) -> impl Iterator<Item = &NodeAllocation> {
    ledger.cluster.jobs.allocations_of(run)
}

/// The runs that have GPUs now.
pub fn runs_with_gpus(ledger: &Ledger) -> impl Iterator<Item = &Run> {
    let jobs = ledger.cluster.jobs.iter().filter(|job| job.has_gpus());
    jobs.map(|job| &job.run)
}

/// Whether a run's figures are about to come: from an agent that was asked, or from the Epilogs of a job that `has_ended`.
pub fn awaits_totals(ledger: &Ledger, run: GroupId, has_ended: bool) -> bool {
    let Some(job) = ledger.cluster.jobs.get(run) else {
        return false;
    };
    job.nodes.iter().any(|node| {
        let is_asked = ledger
            .cluster
            .jobs
            .on(*node)
            .wanted_totals
            .contains(&job.run.job.id);
        is_asked || has_ended && !ledger.cluster.nodes[*node].has_agent
    })
}

/// For a user who may know only of their own jobs.
pub fn privacy_of(ledger: &Ledger, uid: u32) -> Privacy {
    let mut own = HashSet::new();
    for job in ledger
        .cluster
        .jobs
        .iter()
        .filter(|job| job.run.job.uid == uid)
    {
        own.insert(job.run.job.id);
        if let Some(JobName::ArrayTask(whole, _) | JobName::HetPart(whole, _)) = job.run.alias {
            own.insert(whole);
        }
    }
    Privacy::SeesOnly(own)
}

/// Adds the part of a report that is not in the history yet.
pub fn add_running_jobs(ledger: &Ledger, usage: &mut Usage, now: Timestamp) {
    for job in ledger.cluster.jobs.iter() {
        let allocations = Vec::from_iter(open_allocations(ledger, job.run.id));
        if !job.has_gpus() && job.ending_since.is_none() && job.last_release.is_none() {
            let mut run = job.run.clone();
            let pools = ledger.cluster.site.pools();
            run.pool = Some(pools.name_for(&run.job, false).to_owned());
            usage.add_run(&run, [], now);
        } else if !allocations.is_empty() {
            usage.add_run(&job.run, allocations, now);
        }
    }
}

/// Whether a job has ended on the controller and, `patience` later, still has GPUs.
pub fn has_unfinished_ending(ledger: &Ledger, patience: Duration, now: Timestamp) -> bool {
    let mut jobs = ledger.cluster.jobs.iter().filter(|job| job.has_gpus());
    jobs.any(|job| {
        job.ending_since
            .is_some_and(|since| now.since(since) >= patience)
    })
}

/// The jobs that Slurm shows on GPU nodes where they have no allocation. Most of them simply have no GPUs.
pub fn jobs_without_allocations(ledger: &Ledger, queue: &Queue) -> BTreeMap<JobId, Vec<String>> {
    let mut jobs = BTreeMap::<JobId, Vec<String>>::new();
    for (job, location) in &queue.0 {
        for node in ledger.cluster.nodes.among(location.nodes()) {
            let on_node = ledger.cluster.jobs.on(node.index);
            if on_node.may_lack_allocation_of(*job, node) {
                jobs.entry(*job).or_default().push(node.name.clone());
            }
        }
    }
    jobs
}

/// The hostlist of a running job's nodes that are down, if any is.
pub fn silent_nodes_of(ledger: &Ledger, run: GroupId, now: Timestamp) -> Option<String> {
    let nodes = ledger
        .cluster
        .jobs
        .get(run)?
        .nodes
        .iter()
        .map(|it| &ledger.cluster.nodes[*it]);
    let silent = nodes.filter(|node| crate::occupancy::is_down(ledger, node, now));
    Some(libpower::hostlist::fold(silent.map(|node| &node.name))).filter(|it| !it.is_empty())
}
