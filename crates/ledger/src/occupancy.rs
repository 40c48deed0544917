//! Who has each GPU and partition, and which nodes cannot give any out.

use libpower::gpu::Gpu;
use libpower::gpu::mig::GpuMigInfo;
use libpower::protocol::gpu_filter::{Assignment, GpuStatus, Occupancy};
use libpower::protocol::gpus::has_partition;
use libpower::protocol::obstacle::Obstacle;
use libpower::units::Timestamp;

use crate::group::{Group, Member, Partition, Phase};
use crate::node::{GpuEntry, NodeEntry};
use crate::{Ledger, Refusal};

impl NodeEntry {
    pub(super) fn refusal(&self, obstacle: Obstacle) -> Refusal {
        Refusal(format!("{}: {obstacle}", self.name))
    }
}

impl NodeEntry {
    pub(super) fn mig_info_of(&self, gpu: &GpuEntry) -> Option<&GpuMigInfo> {
        self.live.mig_inventory.as_ref()?.of(&gpu.info.uuid)
    }

    pub(super) fn is_faulty(&self, gpu: &GpuEntry) -> bool {
        gpu.state.fault.is_some() || self.unreadable.contains(&gpu.info.index)
    }
}

impl Ledger {
    /// Whether agents that are alive may not yet have reported since the server started.
    pub fn is_warming_up(&self) -> bool {
        self.raises_wait_until.is_some()
    }

    /// A node that has never had an agent only speaks through its jobs, so its silence says nothing.
    pub(super) fn is_down(&self, node: &NodeEntry, now: Timestamp) -> bool {
        node.absent || node.has_agent && !self.is_warming_up() && !self.agent_is_alive(node, now)
    }

    /// What is wrong with a node, as a list of GPUs should tell it.
    pub(super) fn trouble_of(&self, node: &NodeEntry, now: Timestamp) -> Option<Obstacle> {
        if node.absent {
            Some(Obstacle::PoweredDown)
        } else if self.is_down(node, now) || node.last_report.is_none() {
            Some(Obstacle::Silent)
        } else {
            (node.gpus.is_empty()).then(|| Obstacle::NoGpus(node.problem.clone()))
        }
    }

    /// The same for a change, which needs the agent and a driver that answers.
    pub(super) fn obstacle_of(&self, node: &NodeEntry, now: Timestamp) -> Option<Obstacle> {
        let is_blind = node.gpus.iter().all(|gpu| gpu.state.reading.is_none());
        self.trouble_of(node, now)
            .or_else(|| (!self.agent_is_alive(node, now)).then_some(Obstacle::Silent))
            .or_else(|| is_blind.then(|| Obstacle::NoGpus(node.problem.clone())))
    }

    /// The admins' groups that have something on a node: the active ones, then those that were assigned a part of it.
    pub(super) fn tenants<'a>(
        &'a self,
        node: &'a NodeEntry,
    ) -> impl Iterator<Item = (&'a Group, Phase, &'a Member)> {
        let active = &node.live.admin_groups;
        let others = node.live.assignees.iter().filter(|id| !active.contains(id));
        active.iter().chain(others).filter_map(|id| {
            let group = self.groups.get(id)?;
            let admin = group.admin()?;
            Some((group, admin.phase, admin.members.get(&node.name)?))
        })
    }

    /// The admin's group that has all of a GPU.
    pub(super) fn whole_owner<'a>(&'a self, node: &'a NodeEntry, gpu: &Gpu) -> Option<&'a Group> {
        let mut tenants = self.tenants(node);
        let owner = tenants.find(|(_, phase, member)| member.owns(gpu.index, *phase));
        owner.map(|(group, ..)| group)
    }

    pub(super) fn partition_owner<'a>(
        &'a self,
        node: &'a NodeEntry,
        gpu: &Gpu,
        index: usize,
    ) -> Option<&'a Group> {
        let partition = Partition {
            gpu: gpu.index,
            index: index as u32,
        };
        let mut tenants = self.tenants(node);
        let owner = tenants.find(|(_, phase, member)| {
            member.owns(gpu.index, *phase) || member.partitions.contains(&partition)
        });
        owner.map(|(group, ..)| group)
    }

    pub(super) fn is_partition_taken(&self, node: &NodeEntry, gpu: &Gpu, index: usize) -> bool {
        let is_held =
            |allocation| has_partition(allocation, gpu, &gpu.slices[index].uuid, &node.slurm_order);
        self.partition_owner(node, gpu, index).is_some() || node.open_allocations().any(is_held)
    }

    /// It allocates nothing, since lists and totals ask it of every GPU.
    pub(super) fn usage_of(&self, node: &NodeEntry, gpu: &GpuEntry, now: Timestamp) -> Occupancy {
        let info = &gpu.info;
        let taken = (0..info.slices.len()).filter(|at| self.is_partition_taken(node, info, *at));
        let partitions_assigned = taken.count() as u32;
        let assignment = if gpu.reserved.is_some() || self.whole_owner(node, info).is_some() {
            Assignment::Whole
        } else {
            Assignment::by_jobs(info, partitions_assigned, node.open_allocations())
        };
        Occupancy {
            state: GpuStatus::of(self.is_down(node, now), node.is_faulty(gpu), assignment),
            assignment,
            partitions: info.slices.len() as u32,
            partitions_assigned,
        }
    }
}
