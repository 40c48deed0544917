//! Which group each GPU is fitted under, and with what floor and target.

use libpower::effective::EffectiveRequest;
use libpower::gpu::Bounds;
use libpower::pool::PoolId;
use libpower::run::{GroupId, Run};
use libpower::units::{Priority, Watts};

use crate::cluster::Cluster;
use crate::groups::Tenant;
use crate::nodes::{GpuEntry, NodeEntry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuDemand {
    pub group: GroupId,

    pub priority: Priority,
    pub tier: Tier,
    pub floor: Watts,
    pub target: Watts,
    /// What keeps the target beneath the job's own.
    pub ceiling: Option<Ceiling>,
    /// Its job's pool, if that has a budget.
    pub pool: Option<PoolId>,
    /// If it is steered: the job, or else the admin's group, whose GPUs it moves with.
    pub steered_with: Option<GroupId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ceiling {
    Preset,
    Site,
    /// Slurm has suspended the job, so it wants only its floor.
    Suspended,
}

/// A GPU's turn within its group's priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tier {
    /// Set by `gpu-policy`, and served just before the rest of its priority.
    Pinned,
    Normal,
    /// Takes nothing from any other group.
    Yielding,
}

/// Who has a node's GPUs. A trial adds a job or a group of its own.
pub struct NodeUsers<'a> {
    pub cluster: &'a Cluster,
    pub node: &'a NodeEntry,
    /// By the GPU's UUID. The first entry for a GPU counts.
    pub reservations: Vec<(&'a str, &'a Run)>,
    /// The active groups of admins.
    pub tenants: Vec<Tenant<'a>>,
}

impl<'a> NodeUsers<'a> {
    pub fn of(cluster: &'a Cluster, node: &'a NodeEntry) -> NodeUsers<'a> {
        let reservations = cluster.jobs.on(node.index).reservations.iter();
        let reservations = reservations
            .filter_map(|(uuid, id)| Some((uuid.as_str(), &cluster.jobs.get(*id)?.run)));
        NodeUsers {
            cluster,
            node,
            reservations: reservations.collect(),
            tenants: cluster.groups.active_on(node).collect(),
        }
    }

    /// By slot. An idle GPU has none, and neither has one whose limit cannot be set.
    pub fn demands(&self) -> Vec<Option<GpuDemand>> {
        self.node.gpus.iter().map(|it| self.demand_of(it)).collect()
    }

    fn demand_of(&self, gpu: &GpuEntry) -> Option<GpuDemand> {
        let reservation = self.reservations.iter().find(|it| it.0 == gpu.info.uuid);
        let job = match reservation {
            Some((_, run)) => Some((*run, EffectiveRequest::of_job(run.request, &run.job_policy))),
            None => self.running_job(gpu),
        };
        let asked = job.map_or(EffectiveRequest::NONE, |(_, request)| request);
        let bounds = self.cluster.bounds_for(self.node, gpu, asked)?;
        let job = job.map(|(run, request)| self.job_demand(gpu, bounds, run, request));
        let mut demand = self
            .admin_demand(gpu, bounds, job)
            .or(job)
            .or_else(|| self.partition_demand(gpu, bounds))?;
        // A job starts on its whole share, because until its Prolog the draw is not yet its own.
        if reservation.is_some() {
            demand.steered_with = None;
        }
        Some(demand)
    }

    /// A shared GPU is charged once, to its most important job that is not suspended.
    fn running_job(&self, gpu: &GpuEntry) -> Option<(&Run, EffectiveRequest<'_>)> {
        let jobs = &self.cluster.jobs;
        let uuid = &gpu.info.uuid;
        let (run, allocation) = jobs
            .on(self.node.index)
            .on_gpu(uuid)
            .filter_map(|open| Some((&jobs.get(open.group)?.run, &open.allocation)))
            .min_by_key(|(run, _)| (run.is_suspended, run.priority, run.id))?;
        let request = EffectiveRequest::on_gpu(allocation, &run.job_policy, uuid);
        Some((run, request))
    }

    fn job_demand(
        &self,
        gpu: &GpuEntry,
        bounds: Bounds,
        run: &Run,
        request: EffectiveRequest,
    ) -> GpuDemand {
        let policy = &self.cluster.policy;
        let range = policy.power_range(request, &gpu.info.model, bounds);
        let target = range.target.min(bounds.ceiling);
        let mut demand = GpuDemand::plain(run.id, run.priority, range.floor, target);
        demand.pool = self.cluster.pool_budget_of(run).map(|(id, _)| id);
        // It has waited for its targets, and holds their watts in Slurm until it ends.
        if policy.jobs_wait_for_power && run.request.strict && !run.is_suspended {
            let held = watts_to_start(self.cluster, run, gpu, bounds);
            demand.floor = demand.floor.max(held.min(target));
        }
        if target < range.target {
            demand.ceiling = Some(if bounds.by_preset {
                Ceiling::Preset
            } else {
                Ceiling::Site
            });
        }
        // Outside a budget, nobody else could use the watts.
        if run.is_suspended && (self.node.topology_id.is_some() || demand.pool.is_some()) {
            demand.target = demand.floor;
            demand.ceiling = Some(Ceiling::Suspended);
        } else if self.lends(gpu, run, policy.bundle_for(request).steered) {
            demand.steered_with = Some(run.id);
        }
        demand
    }

    /// The watts that a ceiling on the clock frees go to others, whatever the job's bundle is.
    fn lends(&self, gpu: &GpuEntry, run: &Run, is_steered: bool) -> bool {
        let mut allocations = self.cluster.jobs.on(self.node.index).of_run(run.id);
        match allocations.find_map(|it| it.gpu(&gpu.info.uuid)?.saving.as_ref()) {
            Some(saving) => saving.is_settled() || is_steered && !saving.is_searching(),
            None => is_steered,
        }
    }

    /// A job on an admin's GPU runs within that group's grant.
    fn admin_demand(
        &self,
        gpu: &GpuEntry,
        bounds: Bounds,
        job: Option<GpuDemand>,
    ) -> Option<GpuDemand> {
        let index = gpu.info.index;
        let Tenant { group, member } = self.tenants.iter().find(|it| it.member.includes(index))?;
        let bundle = self.cluster.bundle_of(group);
        let range = bundle.power_range(&gpu.info.model, bounds, None);
        let (tier, target) = match member.pinned.get(&index) {
            Some(watts) => (Tier::Pinned, bounds.range.clamp(*watts)),
            None if member.yielding => (Tier::Yielding, range.target),
            None => (Tier::Normal, range.target),
        };
        let target = target.min(job.map_or(bounds.ceiling, |job| job.target));
        let spec = &group.spec;
        let floor = if spec.dpm_enable { range.floor } else { target };
        let mut demand = GpuDemand::plain(group.id, spec.priority, floor, target);
        demand.tier = tier;
        if job.is_some_and(|job| job.ceiling == Some(Ceiling::Suspended)) {
            demand.ceiling = Some(Ceiling::Suspended);
        }
        demand.pool = job.and_then(|job| job.pool);
        if bundle.steered && spec.prs_enabled && spec.dpm_enable && tier != Tier::Pinned {
            demand.steered_with = Some(job.map_or(group.id, |job| job.group));
        }
        Some(demand)
    }

    /// Inside the topology, a GPU whose partitions active groups have gets the default bundle, not the idle limit.
    fn partition_demand(&self, gpu: &GpuEntry, bounds: Bounds) -> Option<GpuDemand> {
        self.node.topology_id?;
        let index = gpu.info.index;
        let tenants = self
            .tenants
            .iter()
            .filter(|it| it.member.has_part_of(index));
        let (priority, group) = tenants
            .map(|it| (it.group.spec.priority, it.group.id))
            .min()?;
        let bundle = self.cluster.policy.default_bundle();
        let range = bundle.power_range(&gpu.info.model, bounds, None);
        let target = range.target.min(bounds.ceiling);
        Some(GpuDemand::plain(group, priority, range.floor, target))
    }
}

/// What a job waits for in Slurm's queue, on one GPU: its floor, or its target if it is strict.
pub fn watts_to_start(cluster: &Cluster, run: &Run, gpu: &GpuEntry, bounds: Bounds) -> Watts {
    let request = EffectiveRequest::of_job(run.request, &run.job_policy);
    let range = cluster.policy.power_range(request, &gpu.info.model, bounds);
    let is_strict = run.request.strict;
    let watts = if is_strict { range.target } else { range.floor };
    watts.min(bounds.ceiling)
}

impl GpuDemand {
    fn plain(group: GroupId, priority: Priority, floor: Watts, target: Watts) -> GpuDemand {
        GpuDemand {
            group,
            priority,
            tier: Tier::Normal,
            floor: floor.min(target),
            target,
            ceiling: None,
            pool: None,
            steered_with: None,
        }
    }
}
