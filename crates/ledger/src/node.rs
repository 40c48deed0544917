//! What the ledger keeps of each node and GPU.

use libpower::allocation::{AllocationId, Cause, NodeAllocation, allocations_on};
use libpower::clock::Uptime;
use libpower::gpu::mig::MigInventory;
use libpower::gpu::{Bounds, Gpu, SlurmDevice};
use libpower::pool::PoolId;
use libpower::profile::ProfileSet;
use libpower::protocol::sync::{DesiredState, Generation, GpuState, Grant, Mode, preset_of};
use libpower::request::Request;
use libpower::rules::JobPolicy;
use libpower::run::GroupId;
use libpower::topology::{DomainId, NodeId};
use libpower::units::{GpuIndex, JobId, Timestamp, Watts};
use serde::{Deserialize, Serialize};

use crate::claims::{Ceiling, Claim};
use crate::mig::NodeMig;
use crate::steering::Sample;
use crate::{Ledger, Refusal};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeEntry {
    pub name: String,
    pub generation: Generation,
    /// Overrides the cluster's mode.
    pub(super) mode: Option<Mode>,
    /// An admin's standing setting.
    pub(super) preset: Request,
    #[serde(default)]
    pub(super) gpu_presets: Vec<(GpuIndex, Request)>,
    /// Powered down or forgotten, and so charged nothing until it reports again.
    pub(super) absent: bool,
    pub(super) has_agent: bool,
    pub(super) version: String,
    /// Absent until NVML has first answered.
    pub(super) driver: Option<String>,
    pub(super) unreadable: Vec<GpuIndex>,
    /// How many more GPUs a device cgroup has hidden from its hooks.
    #[serde(default)]
    pub(super) unseen: u32,
    pub(super) slurm_order: Vec<Option<SlurmDevice>>,
    pub(super) gpus: Vec<GpuEntry>,
    #[serde(rename = "holds")]
    pub(super) allocations: Vec<OpenAllocation>,
    /// Holds that the ledger has ended and the node has not.
    pub(super) released: Vec<AllocationId>,
    pub(super) problem: Option<String>,
    pub(super) last_report: Option<Timestamp>,
    pub(super) mig: NodeMig,
    #[serde(skip)]
    pub(super) live: LiveNode,
}

/// The part of a node's entry that a restart of the server rebuilds.
#[derive(Clone, Debug, Default)]
pub(super) struct LiveNode {
    /// Its place in the topology, if it lies inside a budget.
    pub place: Option<NodeId>,
    /// Of the newest report since the server started.
    pub uptime: Option<Uptime>,
    pub acknowledged: Generation,
    /// The first that this server issued. Until the node has it, an earlier server's answer may still raise a GPU.
    pub first_generation: Generation,
    /// The database's newest generation at start, until the node first reports.
    pub stored_generation: Option<Generation>,
    /// Absent while the node is silent.
    pub awake_until: Option<Timestamp>,
    pub agent_heard: Option<Timestamp>,
    /// As of the last grants.
    pub is_beneath_excess: bool,
    /// The active groups of admins that have GPUs here.
    pub admin_groups: Vec<GroupId>,
    /// The groups, active or not, that were assigned a GPU or a partition here.
    pub assignees: Vec<GroupId>,
    pub mig_inventory: Option<Box<MigInventory>>,
    pub config_error: Option<String>,
    /// The jobs that Slurm runs on its GPUs without an allocation.
    pub unknown_jobs: Vec<JobId>,
    pub is_drained: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct OpenAllocation {
    #[serde(rename = "hold")]
    pub allocation: NodeAllocation,
    pub group: GroupId,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct GpuEntry {
    pub info: Gpu,
    pub state: GpuState,
    /// The highest of its last acknowledged limit and every limit issued since.
    pub charge: Watts,
    pub grant: Option<Watts>,
    /// The node's generation when `grant` last changed.
    pub granted_in: Generation,
    /// The job that Slurm has given this GPU, until its Prolog reports.
    pub reserved: Option<GroupId>,
    #[serde(skip)]
    pub live: LiveGpu,
}

#[derive(Clone, Debug, Default)]
pub(super) struct LiveGpu {
    pub claim: Option<Claim>,
    /// The last fit's answer. Absent where the GPU was fixed load.
    pub fitted: Option<(Watts, Standing)>,
    /// What steering gives it instead, if that differs.
    pub steered: Option<(Watts, Standing)>,
    pub sample: Option<Sample>,
    /// Why the grant is what it is.
    pub standing: Standing,
    pub lower_by: Option<Timestamp>,
    pub overdue: bool,
    /// The node has lost its record, and the settings as found are known only here.
    pub is_found_lost: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Satisfied,
    Throttled(Limiter),
    Starved(Limiter),
    /// Beneath its target, but with more than it draws.
    Steered,
    Waiting,
    Blocked,
    Observed(Watts),
}

/// A limit that is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Limiter {
    Domain(DomainId),
    Pool(PoolId),
}

impl GpuEntry {
    pub fn configured(&self) -> Option<Watts> {
        self.state.configured()
    }

    fn lost_found(&self) -> Option<(String, Watts, ProfileSet)> {
        if !self.live.is_found_lost {
            return None;
        }
        let profiles = self.state.found_profiles.unwrap_or_default();
        Some((self.info.uuid.clone(), self.state.found_limit?, profiles))
    }

    /// The pool against whose budget it counts.
    pub fn pool(&self) -> Option<PoolId> {
        self.live.claim?.pool
    }

    /// The limit that the GPU has or is about to have.
    pub fn level(&self) -> Watts {
        self.grant.or(self.configured()).unwrap_or(self.charge)
    }
}

impl NodeEntry {
    pub(super) fn is_silent(&self) -> bool {
        self.live.awake_until.is_none()
    }

    /// Whether any of its GPUs lies under a domain or in a pool with a budget.
    pub(super) fn is_fitted(&self) -> bool {
        self.live.place.is_some() || self.gpus.iter().any(|gpu| gpu.pool().is_some())
    }

    pub(super) fn open_allocations(&self) -> impl Iterator<Item = &NodeAllocation> {
        self.allocations.iter().map(|held| &held.allocation)
    }

    pub(super) fn preset_of(&self, gpu: GpuIndex) -> Request {
        preset_of(gpu, self.preset, &self.gpu_presets)
    }

    pub(super) fn lacks(&self, index: GpuIndex) -> Refusal {
        let name = &self.name;
        Refusal(if self.unreadable.contains(&index) {
            format!("NVML cannot open GPU {index} of {name}; look for Xid errors in dmesg there")
        } else {
            format!("{name} has no GPU {index}; `gpupower gpus -n {name}` lists them")
        })
    }

    pub(super) fn has_group(&self, group: GroupId) -> bool {
        self.allocations.iter().any(|held| held.group == group)
            || self.gpus.iter().any(|gpu| gpu.reserved == Some(group))
    }

    /// Generations follow the clock, so that even a new database starts above the nodes'.
    pub(super) fn advance_generation(&mut self, now: Timestamp) {
        self.generation = Generation(now.0.max(self.generation.0.saturating_add(1)));
    }
}

impl Ledger {
    pub(super) fn mode_of(&self, node: &NodeEntry) -> Mode {
        node.mode.unwrap_or(self.site.mode)
    }

    /// `None` for a GPU whose limit cannot be set.
    pub(super) fn bounds_of(&self, node: &NodeEntry, gpu: &GpuEntry) -> Option<Bounds> {
        let preset = node.preset_of(gpu.info.index);
        let mut bounds = self
            .policy
            .bounds(&gpu.info, gpu.state.site_limit(), preset)?;
        if let Some(lowered) = gpu.state.lowered_to.filter(|limit| *limit < bounds.ceiling) {
            (bounds.ceiling, bounds.by_preset) = (bounds.range.clamp(lowered), false);
        }
        Some(bounds)
    }

    pub(super) fn idle_limit(&self, node: &NodeEntry, gpu: &GpuEntry) -> Watts {
        let bounds = self.bounds_of(node, gpu);
        bounds.map_or(gpu.charge, |bounds| self.policy.idle_limit(bounds))
    }

    pub(super) fn domain_name(&self, domain: DomainId) -> String {
        self.site.topology.domains()[domain.index()].name.clone()
    }

    pub(super) fn limiter_name(&self, limiter: Limiter) -> String {
        match limiter {
            Limiter::Domain(domain) => self.domain_name(domain),
            Limiter::Pool(id) => {
                let name = self
                    .site
                    .pools
                    .iter()
                    .find(|(_, pool)| pool.id == id)
                    .map_or("", |(name, _)| name);
                format!("pool {name}")
            }
        }
    }

    /// What the server has decided about an allocation, unless that is nothing.
    pub(super) fn job_policy_of(&self, held: &OpenAllocation) -> Option<&JobPolicy> {
        Some(&self.groups.get(&held.group)?.job()?.run.job_policy)
            .filter(|job_policy| **job_policy != JobPolicy::default())
    }

    pub(super) fn admin_group_of(&self, gpu: &GpuEntry) -> Option<&crate::Group> {
        self.groups
            .get(&gpu.live.claim.filter(|claim| claim.by_admin)?.group)
    }

    /// The profiles of the admin's group that governs a GPU. One that has only a partition sets none.
    pub(super) fn group_profiles(&self, node: &NodeEntry, gpu: &GpuEntry) -> Option<ProfileSet> {
        let admin = self.admin_group_of(gpu)?.admin()?;
        let has_all = admin.members.get(&node.name)?.includes(gpu.info.index);
        Some(if has_all {
            admin.spec.profiles
        } else {
            ProfileSet::default()
        })
    }

    pub(super) fn cause_of(&self, gpu: &GpuEntry) -> Cause {
        match (gpu.live.standing, self.admin_group_of(gpu)) {
            (Standing::Satisfied, Some(group)) => Cause::AdminGroup {
                group: group.name.clone(),
            },
            (Standing::Satisfied, None) if gpu.live.claim.is_none() => Cause::Idle,
            (Standing::Satisfied, None) => match gpu.live.claim.and_then(|claim| claim.ceiling) {
                Some(Ceiling::Preset) => Cause::Preset,
                Some(Ceiling::Site) => Cause::Untouched,
                None => Cause::Target,
            },
            (Standing::Throttled(domain), _) => Cause::Throttled {
                domain: self.limiter_name(domain),
            },
            (Standing::Starved(domain), _) => Cause::Starved {
                domain: self.limiter_name(domain),
            },
            (Standing::Steered, _) => Cause::Steered,
            (Standing::Waiting, _) => Cause::Waiting,
            (Standing::Blocked, _) => Cause::Blocked,
            (Standing::Observed(limit), _) => Cause::Observed {
                would_be: Some(limit),
            },
        }
    }

    pub(super) fn desired_of(&self, node: &NodeEntry) -> DesiredState {
        let grant = |gpu: &GpuEntry| {
            let observed = matches!(gpu.live.standing, Standing::Observed(_));
            let limit = gpu.grant.or(observed.then(|| gpu.level()))?;
            let admin_group = self.admin_group_of(gpu);
            let in_budget = self
                .bounds_of(node, gpu)
                .filter(|_| node.live.place.is_some());
            Some(Grant {
                uuid: gpu.info.uuid.clone(),
                allocations: allocations_on(node.open_allocations(), &gpu.info.uuid)
                    .iter()
                    .map(|allocation| allocation.id.clone())
                    .collect(),
                limit,
                idle_limit: admin_group
                    .map(|_| limit)
                    .or(in_budget.map(|bounds| self.policy.idle_limit(bounds))),
                profiles: self.group_profiles(node, gpu).unwrap_or_default(),
                cause: self.cause_of(gpu),
            })
        };
        DesiredState {
            generation: node.generation,
            mode: self.mode_of(node),
            budgeted: node.live.place.is_some(),
            is_beneath_excess: node.live.is_beneath_excess,
            has_inventory: node.driver.is_some(),
            grants: node.gpus.iter().filter_map(grant).collect(),
            released: node.released.clone(),
            job_policies: node
                .allocations
                .iter()
                .filter_map(|held| {
                    Some((
                        held.allocation.id.clone(),
                        self.job_policy_of(held)?.clone(),
                    ))
                })
                .collect(),
            preset: node.preset,
            gpu_presets: node.gpu_presets.clone(),
            mig: self.mig_desired(node),
            unknown_jobs: self.unknown_jobs_on(node),
            found: node.gpus.iter().filter_map(GpuEntry::lost_found).collect(),
            is_drained: node.live.is_drained,
        }
    }
}
