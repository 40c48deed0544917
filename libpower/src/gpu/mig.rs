//! MIG partitioning as a node sees it: what its GPUs can be split into, and what it was told to do.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// No GPU has more partitions. It stands in where a driver tells its own figure only in MIG mode.
const MOST_PARTITIONS: u32 = 7;

/// Names one `gpupower mig set`. A later one has a larger id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct ChangeId(pub u64);

/// The number of partitions on each of a node's GPUs. Zero means MIG is off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Layout {
    /// First, so that the greater of two layouts is the newer.
    pub change: ChangeId,
    pub count: u32,
}

/// The layouts that the server asks of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MigDesired {
    /// To be made now, whatever it destroys. It is given only while Slurm starts no job on the node.
    pub order: Option<Layout>,
    /// To be restored, for a node that loses its files when it reboots.
    pub standing: Option<Layout>,
    /// The server has not had the node's [`MigInventory`] since it started.
    #[serde(rename = "wants_survey")]
    pub wants_inventory: bool,
}

/// What a node keeps on disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MigRecord {
    pub standing: Option<Layout>,
    pub last_order: Option<(ChangeId, MigOutcome)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "mig.Outcome"))]
#[serde(rename_all = "snake_case")]
pub enum MigOutcome {
    Done,
    /// These NVML indices change their MIG mode only with a reset.
    NeedsReset(Vec<crate::units::GpuIndex>),
    Failed(String),
}

/// What only the agent reads of a node, because it would slow the hooks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Survey"))]
pub struct MigInventory {
    pub gpus: Vec<GpuMigInfo>,
    pub record: MigRecord,
    /// Why the GPUs do not have the standing layout.
    pub trouble: Option<String>,
}

impl MigInventory {
    pub fn of(&self, uuid: &str) -> Option<&GpuMigInfo> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "GpuSurvey"))]
pub struct GpuMigInfo {
    pub uuid: String,
    pub memory_mib: Option<u64>,
    /// Absent on a model or driver without MIG.
    pub mode: Option<MigMode>,
    /// Empty where the driver lists them only in MIG mode.
    pub profiles: Vec<MigProfile>,
    /// By the partition's UUID.
    pub sizes: Vec<(String, PartitionSize)>,
}

impl GpuMigInfo {
    pub fn most_partitions(&self) -> u32 {
        let most = self.profiles.iter().map(|profile| profile.most).max();
        self.mode.map_or(0, |_| most.unwrap_or(MOST_PARTITIONS))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MigMode {
    pub is_on: bool,
    /// The mode after the next GPU reset.
    pub will_be_on: bool,
}

impl MigMode {
    pub fn needs_reset(self) -> bool {
        self.is_on != self.will_be_on
    }
}

/// A kind of GPU instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MigProfile {
    /// NVML's id, which is not the number that it is asked for by.
    pub id: u32,
    /// Such as `3g.40gb`.
    pub name: String,
    pub compute_slices: u32,
    pub memory_mib: u64,
    /// How many of them one GPU has room for.
    pub most: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PartitionSize {
    pub memory_mib: u64,
    pub encoders: u32,
    pub decoders: u32,
}

/// The largest profile of which a GPU holds `count`. Of equal ones it is the first, which is the plain one.
pub fn profile_for(profiles: &[MigProfile], count: u32) -> Option<&MigProfile> {
    let fitting = profiles.iter().rev().filter(|it| it.most >= count);
    fitting.max_by_key(|profile| (profile.compute_slices, profile.memory_mib))
}

/// `3g.40gb`, from NVML's name of a partition or a profile.
pub fn profile_name(name: &str) -> &str {
    name.rsplit_once("MIG ").map_or(name, |(_, rest)| rest)
}

/// Changing the mode resets a GPU, which takes seconds.
pub const TIME_PER_GPU: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_gets_the_largest_profile_that_fits_so_often() {
        let h100 = [
            ("1g.10gb", 1, 10, 7),
            ("2g.20gb", 2, 20, 3),
            ("3g.40gb", 3, 40, 2),
            ("4g.40gb", 4, 40, 1),
            ("7g.80gb", 7, 80, 1),
            ("1g.20gb", 1, 20, 4),
            ("1g.10gb-me", 1, 10, 7),
        ]
        .map(|(name, compute_slices, memory_mib, most)| MigProfile {
            id: 0,
            name: name.into(),
            compute_slices,
            memory_mib,
            most,
        });
        let chosen = [1, 2, 3, 4, 5, 7, 8].map(|count| Some(&*profile_for(&h100, count)?.name));
        let expected = [
            "7g.80gb", "3g.40gb", "2g.20gb", "1g.20gb", "1g.10gb", "1g.10gb",
        ];
        assert_eq!(chosen[..6], expected.map(Some));
        assert_eq!(chosen[6], None);
    }
}
