//! Which group each GPU is fitted under, and with what floor and target.

use super::Ledger;
use super::group::AdminGroup;
use super::node::{GpuEntry, NodeEntry};
use crate::hold::holders;
use crate::inventory::Gpu;
use crate::policy::Aim;
use crate::request::Request;
use crate::run::GroupId;
use crate::units::{Timestamp, Watts};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Claim {
    pub group: GroupId,
    pub by_admin: bool,
    pub tier: Tier,
    pub floor: Watts,
    pub target: Watts,
}

/// A GPU's turn within its group's priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Tier {
    /// Set by `gpu-policy`: served just before the rest of its priority.
    Pinned,
    Normal,
    /// Served after every priority.
    Yielding,
}

impl Ledger {
    /// Call after any change to a node's holds, reservations, GPUs or admin groups.
    pub(super) fn refresh_claims(&mut self, place: usize, now: Timestamp) {
        let node = &self.nodes[place];
        let claims: Vec<Option<Claim>> = node
            .gpus
            .iter()
            .map(|gpu| self.claim_on(node, gpu))
            .collect();
        let node = &mut self.nodes[place];
        for (gpu, claim) in node.gpus.iter_mut().zip(claims) {
            gpu.live.claim = claim;
        }
        let has_grants = node.gpus.iter().any(|gpu| gpu.grant.is_some());
        self.unsaved.nodes.insert(place);
        if node.live.place.is_some() || !node.live.admin_groups.is_empty() || has_grants {
            self.needs_fit = true;
            self.reissue(place, now);
        }
    }

    /// What the group's bundle gives one GPU.
    pub(super) fn bundle_aim(&self, admin: &AdminGroup, gpu: &Gpu) -> Option<Aim> {
        // A bundle that has left the config since the group was made gives way to the default.
        let bundle = admin
            .spec
            .bundle
            .as_ref()
            .and_then(|name| self.policy.bundle(name).ok());
        Some(
            bundle
                .unwrap_or(self.policy.default_bundle())
                .aim(&gpu.model, gpu.range?, None),
        )
    }

    fn claim_on(&self, node: &NodeEntry, gpu: &GpuEntry) -> Option<Claim> {
        let range = gpu.info.range?;
        let job = self.job_on(node, gpu).map(|(group, request)| {
            let aim = self.policy.aim(&request, &gpu.info.model, range);
            Claim {
                group,
                by_admin: false,
                tier: Tier::Normal,
                floor: aim.floor,
                target: aim.target,
            }
        });
        let admin = node.live.admin_groups.iter().find_map(|id| {
            let admin = self.groups.get(id)?.admin()?;
            let member = admin
                .members
                .get(&node.name)
                .filter(|member| member.includes(gpu.info.index))?;
            let aim = self.bundle_aim(admin, &gpu.info)?;
            let (tier, target) = match member.pinned.get(&gpu.info.index) {
                Some(watts) => (Tier::Pinned, range.clamp(*watts)),
                None if member.yielding => (Tier::Yielding, aim.target),
                None => (Tier::Normal, aim.target),
            };
            // A job on an admin's GPU runs within that group's grant.
            let target = job.map_or(target, |job| job.target.min(target));
            let floor = if admin.spec.dpm_enable {
                aim.floor.min(target)
            } else {
                target
            };
            Some(Claim {
                group: *id,
                by_admin: true,
                tier,
                floor,
                target,
            })
        });
        admin.or(job)
    }

    /// A shared GPU is charged once, to its most important holder.
    fn job_on(&self, node: &NodeEntry, gpu: &GpuEntry) -> Option<(GroupId, Request)> {
        if let Some(job) = gpu.reserved.and_then(|id| self.groups.get(&id)?.job()) {
            return Some((job.run.id, job.run.request));
        }
        let on_gpu = node
            .holds
            .iter()
            .filter(|held| held.hold.gpu(&gpu.info.uuid).is_some());
        let group = on_gpu
            .filter_map(|held| self.groups.get(&held.group))
            .min_by_key(|group| (group.priority(), group.id))?;
        Some((group.id, holders(node.open_holds(), &gpu.info.uuid).1))
    }
}
