//! An allocation: one run of a job on one node, with what its GPUs really ran at.

pub mod summary;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::clock::{NodeTime, Uptime};
use crate::dps::{DpsOutcome, DpsResult, NO_CAPS};
use crate::gpu::Module;
use crate::job::Job;
use crate::meter::Meter;
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::rules::JobPolicy;
use crate::units::{GpuIndex, SlurmIndex, StepId, Timestamp, Watts};

/// Made by the node at Prolog, because neither a job's id nor its restart count names one run.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct AllocationId(pub String);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Hold"))]
pub struct NodeAllocation {
    pub id: AllocationId,
    pub node: String,
    pub job: Job,
    pub request: Request,
    /// Whether the job expects an answer: it gave options or a comment, valid or not, or a budget leaves it without power.
    pub has_asked: bool,
    pub started: Timestamp,
    /// The node's uptime at `started`. All later times count on from it, whatever the wall clock does.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "start_stamp")]
    pub start_uptime: Option<Uptime>,
    /// The allocation got its GPUs when the job was already running, because its Prolog was lost or could not identify them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopted: bool,
    /// The settings may not outlast the hook, so they are read again before the next task.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_check: bool,
    pub ending: Option<Ending>,
    pub gpus: Vec<AllocatedGpu>,
    /// The job had further GPUs here, which could not be identified.
    pub has_unknown_gpus: bool,
    /// What the agent needs to try again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unidentified: Option<Unidentified>,
    /// Trouble that concerns no single GPU.
    pub notices: Vec<String>,
    /// Whether the job has had all that it asked for, at least once. A strict job needs that to start.
    pub satisfied: bool,
    /// An admin has restored the GPUs under the running job.
    pub settings_withdrawn: bool,
    #[serde(rename = "ruling")]
    pub job_policy: JobPolicy,
    /// The server has not yet answered about this allocation, so its GPUs stay as they are.
    #[serde(rename = "awaits_ruling")]
    pub awaits_job_policy: bool,
    /// The running steps that have options of their own, oldest first.
    pub steps: Vec<JobStep>,
    /// Present wherever DPS owns the settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dps: Option<DpsOutcome>,
}

/// A job's devices on this node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Devices {
    /// Each is a Slurm index or a UUID.
    pub names: Vec<String>,
    pub indices: Vec<SlurmIndex>,
    pub is_mps_share: bool,
}

/// A job's devices, of which some could not be identified, and the allocation's notices about that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Unidentified {
    pub devices: Devices,
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Step"))]
pub struct JobStep {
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
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Ending {
    pub at: Timestamp,
    pub by: EndedBy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum EndedBy {
    Epilog,
    NextProlog,
    /// Slurm showed the job gone from the node.
    Slurm,
    Reboot,
    /// The node no longer knows the allocation.
    LostRecord,
}

impl EndedBy {
    fn caveat(self) -> Option<&'static str> {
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

/// One GPU in an allocation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "GpuUse"))]
pub struct AllocatedGpu {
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
    /// The driver has dropped what a hook set, because it had no other client and no persistence mode.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub forgets_settings: bool,
    /// How the GPU last differed from the request.
    pub warnings: Vec<String>,
    pub meter: Meter,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<Module>,
    /// As last read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module_limit: Option<Watts>,
    /// Oldest first. A node drops the entries that the server has stored, except the last.
    pub timeline: Vec<Period>,
}

impl AllocatedGpu {
    pub fn latest(&self) -> Option<&Period> {
        self.timeline.last()
    }
}

/// A stretch of time under one set of settings, as read back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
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

impl NodeAllocation {
    /// The time by this allocation's own clock, which starts at `started` and follows the node's uptime.
    pub fn time_at(&self, now: &NodeTime) -> Timestamp {
        match &self.start_uptime {
            Some(start) if start.boot_id == now.uptime.boot_id => {
                let elapsed_ns = now.uptime.uptime_ns.saturating_sub(start.uptime_ns);
                self.started + std::time::Duration::from_nanos(elapsed_ns)
            }
            _ => now.wall,
        }
    }

    /// Moves all of its times alike, so that it starts at `started`.
    pub fn move_to(&mut self, started: Timestamp) {
        let by_ms = started.0.wrapping_sub(self.started.0).cast_signed();
        let shift = |time: &mut Timestamp| time.0 = time.0.saturating_add_signed(by_ms);
        shift(&mut self.started);
        if let Some(ending) = &mut self.ending {
            shift(&mut ending.at);
        }
        for gpu in &mut self.gpus {
            gpu.meter.times_mut().into_iter().for_each(shift);
            for period in &mut gpu.timeline {
                shift(&mut period.from);
            }
        }
    }

    /// What a reader of the job's figures should know.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.adopted {
            caveats.push("the record is partial: the job's Prolog was lost or did not find its GPUs, so its energy was not measured from its start");
        }
        caveats.extend(self.ended_by().and_then(EndedBy::caveat));
        let modules = self.gpus.iter().filter_map(|gpu| gpu.module);
        caveats.extend(modules.filter(|module| module.has_the_counter).take(1).map(|_| {
            "the energy is that of the Grace module, with its CPU and memory, in equal parts for the module's GPUs"
        }));
        let mut caveats: Vec<String> = caveats.into_iter().map(str::to_owned).collect();
        if let Some(limit) = self.gpus.iter().filter_map(|gpu| gpu.module_limit).min() {
            caveats.push(format!(
                "the limit is the GPU's own; its whole Grace module is limited to {limit}"
            ));
        }
        caveats
    }

    /// Whether this replaces its stored self, which ended that way. A power cut can bring back a node
    /// record from before an ending, and the reboot then ends the allocation again, without its last counters.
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

    pub fn gpu(&self, uuid: &str) -> Option<&AllocatedGpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    pub fn give_up_settings(&mut self) {
        self.settings_withdrawn = true;
        self.add_notice("an admin put the GPUs back as they were found".to_owned());
    }

    /// DPS's verdict decides about a strict job: it works through the BMC, and NVML may show its profiles only later.
    pub fn note_dps(&mut self, outcome: DpsOutcome, gpus_on_node: usize) {
        self.satisfied = outcome.result == DpsResult::Activated;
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

/// The allocations on one GPU. There are several only where it is shared.
pub fn allocations_on<'a>(
    allocations: impl IntoIterator<Item = &'a NodeAllocation>,
    uuid: &str,
) -> Vec<&'a NodeAllocation> {
    allocations
        .into_iter()
        .filter(|allocation| allocation.gpu(uuid).is_some())
        .collect()
}
