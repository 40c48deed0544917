//! The jobs on one node. `Jobs` lends this out for reading only.

use libpower::allocation::{AllocationId, NodeAllocation};
use libpower::run::GroupId;
use libpower::units::{JobId, Timestamp};
use serde::{Deserialize, Serialize};

use crate::nodes::NodeEntry;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenAllocation {
    #[serde(rename = "hold")]
    pub allocation: NodeAllocation,
    pub group: GroupId,
    /// Present from a start of the server until the node reports the allocation: when it was last known to run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_known: Option<Timestamp>,
}

#[derive(Clone, Debug, Default)]
pub struct NodeJobs {
    pub open: Vec<OpenAllocation>,
    /// Allocations that the ledger has ended and the node has not.
    pub released: Vec<AllocationId>,
    /// Allocations that ended while this database was not in use. The node may still have their final figures.
    pub missed: Vec<(JobId, AllocationId)>,
    /// The UUIDs of the GPUs that Slurm has given to a run whose Prolog has not reported yet.
    pub reservations: Vec<(String, GroupId)>,
    /// The jobs that Slurm runs on the node's GPUs without an allocation.
    pub unknown: Vec<JobId>,
    /// The jobs whose counters the node's agent has yet to read for someone who waits.
    pub wanted_totals: Vec<JobId>,
}

impl NodeJobs {
    pub fn allocations(&self) -> impl Iterator<Item = &NodeAllocation> {
        self.open.iter().map(|open| &open.allocation)
    }

    pub fn of_run(&self, id: GroupId) -> impl Iterator<Item = &NodeAllocation> {
        let own = self.open.iter().filter(move |open| open.group == id);
        own.map(|open| &open.allocation)
    }

    pub fn has_open(&self, id: &AllocationId) -> bool {
        self.allocations().any(|allocation| allocation.id == *id)
    }

    /// The allocations that have a GPU. There are several only where it is shared.
    pub fn on_gpu(&self, uuid: &str) -> impl Iterator<Item = &OpenAllocation> {
        self.open
            .iter()
            .filter(|open| open.allocation.gpu(uuid).is_some())
    }

    pub fn reservation(&self, uuid: &str) -> Option<GroupId> {
        let reservation = self.reservations.iter().find(|(gpu, _)| gpu == uuid);
        reservation.map(|(_, group)| *group)
    }

    pub fn has_group(&self, group: GroupId) -> bool {
        self.open.iter().any(|open| open.group == group)
            || self.reservations.iter().any(|(_, owner)| *owner == group)
    }

    /// False also where every GPU belongs to another job, which spares a question to Slurm.
    pub fn may_lack_allocation_of(&self, job: JobId, node: &NodeEntry) -> bool {
        !node.absent
            && self
                .allocations()
                .all(|allocation| allocation.job.id != job)
            && node
                .gpus
                .iter()
                .any(|gpu| !self.is_taken_whole(&gpu.info.uuid))
    }

    fn is_taken_whole(&self, uuid: &str) -> bool {
        let mut uses = self
            .allocations()
            .filter_map(|allocation| allocation.gpu(uuid));
        uses.any(|gpu| !gpu.shared)
    }
}
