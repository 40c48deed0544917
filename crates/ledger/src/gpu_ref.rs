//! One GPU, as all parts of the ledger see it together.

use libpower::allocation::Cause;
use libpower::profile::ProfileSet;
use libpower::units::Watts;

use crate::Ledger;
use crate::cluster::Cluster;
use crate::gate::Account;
use crate::groups::AdminGroup;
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
    pub account: &'a Account,
    pub plan: &'a GpuPlan,
}

pub fn gpus_of<'a>(ledger: &'a Ledger, node: &'a NodeEntry) -> impl Iterator<Item = GpuRef<'a>> {
    node.slots().map(move |(slot, entry)| GpuRef {
        cluster: &ledger.cluster,
        slot,
        node,
        entry,
        account: ledger.gate.account(slot),
        plan: ledger.plan.of(slot),
    })
}

pub fn all_gpus(ledger: &Ledger) -> impl Iterator<Item = GpuRef<'_>> {
    ledger
        .cluster
        .nodes
        .iter()
        .flat_map(|node| gpus_of(ledger, node))
}

impl<'a> GpuRef<'a> {
    /// The limit that the GPU has or is about to have.
    pub fn level(&self) -> Watts {
        self.account.level(self.entry)
    }

    pub fn is_observed(&self) -> bool {
        matches!(self.account.reason, Reason::Observed(_))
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
        match self.account.reason {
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
        if let Some(group) = self.admin_group() {
            return Cause::AdminGroup {
                group: group.name.clone(),
            };
        }
        match demand.ceiling {
            Some(Ceiling::Preset) => Cause::Preset,
            Some(Ceiling::Site) => Cause::Untouched,
            None => Cause::Target,
        }
    }
}
