//! The states of GPUs, their totals, and the filters of lists.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::allocation::NodeAllocation;
use crate::gpu::Gpu;
use crate::text::quote;

/// How a GPU is given out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Assignment {
    #[default]
    None,
    Whole,
    Partitions,
    /// Through shards or MPS.
    Shared,
}

impl Assignment {
    pub fn by_jobs<'a>(
        gpu: &Gpu,
        partitions_assigned: u32,
        mut allocations: impl Iterator<Item = &'a NodeAllocation>,
    ) -> Assignment {
        match allocations.find_map(|allocation| allocation.gpu(&gpu.uuid)) {
            _ if partitions_assigned > 0 => Assignment::Partitions,
            Some(used) if used.shared => Assignment::Shared,
            Some(_) => Assignment::Whole,
            None => Assignment::None,
        }
    }
}

/// A GPU shows the first of these that is true of it, and a filter takes it for any that is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum GpuStatus {
    /// Its node is powered down, or its agent has stopped reporting.
    Down,
    Faulty,
    Assigned,
    #[default]
    Unassigned,
    /// Only for filters.
    Partitioned,
}

impl GpuStatus {
    const NAMES: [(&str, GpuStatus); 7] = [
        ("assigned", GpuStatus::Assigned),
        ("unassigned", GpuStatus::Unassigned),
        ("partitioned", GpuStatus::Partitioned),
        ("down", GpuStatus::Down),
        ("faulty", GpuStatus::Faulty),
        ("free", GpuStatus::Unassigned),
        ("idle", GpuStatus::Unassigned),
    ];

    pub fn of(is_down: bool, is_faulty: bool, assignment: Assignment) -> GpuStatus {
        match assignment {
            _ if is_down => GpuStatus::Down,
            _ if is_faulty => GpuStatus::Faulty,
            Assignment::None => GpuStatus::Unassigned,
            _ => GpuStatus::Assigned,
        }
    }

    pub fn name(self) -> &'static str {
        let named = GpuStatus::NAMES.iter().find(|(_, state)| *state == self);
        named.map_or("", |(name, _)| name)
    }
}

impl fmt::Display for GpuStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not a GPU's state; write assigned, unassigned, partitioned, down or faulty")]
pub struct GpuStatusError(String);

impl FromStr for GpuStatus {
    type Err = GpuStatusError;

    fn from_str(text: &str) -> Result<GpuStatus, GpuStatusError> {
        let mut names = GpuStatus::NAMES.iter();
        let named = names.find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        let (_, state) = named.ok_or_else(|| GpuStatusError(quote(text)))?;
        Ok(*state)
    }
}

/// What filters and totals need to know of a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Occupancy {
    pub state: GpuStatus,
    pub assignment: Assignment,
    pub partitions: u32,
    pub partitions_assigned: u32,
}

impl Occupancy {
    pub fn is(self, state: GpuStatus) -> bool {
        match state {
            GpuStatus::Assigned => self.assignment != Assignment::None,
            GpuStatus::Unassigned => self.assignment == Assignment::None,
            GpuStatus::Partitioned => self.partitions > 0,
            GpuStatus::Down | GpuStatus::Faulty => self.state == state,
        }
    }
}

/// A GPU must pass each part that is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct GpuFilter {
    pub nodes: Option<Vec<String>>,
    /// Any of these, each some words of NVML's name in any letter case: `h100`, `NVIDIA H100`.
    pub models: Vec<String>,
    /// Any of these.
    pub states: Vec<GpuStatus>,
    /// Each word must be part of its `NODE:INDEX`, model, UUID, group or an enforced profile, or be its state,
    /// its job or a hostlist with its node.
    pub search: String,
}

impl GpuFilter {
    pub fn accepts(&self, model: &str, usage: Occupancy) -> bool {
        (self.states.is_empty() || self.states.iter().any(|state| usage.is(*state)))
            && (self.models.is_empty() || self.models.iter().any(|named| names_model(named, model)))
    }
}

/// By whole words, so that `b200` is not a GB200 nor `a10` an A100.
fn names_model(named: &str, model: &str) -> bool {
    words(named).all(|word| words(model).any(|part| part.eq_ignore_ascii_case(word)))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let parts = text.split(|c: char| !c.is_alphanumeric());
    parts.filter(|word| !word.is_empty())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "inventory.Tally"))]
pub struct Tally {
    pub total: u32,
    pub assigned: u32,
    pub unassigned: u32,
}

impl Tally {
    fn add(&mut self, total: u32, assigned: u32) {
        self.total += total;
        self.assigned += assigned;
        self.unassigned += total - assigned;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Assignments {
    pub whole_gpu: u32,
    /// Partitions that were given out one by one, not with their whole GPU.
    pub partition: u32,
    /// GPUs that jobs have through shards or MPS.
    pub shared_gpu: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Summary {
    /// A GPU is assigned if any part of it is.
    pub gpus: Tally,
    pub partitions: Tally,
    pub assignments: Assignments,
    pub partitioned_gpus: u32,
    pub down_gpus: u32,
    pub faulty_gpus: u32,
    /// GPUs by NVML's name.
    pub models: BTreeMap<String, u32>,
}

impl Summary {
    pub fn add(&mut self, model: &str, usage: Occupancy) {
        self.gpus.add(1, usage.is(GpuStatus::Assigned).into());
        self.partitions
            .add(usage.partitions, usage.partitions_assigned);
        match usage.assignment {
            Assignment::None => {}
            Assignment::Whole => self.assignments.whole_gpu += 1,
            Assignment::Partitions => self.assignments.partition += usage.partitions_assigned,
            Assignment::Shared => self.assignments.shared_gpu += 1,
        }
        self.partitioned_gpus += u32::from(usage.is(GpuStatus::Partitioned));
        self.down_gpus += u32::from(usage.is(GpuStatus::Down));
        self.faulty_gpus += u32::from(usage.is(GpuStatus::Faulty));
        match self.models.get_mut(model) {
            Some(count) => *count += 1,
            None => drop(self.models.insert(model.to_owned(), 1)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_named_by_whole_words() {
        for named in ["h100", "NVIDIA H100 80GB HBM3", "nvidia_h100", "H100-80gb"] {
            assert!(names_model(named, "NVIDIA H100 80GB HBM3"), "{named}");
        }
        assert!(!names_model("b200", "NVIDIA GB200"));
        assert!(!names_model("a10", "NVIDIA A100-SXM4-40GB"));
    }
}
