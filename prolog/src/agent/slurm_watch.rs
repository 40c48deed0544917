//! Without a server, the agent asks Slurm itself which jobs are on its node, and whether that is drained.

use std::collections::BTreeMap;
use std::time::Instant;

use libpower::request::Request;
use slurm::commands::UnknownJobs;

use crate::changes::{self, RecordChange, SLURM_CHECK_INTERVAL};
use crate::node::NodeContext;

#[derive(Default)]
pub struct SlurmWatch {
    asked: Option<Instant>,
    unknown_jobs: UnknownJobs,
    pub is_drained: bool,
}

impl SlurmWatch {
    /// Releases the jobs that are gone, and adopts those that have no allocation.
    pub fn poll(&mut self, node: &mut NodeContext) -> Vec<RecordChange> {
        if matches!(self.asked, Some(asked) if asked.elapsed() < SLURM_CHECK_INTERVAL) {
            return Vec::new();
        }
        let Ok(record) = node.files.read_record() else {
            return Vec::new();
        };
        let (release, queue) = changes::release(node, &record, None);
        self.asked = Some(Instant::now());
        let mut changes = vec![release];
        let Some(queue) = queue else {
            return changes;
        };
        let name = node.files.node.clone();
        let mut without_allocations = BTreeMap::new();
        for (job, location) in queue.0 {
            if location.nodes().contains(&name) && record.allocation_of(job).is_none() {
                without_allocations.insert(job, vec![name.clone()]);
            }
        }
        let unknown = self.unknown_jobs.sift(&node.slurm, &without_allocations);
        for job in unknown.into_values().flatten() {
            changes.extend(changes::adoption(node, job, Request::NONE));
        }
        self.is_drained = record.open_allocations().next().is_none() && {
            let states = node.slurm.node_states(Some(&name)).unwrap_or_default();
            states.get(&name).is_some_and(|state| state.is_closed())
        };
        changes
    }
}
