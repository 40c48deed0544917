//! Runs the searches of `--gpu-power-slowdown`, so that all of a job's nodes move together.
//!
//! They are not stored. After a restart the ceilings are lifted, and each search begins again.

use std::collections::BTreeSet;
use std::time::Duration;

use libpower::allocation::AllocationId;
use libpower::run::GroupId;
use libpower::saving::Setting;
use libpower::searches::Searches;
use libpower::units::Timestamp;

use crate::change::Change;
use crate::cluster::Cluster;
use crate::node_index::NodeIndex;

/// Looking at a job takes time in its number of GPUs, so it is not done at each node's report.
const FOLLOW_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct Savings {
    searches: Searches<GroupId>,
    /// The jobs that ask for a search, and have none yet.
    asking: BTreeSet<GroupId>,
    followed: Timestamp,
    changes: Vec<Change>,
}

impl Savings {
    pub fn settings_on(&self, cluster: &Cluster, node: NodeIndex) -> Vec<(AllocationId, Setting)> {
        let open = cluster.jobs.on(node).open.iter();
        Vec::from_iter(
            open.filter_map(|it| {
                Some((it.allocation.id.clone(), self.searches.setting(&it.group)?))
            }),
        )
    }

    /// Takes the samples in an agent's report.
    pub fn take_signals(&mut self, cluster: &Cluster, node: NodeIndex) {
        for open in &cluster.jobs.on(node).open {
            if open.allocation.gpus.iter().all(|gpu| gpu.saving.is_none()) {
                continue;
            }
            let before = self.searches.setting(&open.group);
            if before.is_none() {
                self.asking.insert(open.group);
            }
            for gpu in &cluster.nodes[node].gpus {
                self.searches.observe(&open.group, &gpu.state);
            }
            self.tell_nodes(cluster, open.group, before);
        }
    }

    /// A search runs only while all of the job's nodes have reported it, and their agents are alive.
    pub fn tick(&mut self, cluster: &Cluster, now: Timestamp) {
        if now.since(self.followed).max(self.followed.since(now)) < FOLLOW_INTERVAL {
            return;
        }
        self.followed = now;
        let mut jobs = std::mem::take(&mut self.asking);
        jobs.extend(self.searches.jobs());
        for id in jobs {
            let can_search = cluster.jobs.get(id).is_some_and(|job| {
                let mut nodes = job.nodes.iter().map(|node| &cluster.nodes[*node]);
                !job.run.is_suspended && nodes.all(|node| cluster.agent_is_alive(node, now))
            });
            let before = self.searches.setting(&id);
            self.searches
                .follow(id, cluster.jobs.allocations_of(id).filter(|_| can_search));
            self.tell_nodes(cluster, id, before);
        }
    }

    fn tell_nodes(&mut self, cluster: &Cluster, id: GroupId, before: Option<Setting>) {
        if self.searches.setting(&id).unwrap_or_default() != before.unwrap_or_default()
            && let Some(job) = cluster.jobs.get(id)
        {
            self.changes
                .extend(job.nodes.iter().copied().map(Change::DesiredState));
        }
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}
