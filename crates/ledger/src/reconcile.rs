//! The check against Slurm, for lost hooks and nodes that were powered down.

use std::collections::BTreeSet;
use std::time::Duration;

use libpower::allocation::{AllocationId, EndedBy};
use libpower::job::{JobLocation, Queue};
use libpower::run::GroupId;
use libpower::units::Timestamp;

use crate::Ledger;
use crate::group::{Group, JobGroup};
use crate::node::NodeEntry;

/// What the ledger held before Slurm was asked. Anything newer may be missing from Slurm's answer.
#[derive(Clone, Debug, Default)]
pub struct ReconcileSnapshot {
    groups: Vec<GroupId>,
    allocations: BTreeSet<AllocationId>,
    /// Silent nodes inside a budget, which may have been powered down.
    silent_nodes: BTreeSet<String>,
}

impl ReconcileSnapshot {
    pub fn has_jobs(&self) -> bool {
        !self.groups.is_empty()
    }

    pub fn has_silent_nodes(&self) -> bool {
        !self.silent_nodes.is_empty()
    }
}

impl Ledger {
    /// Whether a job has ended on the controller and, `patience` later, still holds GPUs.
    pub fn has_unfinished_ending(&self, patience: Duration, now: Timestamp) -> bool {
        let mut jobs = self
            .groups
            .values()
            .filter_map(Group::job)
            .filter(|job| !job.nodes.is_empty());
        jobs.any(|job| {
            job.ending_since
                .is_some_and(|since| now.since(since) >= patience)
        })
    }

    /// Take this before asking Slurm, and give it to [`Ledger::reconcile`] with the answer.
    pub fn suspects(&self) -> ReconcileSnapshot {
        let is_suspect = |job: &JobGroup| !job.nodes.is_empty() || job.ending_since.is_none();
        let silent = self
            .nodes
            .iter()
            .filter(|node| node.is_silent() && !node.absent && node.live.place.is_some());
        ReconcileSnapshot {
            groups: self
                .groups
                .values()
                .filter(|group| group.job().is_some_and(is_suspect))
                .map(|group| group.id)
                .collect(),
            allocations: self
                .nodes
                .iter()
                .flat_map(NodeEntry::open_allocations)
                .map(|allocation| allocation.id.clone())
                .collect(),
            silent_nodes: silent.map(|node| node.name.clone()).collect(),
        }
    }

    /// Releases what Slurm shows gone.
    pub fn reconcile(&mut self, suspects: &ReconcileSnapshot, queue: &Queue, now: Timestamp) {
        for id in &suspects.groups {
            let Some(job) = self.groups.get(id).and_then(Group::job) else {
                continue;
            };
            let (job_id, nodes) = (job.run.job.id, job.nodes.clone());
            for node in nodes.iter().filter(|node| queue.is_gone_from(job_id, node)) {
                let place = self.enrol(node);
                if self.end_allocations(place, EndedBy::Slurm, now, |allocation| {
                    allocation.job.id == job_id && suspects.allocations.contains(&allocation.id)
                }) {
                    self.refresh_claims(place, now);
                    self.log_own(
                        now,
                        format!(
                            "released job {job_id} on {node}: Slurm shows it gone, and no Epilog \
                             has reported"
                        ),
                    );
                }
                self.unreserve(*id, place, now);
            }
            if *queue.location(job_id) == JobLocation::Gone {
                self.end_group(*id, now);
            }
        }
    }

    /// Takes all nodes on which Slurm starts no job. Their agents let go of NVML, for whoever is at work there.
    pub fn note_drained(&mut self, drained: &BTreeSet<String>, now: Timestamp) {
        for place in 0..self.nodes.len() {
            let node = &mut self.nodes[place];
            let is_drained = node.has_agent && drained.contains(&node.name);
            if std::mem::replace(&mut node.live.is_drained, is_drained) != is_drained {
                self.reissue(place, now);
            }
        }
    }

    /// Stops charging the silent nodes that Slurm shows powered down.
    pub fn note_powered_down(
        &mut self,
        suspects: &ReconcileSnapshot,
        nodes: &[String],
        now: Timestamp,
    ) {
        for name in nodes
            .iter()
            .filter(|name| suspects.silent_nodes.contains(*name))
        {
            let place = self.enrol(name);
            if self.nodes[place].is_silent() && !self.nodes[place].absent {
                self.mark_absent(place, now);
                self.log_own(
                    now,
                    format!("{name} is powered down, and is charged nothing until it reports"),
                );
            }
        }
    }
}
