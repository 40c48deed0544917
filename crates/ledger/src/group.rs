//! Resource groups: a job's run, or a set of GPUs that an admin has named.

use std::collections::{BTreeMap, BTreeSet};

use libpower::protocol::groups::GroupSpec;
use libpower::run::{GroupId, Run};
use libpower::text::quote;
use libpower::units::{GpuIndex, Priority, Timestamp, Watts};
use serde::{Deserialize, Serialize};

use crate::{Ledger, Refusal};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub id: GroupId,
    pub(super) name: String,
    /// Its floors have been met once. Where floors do not fit, such groups keep theirs before newcomers get any.
    pub(super) admitted: bool,
    pub(super) owner: Owner,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Owner {
    Job(Box<JobGroup>),
    Admin(AdminGroup),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct JobGroup {
    pub run: Run,
    /// The nodes on which it holds or has reserved GPUs. A job without GPUs never has any.
    pub nodes: BTreeSet<String>,
    /// When EpilogSlurmctld came.
    pub ending_since: Option<Timestamp>,
    pub last_release: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct AdminGroup {
    pub spec: GroupSpec,
    pub phase: Phase,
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    /// Absent means every GPU of the node. Indices, not UUIDs, so that a swapped tray stays in the group.
    pub gpus: Option<BTreeSet<GpuIndex>>,
    /// Limits set with `gpu-policy`.
    pub pinned: BTreeMap<GpuIndex, Watts>,
    /// It joined without reprovisioning, so it grows only into what no other group wants, until it has its target.
    pub yielding: bool,
    /// Those of its GPUs that `gpupower assign` gave it, which are its own even while it is inactive.
    pub assigned: BTreeSet<GpuIndex>,
    pub partitions: BTreeSet<Partition>,
}

/// A MIG partition, by its place in its GPU's list, which outlasts a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Partition {
    pub gpu: GpuIndex,
    pub index: u32,
}

impl AdminGroup {
    pub fn check_settled(&self, name: &str) -> Result<(), Refusal> {
        match self.phase {
            Phase::Inactive | Phase::Active => Ok(()),
            between => Err(Refusal(format!(
                "resource group {name} is {}; try again when that has finished",
                between.name()
            ))),
        }
    }
}

impl Member {
    pub(super) fn of_gpus(gpus: BTreeSet<GpuIndex>) -> Member {
        Member {
            gpus: Some(gpus),
            ..Member::default()
        }
    }

    pub fn includes(&self, gpu: GpuIndex) -> bool {
        self.gpus.as_ref().is_none_or(|gpus| gpus.contains(&gpu))
    }

    /// Whether no other group may have this GPU.
    pub fn owns(&self, gpu: GpuIndex, phase: Phase) -> bool {
        self.assigned.contains(&gpu) || phase != Phase::Inactive && self.includes(gpu)
    }

    pub fn has_part_of(&self, gpu: GpuIndex) -> bool {
        self.partitions.iter().any(|partition| partition.gpu == gpu)
    }

    /// The part of it that `gpupower assign` gave.
    pub fn assigned_part(&self) -> Member {
        Member {
            gpus: Some(self.assigned.clone()),
            ..self.clone()
        }
    }

    fn has_assignments(&self) -> bool {
        !(self.assigned.is_empty() && self.partitions.is_empty())
    }

    pub fn join(&mut self, other: &Member) {
        self.assigned.extend(&other.assigned);
        self.partitions.extend(&other.partitions);
        self.gpus = self
            .gpus
            .as_ref()
            .zip(other.gpus.as_ref())
            .map(|(own, other)| own | other);
    }

    pub fn overlaps(&self, other: &Member) -> bool {
        let has_gpu_of = |whole: &Member, parts: &Member| {
            parts.partitions.iter().any(|part| whole.includes(part.gpu))
        };
        let share_gpu = match (&self.gpus, &other.gpus) {
            (Some(own), Some(others)) => !own.is_disjoint(others),
            (Some(gpus), None) | (None, Some(gpus)) => !gpus.is_empty(),
            (None, None) => true,
        };
        share_gpu
            || has_gpu_of(self, other)
            || has_gpu_of(other, self)
            || !self.partitions.is_disjoint(&other.partitions)
    }
}

impl Group {
    pub(super) fn priority(&self) -> Priority {
        match &self.owner {
            Owner::Job(job) => job.run.priority,
            Owner::Admin(admin) => admin.spec.priority,
        }
    }

    pub(super) fn job(&self) -> Option<&JobGroup> {
        match &self.owner {
            Owner::Job(job) => Some(job),
            Owner::Admin(_) => None,
        }
    }

    pub(super) fn admin(&self) -> Option<&AdminGroup> {
        match &self.owner {
            Owner::Admin(admin) => Some(admin),
            Owner::Job(_) => None,
        }
    }

    fn assigned_nodes(&self) -> impl Iterator<Item = &String> {
        let members = self.admin().into_iter().flat_map(|admin| &admin.members);
        members
            .filter(|(_, member)| member.has_assignments())
            .map(|(node, _)| node)
    }

    /// The nodes on which this admin's group claims GPUs now.
    fn claimed_nodes(&self) -> impl Iterator<Item = &String> {
        let active = self
            .admin()
            .filter(|admin| matches!(admin.phase, Phase::Activating | Phase::Active));
        active.into_iter().flat_map(|admin| admin.members.keys())
    }
}

impl Ledger {
    /// Adds, replaces or deletes a group, and gives back what was there.
    pub(super) fn put_group(
        &mut self,
        id: GroupId,
        new: Option<Group>,
        now: Timestamp,
    ) -> Option<Group> {
        let mut touched = BTreeSet::new();
        let old = self.groups.remove(&id);
        if let Some(old) = &old {
            self.group_names.remove(&old.name);
            if let Some(job) = old.job() {
                self.job_groups.remove(&(job.run.job.id, id));
            }
            for name in old.assigned_nodes() {
                let place = self.enrol(name);
                self.nodes[place]
                    .live
                    .assignees
                    .retain(|group| *group != id);
            }
            touched.extend(old.claimed_nodes().map(|name| self.enrol(name)));
            for place in &touched {
                self.nodes[*place]
                    .live
                    .admin_groups
                    .retain(|group| *group != id);
            }
        }
        if let Some(new) = new {
            self.group_names.insert(new.name.clone(), id);
            self.job_groups
                .extend(new.job().map(|job| (job.run.job.id, id)));
            for name in new.assigned_nodes() {
                let place = self.enrol(name);
                self.nodes[place].live.assignees.push(id);
            }
            for name in new.claimed_nodes() {
                let place = self.enrol(name);
                self.nodes[place].live.admin_groups.push(id);
                touched.insert(place);
            }
            self.groups.insert(id, new);
        }
        self.unsaved.groups.insert(id);
        for place in touched {
            self.refresh_claims(place, now);
        }
        old
    }

    pub(super) fn job_group_mut(&mut self, id: GroupId) -> Option<&mut JobGroup> {
        self.unsaved.groups.insert(id);
        match &mut self.groups.get_mut(&id)?.owner {
            Owner::Job(job) => Some(job),
            Owner::Admin(_) => None,
        }
    }

    /// Changes a copy of an admin's group, and puts that in its place.
    pub(super) fn amend_admin_group(
        &mut self,
        id: GroupId,
        now: Timestamp,
        amend: impl FnOnce(&mut AdminGroup),
    ) -> Option<Group> {
        let mut group = self.groups.get(&id)?.clone();
        if let Owner::Admin(admin) = &mut group.owner {
            amend(admin);
        }
        self.put_group(id, Some(group), now)
    }

    pub(super) fn admin_group_named(&self, name: &str) -> Result<(GroupId, &AdminGroup), Refusal> {
        let group = self
            .group_names
            .get(name)
            .and_then(|id| self.groups.get(id));
        let group = group.ok_or_else(|| {
            Refusal(format!(
                "resource group {} not found; `gpupower resource-group list` shows them all",
                quote(name)
            ))
        })?;
        match &group.owner {
            Owner::Admin(admin) => Ok((group.id, admin)),
            Owner::Job(job) => Err(Refusal(format!(
                "resource group {name} belongs to Slurm job {}, and ends with it",
                job.run.job.id
            ))),
        }
    }
}
