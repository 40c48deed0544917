//! Jobs that Slurm runs and no node has reported. The nodes' agents adopt them.

use std::collections::BTreeMap;

use libpower::job::{JobLocation, Queue};
use libpower::request::Request;
use libpower::units::{JobId, Timestamp};

use crate::Ledger;
use crate::node::NodeEntry;

impl NodeEntry {
    /// False also where every GPU belongs to another job, which spares a question to Slurm.
    fn may_lack_allocation_of(&self, job: JobId) -> bool {
        let is_taken = |uuid: &str| {
            self.open_allocations()
                .any(|allocation| allocation.gpu(uuid).is_some_and(|gpu| !gpu.shared))
        };
        !self.absent
            && self
                .open_allocations()
                .all(|allocation| allocation.job.id != job)
            && self.gpus.iter().any(|gpu| !is_taken(&gpu.info.uuid))
    }
}

impl Ledger {
    /// The jobs that Slurm shows on GPU nodes where they have no allocation. Most of them simply have no GPUs.
    pub fn jobs_without_allocations(&self, queue: &Queue) -> BTreeMap<JobId, Vec<String>> {
        let mut jobs = BTreeMap::<JobId, Vec<String>>::new();
        for (job, location) in &queue.0 {
            let JobLocation::On(names) = location else {
                continue;
            };
            for node in names.iter().filter_map(|name| self.node_named(name)) {
                if node.may_lack_allocation_of(*job) {
                    jobs.entry(*job).or_default().push(node.name.clone());
                }
            }
        }
        jobs
    }

    /// Takes, by node, all of those jobs that do have GPUs there.
    pub fn note_unknown_jobs(&mut self, mut by_node: BTreeMap<String, Vec<JobId>>, now: Timestamp) {
        for place in 0..self.nodes.len() {
            let node = &mut self.nodes[place];
            let mut jobs = by_node.remove(&node.name).unwrap_or_default();
            jobs.retain(|job| node.may_lack_allocation_of(*job));
            node.live.unknown_jobs = jobs;
            if !node.live.unknown_jobs.is_empty() {
                self.reissue(place, now);
            }
        }
    }

    pub(super) fn unknown_jobs_on(&self, node: &NodeEntry) -> Vec<(JobId, Request)> {
        let with_request = |job: &JobId| {
            let live = self
                .live_runs(*job)
                .find(|live| live.ending_since.is_none());
            (*job, live.map_or(Request::NONE, |live| live.run.request))
        };
        node.live.unknown_jobs.iter().map(with_request).collect()
    }
}
