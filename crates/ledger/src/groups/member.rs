//! The GPUs and partitions that an admin's group has on one node.

use std::collections::{BTreeMap, BTreeSet};

use libpower::units::{GpuIndex, Watts};
use serde::{Deserialize, Serialize};

use crate::nodes::GpuEntry;

/// What a group has of one node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Member {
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

/// A MIG partition, by its position in its GPU's list, which outlasts a reboot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Partition {
    pub gpu: GpuIndex,
    pub index: u32,
}

impl Member {
    pub fn includes(&self, gpu: GpuIndex) -> bool {
        self.gpus.as_ref().is_none_or(|gpus| gpus.contains(&gpu))
    }

    pub fn whole_gpus(&self, installed: &[GpuEntry]) -> BTreeSet<GpuIndex> {
        match &self.gpus {
            Some(gpus) => gpus.clone(),
            None => installed.iter().map(|gpu| gpu.info.index).collect(),
        }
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

    pub fn has_assignments(&self) -> bool {
        !(self.assigned.is_empty() && self.partitions.is_empty())
    }

    pub fn join(&mut self, other: &Member) {
        self.assigned.extend(&other.assigned);
        self.partitions.extend(&other.partitions);
        self.gpus = match (&self.gpus, &other.gpus) {
            (Some(own), Some(others)) => Some(own | others),
            _ => None,
        };
    }

    /// Whether it has a whole GPU of which `other` has a partition.
    fn has_gpu_of(&self, other: &Member) -> bool {
        other.partitions.iter().any(|it| self.includes(it.gpu))
    }

    pub fn overlaps(&self, other: &Member) -> bool {
        let share_gpu = match (&self.gpus, &other.gpus) {
            (Some(own), Some(others)) => !own.is_disjoint(others),
            (Some(gpus), None) | (None, Some(gpus)) => !gpus.is_empty(),
            (None, None) => true,
        };
        share_gpu
            || self.has_gpu_of(other)
            || other.has_gpu_of(self)
            || !self.partitions.is_disjoint(&other.partitions)
    }
}
