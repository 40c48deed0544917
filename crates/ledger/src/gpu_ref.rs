//! One GPU, as all parts of the ledger see it together.

use libpower::allocation::{Cause, NodeAllocation};
use libpower::profile::ProfileSet;
use libpower::protocol::gpus::has_partition;
use libpower::units::Watts;

use crate::Ledger;
use crate::cluster::Cluster;
use crate::gate::GateGpu;
use crate::groups::{AdminGroup, Partition, Tenant};
use crate::jobs::{JobGroup, OpenAllocation};
use crate::node_index::GpuSlot;
use crate::nodes::{GpuEntry, NodeEntry};
use crate::plan::{Ceiling, GpuPlan};
use crate::reason::Reason;

#[derive(Clone, Copy)]
pub struct GpuRef<'a> {
    cluster: &'a Cluster,
    pub slot: GpuSlot,
    pub node: &'a NodeEntry,
    pub entry: &'a GpuEntry,
    pub gate: &'a GateGpu,
    pub plan: &'a GpuPlan,
}

pub fn gpus_of<'a>(ledger: &'a Ledger, node: &'a NodeEntry) -> impl Iterator<Item = GpuRef<'a>> {
    node.slots().map(move |(slot, entry)| GpuRef {
        cluster: &ledger.cluster,
        slot,
        node,
        entry,
        gate: ledger.gate.of(slot),
        plan: ledger.plan.of(slot),
    })
}

pub fn all_gpus(ledger: &Ledger) -> impl Iterator<Item = GpuRef<'_>> {
    let nodes = ledger.cluster.nodes.iter();
    nodes.flat_map(|node| gpus_of(ledger, node))
}

impl<'a> GpuRef<'a> {
    /// The limit that the GPU has or is about to have.
    pub fn level(&self) -> Watts {
        self.gate.level(self.entry)
    }

    pub fn is_observed(&self) -> bool {
        matches!(self.gate.reason, Reason::Observed(_))
    }

    /// The allocations that have the GPU. There are several only where it is shared.
    pub fn open_allocations(self) -> impl Iterator<Item = &'a OpenAllocation> {
        let jobs = self.cluster.jobs.on(self.node.index);
        jobs.on_gpu(&self.entry.info.uuid)
    }

    pub fn allocations(self) -> impl Iterator<Item = &'a NodeAllocation> {
        self.open_allocations().map(|open| &open.allocation)
    }

    /// The job that Slurm has given the GPU, until its Prolog reports.
    pub fn reserved_for(&self) -> Option<&'a JobGroup> {
        let jobs = &self.cluster.jobs;
        jobs.get(
            jobs.on(self.node.index)
                .reservation(&self.entry.info.uuid)?,
        )
    }

    pub fn tenants(self) -> impl Iterator<Item = Tenant<'a>> {
        self.cluster.groups.tenants(self.node)
    }

    /// The admin's group that has all of the GPU.
    pub fn whole_owner(&self) -> Option<&'a AdminGroup> {
        let owner = self.tenants().find(|it| it.owns(self.entry.info.index));
        Some(owner?.group)
    }

    pub fn partition_owner(&self, index: u32) -> Option<&'a AdminGroup> {
        let gpu = self.entry.info.index;
        let partition = Partition { gpu, index };
        let owner = self
            .tenants()
            .find(|it| it.owns(gpu) || it.member.partitions.contains(&partition));
        Some(owner?.group)
    }

    pub fn is_partition_taken(&self, index: u32) -> bool {
        let info = &self.entry.info;
        let uuid = &info.slices[index as usize].uuid;
        let mut allocations = self.allocations();
        self.partition_owner(index).is_some()
            || allocations.any(|it| has_partition(it, info, uuid, &self.node.slurm_order))
    }

    /// The name of the group that the GPU is fitted under, else of any that has it or a part of it.
    pub fn group_name(&self) -> Option<&'a str> {
        if let Some(demand) = self.plan.demand {
            return self.cluster.group_name(demand.group);
        }
        if let Some(open) = self.open_allocations().next() {
            return self.cluster.group_name(open.group);
        }
        let mut partitions = 0..self.entry.info.slices.len() as u32;
        let owner = self.whole_owner();
        let owner = owner.or_else(|| partitions.find_map(|index| self.partition_owner(index)));
        Some(&owner?.name)
    }

    /// The admin's group that governs the GPU.
    pub fn admin_group(&self) -> Option<&'a AdminGroup> {
        self.cluster.groups.get(self.plan.demand?.group)
    }

    /// The profiles of that group. One that has only a partition sets none.
    pub fn group_profiles(&self) -> Option<ProfileSet> {
        let tenant = self.admin_group()?.on(self.node)?;
        let has_whole_gpu = tenant.member.includes(self.entry.info.index);
        Some(if has_whole_gpu {
            tenant.group.spec.profiles
        } else {
            ProfileSet::default()
        })
    }

    /// The reason for the GPU's grant, as nodes and users are told it.
    pub fn cause(&self) -> Cause {
        let site = &self.cluster.site;
        match self.gate.reason {
            Reason::Waiting | Reason::Blocked if self.plan.demand.is_none() => Cause::Idle,
            Reason::Satisfied => self.cause_when_satisfied(),
            Reason::Throttled(full) => Cause::Throttled {
                domain: full.name(site),
            },
            Reason::Starved(full) => Cause::Starved {
                domain: full.name(site),
            },
            Reason::Steered => Cause::Steered,
            Reason::Waiting => Cause::Waiting,
            Reason::Blocked => Cause::Blocked,
            Reason::Observed(limit) => Cause::Observed {
                would_be: Some(limit),
            },
        }
    }

    fn cause_when_satisfied(&self) -> Cause {
        let Some(demand) = self.plan.demand else {
            return Cause::Idle;
        };
        match (demand.ceiling, self.admin_group()) {
            (Some(Ceiling::Suspended), _) => Cause::Suspended,
            (_, Some(group)) => Cause::AdminGroup {
                group: group.name.clone(),
            },
            (Some(Ceiling::Preset), None) => Cause::Preset,
            (Some(Ceiling::Site), None) => Cause::Untouched,
            (None, None) => Cause::Target,
        }
    }
}
