//! What only its own node knows of an allocation. None of it is reported.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::NodeAllocation;
use crate::units::SlurmIndex;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LocalState {
    /// The settings may not outlast the hook, so they are read again before the next task.
    pub needs_check: bool,
    pub unidentified: Option<Unidentified>,
    /// The UUIDs of the GPUs whose driver has dropped what a hook set, for lack of a client and of persistence mode.
    pub forgetful_gpus: BTreeSet<String>,
}

/// One entry of a job's file, which the plugin reads and a lost record is rebuilt from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LocalAllocation {
    #[serde(flatten)]
    pub allocation: NodeAllocation,
    #[serde(default)]
    pub local: LocalState,
}

impl From<NodeAllocation> for LocalAllocation {
    fn from(allocation: NodeAllocation) -> LocalAllocation {
        let local = LocalState::default();
        LocalAllocation { allocation, local }
    }
}

/// A job's devices on this node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobDevices {
    /// Each is a Slurm index or a UUID.
    pub names: Vec<String>,
    pub indices: Vec<SlurmIndex>,
    pub is_mps_share: bool,
    /// The job asked for GPUs here, and Slurm named none.
    #[serde(default)]
    pub is_left_without: bool,
}

impl JobDevices {
    pub fn is_of_gpu_job(&self) -> bool {
        !self.names.is_empty() || self.is_left_without
    }
}

/// What the agent needs to try again, where some of a job's devices could not be identified.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unidentified {
    pub devices: JobDevices,
    /// The allocation's notices that are withdrawn once it succeeds.
    pub notices: Vec<String>,
}
