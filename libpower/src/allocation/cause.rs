//! Why a GPU has its limit, and how users are told so.

use serde::{Deserialize, Serialize};

use crate::units::Watts;

/// Why a GPU has its limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Cause {
    /// gpupower left the GPU as it found it.
    #[error("the site's own setting")]
    Untouched,
    #[error("idle")]
    Idle,
    #[error("at its target")]
    Target,
    #[error("throttled: {domain} is at its power limit")]
    Throttled { domain: String },
    #[error("starved: the floors do not fit in {domain}")]
    Starved { domain: String },
    /// Steering has fitted the limit to the draw.
    #[error("steered: it draws less, and the limit follows its draw")]
    Steered,
    #[error("suspended: the job keeps only its floor until Slurm resumes it")]
    Suspended,
    /// A raise waits for other GPUs to be lowered.
    #[error("waiting for other GPUs to be lowered")]
    Waiting,
    /// A raise is held back by a load that is unknown or over its limit.
    #[error("raises are blocked; `gpupower status` says why")]
    Blocked,
    #[error("the grant of resource group {group}")]
    AdminGroup { group: String },
    /// An admin's standing setting for the node.
    #[error("an admin's setting for the node")]
    Preset,
    /// A firmware profile has lowered the limit.
    #[error("the limit that its firmware profile sets")]
    Profile,
    #[error("gpupowerd is unreachable, so this node has only the watts that it had before")]
    Offline,
    #[error(
        "this node has not reached gpupowerd since it booted, so its GPUs stay at their minimum"
    )]
    BootedOffline,
    #[error("observe mode: {}", observed(*.would_be))]
    Observed { would_be: Option<Watts> },
    #[error("an admin has paused gpupower on this node")]
    Paused,
    #[error("the node is in maintenance, so gpupower leaves its GPUs alone")]
    Maintenance,
    /// DPS owns the settings.
    #[error("DPS owns the settings")]
    Dps,
    #[error("NVML did not take the setting")]
    WriteFailed,
    /// Found only at the job's end.
    #[error("something else changed the GPU, at some time before the job ended")]
    ChangedOutside,
}

fn observed(would_be: Option<Watts>) -> String {
    match would_be {
        Some(limit) => format!("would be {limit}"),
        None => "nothing is written".to_owned(),
    }
}
