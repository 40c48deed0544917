//! One admin's group. A command edits a copy, and `Groups` puts that in the group's place.

use std::collections::BTreeMap;

use libpower::protocol::groups::GroupSpec;
use libpower::run::GroupId;
use libpower::units::GpuIndex;
use serde::{Deserialize, Serialize};

use super::member::Member;
use crate::nodes::{GpuEntry, NodeEntry};
use crate::{Refusal, Result};

/// A strict change stores the group to go back to under these keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdminGroup {
    pub id: GroupId,
    pub name: String,
    /// Its floors have been met once.
    pub admitted: bool,
    pub spec: GroupSpec,
    pub phase: Phase,
    /// By the node's name.
    pub members: BTreeMap<String, Member>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Inactive,
    Activating,
    Active,
    Deactivating,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Phase::Inactive => "inactive",
            Phase::Activating => "activating",
            Phase::Active => "active",
            Phase::Deactivating => "deactivating",
        }
    }
}

/// A group, with what it has of one node.
#[derive(Clone, Copy, Debug)]
pub struct Tenant<'a> {
    pub group: &'a AdminGroup,
    pub member: &'a Member,
}

impl Tenant<'_> {
    /// Whether no other group may have this GPU.
    pub fn owns(&self, gpu: GpuIndex) -> bool {
        self.member.assigned.contains(&gpu)
            || self.group.phase != Phase::Inactive && self.member.includes(gpu)
    }
}

impl AdminGroup {
    /// Whether it demands power for its GPUs.
    pub fn is_active(&self) -> bool {
        matches!(self.phase, Phase::Activating | Phase::Active)
    }

    pub fn on(&self, node: &NodeEntry) -> Option<Tenant<'_>> {
        Some(Tenant {
            group: self,
            member: self.members.get(&node.name)?,
        })
    }

    pub fn check_settled(&self) -> Result<()> {
        match self.phase {
            Phase::Inactive | Phase::Active => Ok(()),
            Phase::Activating | Phase::Deactivating => Err(Refusal(format!(
                "resource group {} is {}; try again when that has finished",
                self.name,
                self.phase.name()
            ))),
        }
    }

    pub fn add(&mut self, node: &str, added: Member) {
        match self.members.get_mut(node) {
            Some(member) => member.join(&added),
            None => drop(self.members.insert(node.to_owned(), added)),
        }
    }

    /// `installed` are the GPUs that the node has reported.
    pub fn remove(&mut self, node: &str, installed: &[GpuEntry], removed: &Member) {
        let Some(mut member) = self.members.remove(node) else {
            return;
        };
        let mut gpus = member.whole_gpus(installed);
        gpus.retain(|index| !removed.includes(*index));
        member.pinned.retain(|index, _| gpus.contains(index));
        member.assigned.retain(|index| gpus.contains(index));
        member
            .partitions
            .retain(|part| !removed.includes(part.gpu) && !removed.partitions.contains(part));
        if !gpus.is_empty() || !member.partitions.is_empty() {
            member.gpus = Some(gpus);
            self.members.insert(node.to_owned(), member);
        }
    }
}
