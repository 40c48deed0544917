//! Nodes that an admin has handed to an engineer.

use serde::{Deserialize, Serialize};

use crate::units::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum MaintenanceStage {
    /// The node's GPUs are charged their maximum, and gpupower leaves them alone.
    HandedOver,
    /// Other GPUs are being lowered. Until they have been, the node is not the engineer's.
    MakingRoom,
    /// A domain has no room for the node any more, so gpupower governs it until there is.
    Suspended,
}

/// Nodes whose maintenance is alike.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MaintenanceView {
    /// A hostlist.
    pub nodes: String,
    pub stage: MaintenanceStage,
    /// The stage in words.
    pub message: String,
    /// The admin who asked for it.
    pub who: String,
    pub since_ms: Timestamp,
    /// Absent where only `gpupower maintenance end` ends it.
    pub until_ms: Option<Timestamp>,
}
