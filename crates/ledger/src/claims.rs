//! Which group each GPU is fitted under, and with what floor and target.

use libpower::effective::EffectiveRequest;
use libpower::gpu::{Bounds, Gpu};
use libpower::policy::{Bundle, PowerRange};
use libpower::pool::PoolId;
use libpower::run::{GroupId, Run};
use libpower::units::{Timestamp, Watts};

use crate::Ledger;
use crate::group::AdminGroup;
use crate::node::{GpuEntry, NodeEntry, Standing};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Claim {
    pub group: GroupId,
    pub by_admin: bool,
    pub tier: Tier,
    pub floor: Watts,
    pub target: Watts,
    /// What holds the target beneath the job's own.
    pub ceiling: Option<Ceiling>,
    /// Its job's pool, if that has a budget.
    pub pool: Option<PoolId>,
    /// If it is steered: the job, or else the admin's group, whose GPUs it moves with.
    pub steered_with: Option<GroupId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ceiling {
    Preset,
    Site,
}

/// A GPU's turn within its group's priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Tier {
    /// Set by `gpu-policy`: served just before the rest of its priority.
    Pinned,
    Normal,
    /// Takes nothing from any other group.
    Yielding,
}

impl Ledger {
    /// Call after any change to a node's allocations, reservations, GPUs or admin groups.
    pub(super) fn refresh_claims(&mut self, place: usize, now: Timestamp) {
        let node = &self.nodes[place];
        let claims: Vec<Option<Claim>> = node
            .gpus
            .iter()
            .map(|gpu| self.claim_on(node, gpu))
            .collect();
        let node = &mut self.nodes[place];
        for (gpu, claim) in node.gpus.iter_mut().zip(claims) {
            // Until the next fit, a grant that was made for another claim is not the last word.
            if std::mem::replace(&mut gpu.live.claim, claim) != claim && gpu.grant.is_some() {
                gpu.live.standing = Standing::Waiting;
            }
        }
        let has_grants = node.gpus.iter().any(|gpu| gpu.grant.is_some());
        self.refresh_glimpses(place);
        self.unsaved.nodes.insert(place);
        let node = &self.nodes[place];
        let is_governed = node.is_fitted() || !node.live.admin_groups.is_empty() || has_grants;
        self.needs_fit |= is_governed;
        if is_governed
            || node
                .allocations
                .iter()
                .any(|held| self.job_policy_of(held).is_some())
        {
            self.reissue(place, now);
        }
    }

    fn bundle_of(&self, admin: &AdminGroup) -> &Bundle {
        // A bundle that has left the config since the group was made gives way to the default.
        let named = admin.spec.bundle.as_ref();
        (named.and_then(|name| self.policy.bundle(name).ok()))
            .unwrap_or(self.policy.default_bundle())
    }

    /// What the group's bundle gives one GPU.
    pub(super) fn bundle_range(
        &self,
        admin: &AdminGroup,
        node: &NodeEntry,
        gpu: &GpuEntry,
    ) -> Option<PowerRange> {
        let bounds = self.bounds_of(node, gpu)?;
        Some(
            self.bundle_of(admin)
                .power_range(&gpu.info.model, bounds, None),
        )
    }

    fn claim_on(&self, node: &NodeEntry, gpu: &GpuEntry) -> Option<Claim> {
        let bounds = self.bounds_of(node, gpu)?;
        let job = self.job_on(node, gpu).map(|(run, effective)| {
            let power_range = self.policy.power_range(effective, &gpu.info.model, bounds);
            let pool = self.budget_of(run).map(|(id, _)| id);
            let target = power_range.target.min(bounds.ceiling);
            let ceiling = match bounds.by_preset {
                _ if target == power_range.target => None,
                true => Some(Ceiling::Preset),
                false => Some(Ceiling::Site),
            };
            Claim {
                group: run.id,
                by_admin: false,
                tier: Tier::Normal,
                floor: power_range.floor.min(target),
                target,
                ceiling,
                pool,
                steered_with: self.policy.bundle_for(effective).steered.then_some(run.id),
            }
        });
        let admin = node.live.admin_groups.iter().find_map(|id| {
            let admin = self.groups.get(id)?.admin()?;
            let member = admin
                .members
                .get(&node.name)
                .filter(|member| member.includes(gpu.info.index))?;
            let power_range = self.bundle_range(admin, node, gpu)?;
            let (tier, target) = match member.pinned.get(&gpu.info.index) {
                Some(watts) => (Tier::Pinned, bounds.range.clamp(*watts)),
                None if member.yielding => (Tier::Yielding, power_range.target),
                None => (Tier::Normal, power_range.target),
            };
            // A job on an admin's GPU runs within that group's grant.
            let target = target.min(job.map_or(bounds.ceiling, |job| job.target));
            let floor = if admin.spec.dpm_enable {
                power_range.floor.min(target)
            } else {
                target
            };
            let is_steered = self.bundle_of(admin).steered
                && admin.spec.prs_enabled
                && admin.spec.dpm_enable
                && tier != Tier::Pinned;
            Some(Claim {
                steered_with: is_steered.then(|| job.map_or(*id, |job| job.group)),
                group: *id,
                by_admin: true,
                tier,
                floor,
                target,
                ceiling: None,
                pool: job.and_then(|job| job.pool),
            })
        });
        let mut claim = admin
            .or(job)
            .or_else(|| self.partition_claim(node, &gpu.info, bounds))?;
        // A job starts on its whole share: until its Prolog, the draw is not yet its own.
        claim.steered_with.take_if(|_| gpu.reserved.is_some());
        Some(claim)
    }

    /// Inside a budget, a GPU whose partitions active groups have gets the default bundle, not the idle limit.
    fn partition_claim(&self, node: &NodeEntry, gpu: &Gpu, bounds: Bounds) -> Option<Claim> {
        node.live.place?;
        let allocations_on = self.tenants(node).filter(|(group, _, member)| {
            member.has_part_of(gpu.index) && node.live.admin_groups.contains(&group.id)
        });
        let (group, ..) = allocations_on.min_by_key(|(group, ..)| (group.priority(), group.id))?;
        let power_range = self
            .policy
            .default_bundle()
            .power_range(&gpu.model, bounds, None);
        let target = power_range.target.min(bounds.ceiling);
        Some(Claim {
            group: group.id,
            by_admin: true,
            tier: Tier::Normal,
            floor: power_range.floor.min(target),
            target,
            ceiling: None,
            pool: None,
            steered_with: None,
        })
    }

    /// A shared GPU is charged once, to its most important holder.
    fn job_on(&self, node: &NodeEntry, gpu: &GpuEntry) -> Option<(&Run, EffectiveRequest<'_>)> {
        let run_of = |id: GroupId| Some(&self.groups.get(&id)?.job()?.run);
        if let Some(run) = gpu.reserved.and_then(run_of) {
            return Some((run, EffectiveRequest::of_job(run.request, &run.job_policy)));
        }
        let on_gpu = node
            .allocations
            .iter()
            .filter(|held| held.allocation.gpu(&gpu.info.uuid).is_some());
        let (run, allocation) = on_gpu
            .filter_map(|held| Some((run_of(held.group)?, &held.allocation)))
            .min_by_key(|(run, _)| (run.priority, run.id))?;
        Some((
            run,
            EffectiveRequest::on_gpu(allocation, &run.job_policy, &gpu.info.uuid),
        ))
    }
}
