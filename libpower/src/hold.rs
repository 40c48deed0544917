//! A hold: one run of a job on one node, with what its GPUs really ran at.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::dps::{NO_CAPS, Outcome, Verdict};
use crate::job::Job;
use crate::meter::Meter;
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::units::{GpuIndex, SlurmIndex, StepId, Timestamp, Watts};
use crate::wish::Ruling;

/// Made by the node at Prolog, because neither a job's id nor its restart count names one run.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct HoldId(pub String);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub id: HoldId,
    pub node: String,
    pub job: Job,
    pub request: Request,
    /// Whether the job gave options or a comment, valid or not, and so expects an answer.
    pub has_asked: bool,
    pub started: Timestamp,
    pub ending: Option<Ending>,
    pub gpus: Vec<GpuUse>,
    /// The job had further GPUs here, which could not be identified.
    pub has_unknown_gpus: bool,
    /// Trouble that concerns no single GPU.
    pub notices: Vec<String>,
    /// Whether the job has had all that it asked for, at least once. A strict job needs that to start.
    pub satisfied: bool,
    /// An admin has restored the GPUs under the running job.
    pub settings_withdrawn: bool,
    pub ruling: Ruling,
    /// The server has not yet answered about this hold, so its GPUs stay as they are.
    pub awaits_ruling: bool,
    /// The running steps that have options of their own, oldest first.
    pub steps: Vec<Step>,
    /// Present wherever DPS owns the settings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dps: Option<Outcome>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub id: StepId,
    pub request: Request,
    /// The UUIDs of the GPUs on which its options count.
    pub gpus: Vec<String>,
    /// Why they do not count on others.
    pub notices: Vec<String>,
    /// The process that ends the step. If that dies, any other does.
    pub keeper_pid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub at: Timestamp,
    pub by: EndedBy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndedBy {
    Epilog,
    NextProlog,
    /// Slurm showed the job gone from the node.
    Slurm,
    Reboot,
    /// The node no longer knows the hold.
    LostRecord,
}

impl EndedBy {
    /// What a reader of the job's figures should know.
    pub fn caveat(self) -> Option<&'static str> {
        match self {
            EndedBy::Epilog => None,
            EndedBy::NextProlog => {
                Some("the job's Epilog was lost, so its figures run until the next job's Prolog")
            }
            EndedBy::Slurm => {
                Some("the job's Epilog was lost, so its figures run until Slurm showed it gone")
            }
            EndedBy::Reboot => Some("the node rebooted during the job"),
            EndedBy::LostRecord => Some("the node has no final record of the job"),
        }
    }
}

/// One GPU in a hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuUse {
    pub uuid: String,
    pub index: GpuIndex,
    /// The job's devices on this GPU, as Slurm numbers them.
    pub slurm_indices: Vec<SlurmIndex>,
    pub model: String,
    /// The job holds a MIG slice, shards or an MPS share, not the whole GPU.
    pub shared: bool,
    /// The limit that the job's options and bundle call for, if they call for one.
    pub target: Option<Watts>,
    /// Whether the GPU was ever left beneath its floor.
    pub starved: bool,
    /// How the GPU last differed from the request.
    pub warnings: Vec<String>,
    pub meter: Meter,
    /// Oldest first. A node drops the entries that the server has stored, except the last.
    pub timeline: Vec<Period>,
}

impl GpuUse {
    pub fn latest(&self) -> Option<&Period> {
        self.timeline.last()
    }
}

/// A stretch of time under one set of settings, as read back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub from: Timestamp,
    pub limit: Option<Watts>,
    pub profiles: ProfileSet,
    pub cause: Cause,
    /// The step whose options were in force.
    pub step: Option<StepId>,
    /// The job's energy on this GPU when the period began, if that is known.
    pub joules_before: Option<f64>,
}

/// Why a GPU has its limit.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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

impl Hold {
    /// Whether this replaces its stored self, which ended that way. A power cut can bring back a node
    /// record from before an ending, and the reboot then ends the hold again, without its last counters.
    pub fn replaces(&self, stored: Option<EndedBy>) -> bool {
        self.ended_by() != Some(EndedBy::Reboot)
            || !matches!(stored, Some(EndedBy::Epilog | EndedBy::NextProlog))
    }

    pub fn ended_by(&self) -> Option<EndedBy> {
        self.ending.map(|ending| ending.by)
    }

    pub fn is_open(&self) -> bool {
        self.ending.is_none()
    }

    pub fn gpu(&self, uuid: &str) -> Option<&GpuUse> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    pub fn give_up_settings(&mut self) {
        self.settings_withdrawn = true;
        self.add_notice("an admin put the GPUs back as they were found".to_owned());
    }

    /// DPS's verdict decides about a strict job: it works through the BMC, and NVML may show its profiles only later.
    pub fn note_dps(&mut self, outcome: Outcome, gpus_on_node: usize) {
        self.satisfied = outcome.result == Verdict::Activated;
        // Even a job that asked for nothing is told that it has no group.
        self.has_asked |= !self.satisfied;
        self.notices.extend(outcome.notice());
        self.notices
            .extend(self.request.cap.map(|_| NO_CAPS.to_owned()));
        if self.satisfied && self.request.has_settings() && self.gpus.len() < gpus_on_node {
            self.add_notice(format!(
                "DPS groups hold whole nodes, so the job's settings apply to all {gpus_on_node} GPUs here, \
                 and to any job that comes to share the node"
            ));
        }
        self.dps = Some(outcome);
    }

    pub fn add_notice(&mut self, notice: String) {
        if !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }
}

/// The holds on one GPU. There are several only where it is shared.
pub fn holders<'a>(holds: impl IntoIterator<Item = &'a Hold>, uuid: &str) -> Vec<&'a Hold> {
    holds
        .into_iter()
        .filter(|hold| hold.gpu(uuid).is_some())
        .collect()
}
