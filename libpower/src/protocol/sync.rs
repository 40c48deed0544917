//! The exchange between a node and the server: a report in, a desired state out.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::allocation::{AllocationId, Cause, NodeAllocation};
use crate::clock::Uptime;
use crate::gpu::mig::{MigDesired, MigInventory};
use crate::gpu::{Inventory, Reading};
use crate::policy::Policy;
use crate::policy::PolicyDigest;
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::rules::JobPolicy;
use crate::saving::{Setting, Signals};
use crate::units::{GpuIndex, JobId, Milliwatts, Timestamp, Watts};

/// Counts the servers that have led on a shared database. It is 0 where there is only ever one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(pub u32);

/// Orders a node's desired states. An older one is never applied. Its upper bits are the term, so all that an
/// earlier leader sends is older.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct Generation(pub u64);

impl Generation {
    /// The bits beneath the term hold milliseconds until the year 2248.
    const TERM_SHIFT: u32 = 43;

    pub fn term(self) -> Term {
        Term((self.0 >> Self::TERM_SHIFT) as u32)
    }

    pub fn next(self, term: Term, now: Timestamp) -> Generation {
        let by_clock = (u64::from(term.0) << Self::TERM_SHIFT).saturating_add(now.0);
        Generation(by_clock.max(self.0.saturating_add(1)))
    }
}

/// What gpupower may do on a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Enforce,
    /// Record what would be done, and write nothing.
    Observe,
    /// Leave every GPU as it is now.
    Pause,
    /// Put every GPU back as it was found, then write nothing.
    Restore,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Mode::Enforce => "enforce",
            Mode::Observe => "observe",
            Mode::Pause => "pause",
            Mode::Restore => "restore",
        })
    }
}

/// What a node's own file says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct NodeConfig {
    pub digest: PolicyDigest,
    /// The keys that have changed since its agent started, and that it cannot follow.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub need_restart: Vec<String>,
}

/// A node's whole state, taken under its lock. It is safe to lose or to repeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Report"))]
pub struct NodeReport {
    pub node: String,
    /// The gpupower release that made the report.
    pub version: String,
    pub from_agent: bool,
    #[serde(rename = "stamp")]
    pub uptime: Uptime,
    /// The newest desired state that the node has stored.
    pub generation: Generation,
    /// Absent when NVML failed, or when an agent has sent the same before.
    pub inventory: Option<Inventory>,
    pub gpus: Vec<GpuState>,
    /// Every open allocation, and ended ones that the server has not yet stored.
    #[serde(rename = "holds")]
    pub allocations: Vec<NodeAllocation>,
    /// Why NVML failed, or what else is wrong with the node as a whole.
    pub problem: Option<String>,
    /// From an agent, unless it has sent the same before.
    #[serde(rename = "survey", skip_serializing_if = "Option::is_none")]
    pub mig_inventory: Option<MigInventory>,
    /// Why the agent runs on an earlier version of its config.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config_error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub config: Option<NodeConfig>,
    /// The node has no record from before, so what it found may be gpupower's own settings.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_new_record: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GpuState {
    pub uuid: String,
    /// Absent when the GPU could not be read.
    pub reading: Option<Reading>,
    /// The site limit, while gpupower holds a setting. At other times it is the GPU's own limit.
    pub found_limit: Option<Watts>,
    /// The profiles to go back to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub found_profiles: Option<ProfileSet>,
    /// A lowering by hand or by a firmware profile, which holds even against an admin's standing cap.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lowered_to: Option<Watts>,
    /// The draw was not read for this report.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_old_draw: bool,
    /// The highest limit that the GPU has, or may be given on what the node already knows.
    #[serde(rename = "reach")]
    pub max_pending_limit: Watts,
    /// What stands in for the GPU's grant, since the node moved watts among its GPUs during an outage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offline_limit: Option<Watts>,
    /// The GPU is an engineer's, and has a reading only while a job runs on its node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_handed_over: bool,
    /// The energy counter. Only the agent reads it.
    pub energy_mj: Option<u64>,
    /// The share of time in which a kernel ran. Only the agent reads it, and NVML has none under MIG.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub utilization_pct: Option<u8>,
    #[serde(default, skip_serializing_if = "Signals::is_empty")]
    pub signals: Signals,
    /// Why the last read or write failed.
    pub fault: Option<String>,
}

impl GpuState {
    pub fn configured(&self) -> Option<Watts> {
        self.reading?.configured_watts()
    }

    /// By the energy counter where that has told it, since NVML's own reading covers at most a second.
    pub fn mean_draw(&self) -> Option<Milliwatts> {
        self.signals.mean_draw.or(self.reading?.draw)
    }

    pub fn site_limit(&self) -> Option<Watts> {
        self.found_limit.or(self.configured())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Desired"))]
pub struct DesiredState {
    pub generation: Generation,
    pub mode: Mode,
    /// Whether the node lies inside a power budget.
    pub budgeted: bool,
    /// A domain above the node is over its limit, so the grants are ceilings and allow no raise.
    pub is_beneath_excess: bool,
    /// Whether the server knows the node's GPUs.
    pub has_inventory: bool,
    /// One for each GPU that a budget or an admin's group governs. The node decides about the others.
    pub grants: Vec<Grant>,
    /// The allocations whose jobs are gone.
    pub released: Vec<AllocationId>,
    /// Ended allocations whose final figures the server lacks, as after a restore. The node sends them again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missed: Vec<(JobId, AllocationId)>,
    /// For the allocations that are under any rules.
    #[serde(rename = "rulings")]
    pub job_policies: Vec<(AllocationId, JobPolicy)>,
    /// An admin's standing setting: profiles for jobs that ask for nothing, and a cap for all.
    pub preset: Request,
    /// The standing settings of single GPUs, which outrank `preset`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gpu_presets: Vec<(GpuIndex, Request)>,
    pub mig: MigDesired,
    /// Jobs that Slurm runs on the node's GPUs without an allocation, each with its options if they are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unknown_jobs: Vec<(JobId, Request)>,
    /// For a node that has lost its record: each GPU's UUID, and the limit and profiles that it was found with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub found: Vec<(String, Watts, ProfileSet)>,
    /// Slurm starts no job on the node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_drained: bool,
    /// The GPUs are charged their maximum. The node puts each back as it was found, and then stays paused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_maintenance: bool,
    /// The bundles that the server has in force, which outrank those in the node's own file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
    /// The node's load without its GPUs, where the server knows it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_load: Option<Watts>,
    /// The jobs whose counters someone is waiting for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub wanted_totals: Vec<JobId>,
    /// For the allocations whose jobs search for a ceiling on their clocks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clock_settings: Vec<(AllocationId, Setting)>,
}

/// One GPU's standing setting: its own, and the node's for what that leaves open.
pub fn preset_of(gpu: GpuIndex, of_node: Request, of_gpus: &[(GpuIndex, Request)]) -> Request {
    match of_gpus.iter().find(|(index, _)| *index == gpu) {
        Some((_, own)) => own.over(of_node),
        None => of_node,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Grant {
    pub uuid: String,
    /// The allocations that the server knew on this GPU. With any others, the grant allows no raise.
    #[serde(rename = "holds")]
    pub allocations: Vec<AllocationId>,
    pub limit: Watts,
    /// The most that the GPU may keep once nobody holds the GPU. Absent where the grant is for these allocations' pool alone.
    pub idle_limit: Option<Watts>,
    /// The watts belong to an admin's group, so the node may not move them to another GPU.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_admin_group: bool,
    /// An admin's profiles, for when no job asks for any.
    pub profiles: ProfileSet,
    pub cause: Cause,
}

impl DesiredState {
    pub fn grant(&self, uuid: &str) -> Option<&Grant> {
        self.grants.iter().find(|grant| grant.uuid == uuid)
    }

    /// The policy that a node goes by, given the one in its own file.
    pub fn policy_or<'a>(&'a self, own: &'a Policy) -> &'a Policy {
        match &self.policy {
            Some(of_server) if !own.under_dps => of_server,
            _ => own,
        }
    }

    pub fn preset_of(&self, gpu: GpuIndex) -> Request {
        preset_of(gpu, self.preset, &self.gpu_presets)
    }

    /// Whether the server decides about any of the node's GPUs, also between jobs.
    pub fn governs(&self) -> bool {
        self.budgeted
            || !self.grants.is_empty()
            || self.preset.has_settings()
            || !self.gpu_presets.is_empty()
    }

    /// Whether one of this allocation's raises waits for other GPUs to be lowered.
    pub fn is_waiting(&self, allocation: &AllocationId) -> bool {
        let mut waiting = self.grants.iter().filter(|it| it.cause == Cause::Waiting);
        waiting.any(|grant| grant.allocations.contains(allocation))
    }
}
