//! Why a GPU has its limit, and how users are told so.

use serde::{Deserialize, Serialize};

use crate::units::Watts;

/// Why a GPU has its limit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Cause {
    /// gpupower left the GPU as it found it.
    #[error("unchanged: the limit that the GPU had without gpupower")]
    Untouched,
    #[error("idle")]
    Idle,
    #[default]
    #[error("at its target")]
    Target,
    #[error("throttled: {domain} is at its power limit")]
    Throttled { domain: String },
    #[error(
        "starved: {domain} has too little power for all its jobs, so this one is slow until others end"
    )]
    Starved { domain: String },
    /// Steering has fitted the limit to the draw.
    #[error("steered: it draws less than its target, so it lends the rest to other jobs")]
    Steered,
    #[error("suspended: the job gives up most of its power until Slurm resumes it")]
    Suspended,
    /// A raise waits for other GPUs to be lowered.
    #[error("waiting for other GPUs to be lowered")]
    Waiting,
    /// A raise is held back by a load that is unknown or over its limit.
    #[error(
        "its limit cannot rise while part of the cluster may be over its power limit; `gpupower status` says which"
    )]
    Blocked,
    #[error("the limit that an admin has given resource group {group}")]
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

impl Cause {
    /// Whether the cluster lacks the power that the job wants.
    pub fn is_shortage(&self) -> bool {
        matches!(
            self,
            Cause::Throttled { .. }
                | Cause::Starved { .. }
                | Cause::Blocked
                | Cause::Offline
                | Cause::BootedOffline
        )
    }

    /// Whether a limit beneath the target costs the job nothing, or lasts only a moment.
    pub fn is_harmless(&self) -> bool {
        matches!(
            self,
            Cause::Steered
                | Cause::Suspended
                | Cause::Waiting
                | Cause::Profile
                | Cause::Observed { .. }
        )
    }
}

fn observed(would_be: Option<Watts>) -> String {
    match would_be {
        Some(limit) => format!("no limit is set, and it would be {limit}"),
        None => "no limit is set".to_owned(),
    }
}
