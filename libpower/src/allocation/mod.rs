//! An allocation: one run of a job on one node, with what its GPUs really ran at.
//!
//! [`NodeAllocation`] is what a node reports and the server stores. [`LocalState`] never leaves the node.

mod activity;
mod cause;
mod local;
mod shortfall;
mod step_use;
mod strict;
pub mod summary;

use serde::{Deserialize, Serialize};

use crate::clock::{NodeTime, Uptime};
use crate::counters::CounterTotals;
use crate::dps::{DpsOutcome, DpsResult, NO_CAPS};
use crate::gpu::Module;
use crate::job::Job;
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::rules::JobPolicy;
use crate::saving::Saving;
use crate::tariff::Tariff;
use crate::units::{GpuIndex, Milliwatts, SlurmIndex, StepId, Timestamp, Watts};

pub use activity::Activity;
pub use cause::Cause;
pub use local::{JobDevices, LocalAllocation, LocalState, Unidentified};
pub use shortfall::{Shortfall, WouldBe};
pub use step_use::{StepMark, StepUse};
pub use strict::POOL_IS_OFFLINE;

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
    /// One of its steps has had options of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_step_asked: bool,
    pub started: Timestamp,
    /// The node's uptime at `started`. All later times count on from it, whatever the wall clock does.
    #[serde(rename = "start_stamp", skip_serializing_if = "Option::is_none")]
    pub start_uptime: Option<Uptime>,
    /// The allocation got its GPUs when the job was already running, because its Prolog was lost or could not identify them.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopted: bool,
    pub ending: Option<Ending>,
    pub gpus: Vec<AllocatedGpu>,
    /// The job had further GPUs here, which could not be identified.
    pub has_unknown_gpus: bool,
    /// Trouble that concerns no single GPU.
    pub notices: Vec<String>,
    /// Whether the job has had all that it asked for, at least once. A strict job needs that to start.
    pub satisfied: bool,
    /// An admin has restored the GPUs under the running job.
    pub settings_withdrawn: bool,
    /// Why the node may set no ceiling on this job's clocks, whatever its options are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock_obstacle: Option<String>,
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
    /// Every step, with or without options. A node drops those that are over once the server has stored them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub step_uses: Vec<StepUse>,
    /// The node's standing profiles, if the job got them because it asked for none.
    #[serde(default, skip_serializing_if = "ProfileSet::is_empty")]
    pub node_profiles: ProfileSet,
    /// Each GPU's equal part of the node's base load, where that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_load_share: Option<Milliwatts>,
    /// The tariff at its start, where there is no server to keep that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tariff: Option<Box<Tariff>>,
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

impl JobStep {
    pub(crate) fn counts_on(&self, uuid: &str) -> bool {
        self.gpus.iter().any(|gpu| gpu == uuid)
    }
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
            EndedBy::LostRecord => Some(
                "the record is partial: there is no final record of the job from the node, so \
                 it ends where it was last known",
            ),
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
    /// How the GPU last differed from the request.
    pub warnings: Vec<String>,
    #[serde(rename = "meter")]
    pub totals: CounterTotals,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<Module>,
    /// As last read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module_limit: Option<Watts>,
    /// The factory's limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_limit: Option<Watts>,
    /// Absent before the first read-back, and in the records of release 0.1.0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shortfall: Option<Shortfall>,
    /// Present once the GPU has been in observe mode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would_be: Option<Box<WouldBe>>,
    #[serde(default)]
    pub activity: Activity,
    /// Present once the job has had a bound on its slowdown here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saving: Option<Box<Saving>>,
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

    /// How long it has lasted by `now`, or until its end.
    pub fn age_ms(&self, now: Timestamp) -> u64 {
        let end = self.ending.map_or(now, |ending| ending.at);
        end.0.saturating_sub(self.started.0)
    }

    /// Whether any of its GPUs has been held beneath its target, or has lost time to a ceiling on its clock.
    pub fn was_held_back(&self) -> bool {
        let mut shortfalls = self.gpus.iter().flat_map(|gpu| &gpu.shortfall);
        let mut savings = self.gpus.iter().flat_map(|gpu| &gpu.saving);
        shortfalls.any(Shortfall::has_happened) || savings.any(|saving| saving.so_far().1 > 0)
    }

    pub fn gave_options(&self) -> bool {
        self.has_asked || self.has_step_asked
    }

    /// Moves all of its times alike, so that it starts at `started`.
    pub fn move_to(&mut self, started: Timestamp) {
        let by_ms = started.0.wrapping_sub(self.started.0).cast_signed();
        let mut times = vec![&mut self.started];
        times.extend(self.ending.as_mut().map(|ending| &mut ending.at));
        for gpu in &mut self.gpus {
            times.extend(gpu.totals.times_mut());
            times.extend(gpu.timeline.iter_mut().map(|period| &mut period.from));
        }
        for time in times {
            time.0 = time.0.saturating_add_signed(by_ms);
        }
    }

    /// What a reader of the job's figures should know.
    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::new();
        if self.adopted {
            caveats.push(
                "the record is partial: the job's Prolog was lost or did not find its GPUs, \
                 so its energy was not measured from its start",
            );
        }
        caveats.extend(self.ended_by().and_then(EndedBy::caveat));
        let mut modules = self.gpus.iter().filter_map(|gpu| gpu.module);
        if modules.any(|module| module.has_the_counter) {
            caveats.push(
                "the energy is that of the Grace module, with its CPU and memory, in equal \
                 parts for the module's GPUs",
            );
        }
        let mut caveats: Vec<String> = caveats.into_iter().map(str::to_owned).collect();
        if let Some(limit) = self.gpus.iter().filter_map(|gpu| gpu.module_limit).min() {
            caveats.push(format!(
                "the limit is the GPU's own; its whole Grace module is limited to {limit}"
            ));
        }
        caveats
    }

    /// Whether this replaces a stored copy that was ended by `stored`. A power cut can bring back a node
    /// record from before an ending, and the reboot then ends the allocation again, without its last counters.
    pub fn replaces(&self, stored: Option<EndedBy>) -> bool {
        self.ended_by() != Some(EndedBy::Reboot)
            || !matches!(stored, Some(EndedBy::Epilog | EndedBy::NextProlog))
    }

    pub fn ended_by(&self) -> Option<EndedBy> {
        self.ending.map(|ending| ending.by)
    }

    pub fn is_partial(&self) -> bool {
        self.adopted || self.ended_by() == Some(EndedBy::LostRecord)
    }

    pub fn is_open(&self) -> bool {
        self.ending.is_none()
    }

    pub fn gpu(&self, uuid: &str) -> Option<&AllocatedGpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    pub(crate) fn has_gpu(&self, uuid: &str) -> bool {
        self.gpu(uuid).is_some()
    }

    pub(crate) fn gpu_mut(&mut self, uuid: &str) -> Option<&mut AllocatedGpu> {
        self.gpus.iter_mut().find(|gpu| gpu.uuid == uuid)
    }

    pub fn end(&mut self, by: EndedBy, now: &NodeTime) {
        let at = self.time_at(now);
        self.ending = Some(Ending { at, by });
        let age_ms = self.age_ms(at);
        for step in &mut self.step_uses {
            step.until_ms.get_or_insert(age_ms);
        }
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
        if self.request.cap.is_some() {
            self.notices.push(NO_CAPS.to_owned());
        }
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
