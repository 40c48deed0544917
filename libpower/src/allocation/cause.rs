//! Why a GPU has its limit, and how users are told so.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::units::Watts;

/// Why a GPU has its limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case", tag = "kind")]
pub enum Cause {
    /// gpupower left the GPU as it found it.
    Untouched,
    Idle,
    Target,
    Throttled {
        domain: String,
    },
    Starved {
        domain: String,
    },
    /// Steering has fitted the limit to the draw.
    Steered,
    /// A raise waits for other GPUs to be lowered.
    Waiting,
    /// A raise is held back by a load that is unknown or over its limit.
    Blocked,
    AdminGroup {
        group: String,
    },
    /// An admin's standing setting for the node.
    Preset,
    /// A firmware profile has lowered the limit.
    Profile,
    Offline,
    Observed {
        would_be: Option<Watts>,
    },
    Paused,
    /// DPS owns the settings.
    Dps,
    WriteFailed,
    /// Found only at the job's end.
    ChangedOutside,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Cause::Untouched => f.write_str("the site's own setting"),
            Cause::Idle => f.write_str("idle"),
            Cause::Target => f.write_str("at its target"),
            Cause::Throttled { domain } => write!(f, "throttled: {domain} is at its power limit"),
            Cause::Starved { domain } => write!(f, "starved: the floors do not fit in {domain}"),
            Cause::Steered => f.write_str("steered: it draws less, and the limit follows its draw"),
            Cause::Waiting => f.write_str("waiting for other GPUs to be lowered"),
            Cause::Blocked => f.write_str("raises are blocked; `gpupower status` says why"),
            Cause::AdminGroup { group } => write!(f, "the grant of resource group {group}"),
            Cause::Preset => f.write_str("an admin's setting for the node"),
            Cause::Profile => f.write_str("the limit that its firmware profile sets"),
            Cause::Offline => f.write_str("gpupowerd is unreachable, so limits only go down"),
            Cause::Observed {
                would_be: Some(limit),
            } => write!(f, "observe mode: would be {limit}"),
            Cause::Observed { would_be: None } => f.write_str("observe mode: nothing is written"),
            Cause::Paused => f.write_str("an admin has paused gpupower on this node"),
            Cause::Dps => f.write_str("DPS owns the settings"),
            Cause::ChangedOutside => {
                f.write_str("something else changed the GPU, at some time before the job ended")
            }
            Cause::WriteFailed => f.write_str("NVML did not take the setting"),
        }
    }
}
