//! Admins' resource groups: their changes, and how they are shown.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::entity::Entity;
use super::operation::Operation;
use crate::profile::{DpsProfileId, ProfileSet};
use crate::units::{Amount, GpuIndex, JobId, Priority, Watts};

/// What an admin chooses for a group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GroupSpec {
    pub external_id: i64,
    /// Absent means the cluster's default, which is then fixed for the group's life.
    pub bundle: Option<String>,
    pub priority: Priority,
    pub profiles: ProfileSet,
    /// Whether `gpu-policy` may move watts between the group's nodes.
    pub shared_gpu: bool,
    pub prs_enabled: bool,
    /// Without it the group needs its target, and is never throttled for another.
    pub dpm_enable: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum GroupChange {
    Create(GroupSpec),
    Add(Vec<Entity>),
    Remove(Vec<Entity>),
    Activate,
    Update(GroupUpdate),
    Delete,
}

/// Each part that is given replaces the group's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct GroupUpdate {
    pub bundle: Option<String>,
    pub use_default_bundle: bool,
    pub priority: Option<Priority>,
    pub profiles: Option<ProfileSet>,
    pub shared_gpu: Option<bool>,
    pub prs_enabled: Option<bool>,
}

/// The conditions under which a change is made.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct Terms {
    /// It gets its target, or fails and changes nothing.
    pub strict: bool,
    /// It may lower other groups.
    pub allow_reprovision: bool,
    pub dry_run: bool,
}

impl Default for Terms {
    fn default() -> Terms {
        Terms {
            strict: false,
            allow_reprovision: true,
            dry_run: false,
        }
    }
}

/// One limit for each of a node's GPUs that is in an active group, in index order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GpuPolicy {
    pub node: String,
    pub limits: Vec<Amount>,
}

/// What to give or take back. Whatever is left open is chosen automatically.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Share"))]
#[serde(default)]
pub struct AssignmentRequest {
    pub group: String,
    /// For taking back, it may be left out if the group has GPUs on one node only.
    pub node: Option<String>,
    /// A partition, not a whole GPU.
    pub partition: bool,
    pub gpu: Option<GpuIndex>,
    /// The partition's place in its GPU's list.
    pub partition_index: Option<u32>,
}

impl AssignmentRequest {
    pub fn is_partition(&self) -> bool {
        self.partition || self.partition_index.is_some()
    }

    pub fn allows(&self, gpu: GpuIndex, partition: Option<u32>) -> bool {
        self.gpu.is_none_or(|wanted| wanted == gpu)
            && (self.partition_index.is_none() || self.partition_index == partition)
    }
}

/// What was given or taken back. The operation ends when the node has read the change back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Assigned {
    pub group: String,
    pub node: String,
    pub index: GpuIndex,
    pub partition_index: Option<u32>,
    /// The partition's, else the GPU's. It is absent if that is gone.
    pub uuid: Option<String>,
    pub operation: Operation,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GroupView {
    pub group_name: String,
    pub external_id: i64,
    pub activation_status: String,
    /// DPS's named policies gave way to bundles, so this is always empty.
    pub policy_name: String,
    pub resource_names: Vec<String>,
    pub properties: BTreeMap<String, bool>,
    pub prs_enabled: bool,
    pub dpm_enable: bool,
    pub priority: Priority,
    pub policy_bundle: String,
    pub shared_gpu_enable: bool,
    pub workload_profile_ids: Vec<DpsProfileId>,
    /// The Slurm job that the group belongs to.
    pub job_id: Option<JobId>,
    /// The GPUs that it has now, by node.
    pub gpus: BTreeMap<String, Vec<GpuIndex>>,
    /// The sum of those GPUs' limits, as last read.
    pub limit_w: Watts,
}
