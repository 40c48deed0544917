//! The watts that a node inside a budget keeps while the server is away, and how it moves them among its GPUs.
//!
//! Every report claims at least the grants that the node has stored. So the server charges their sum until the
//! node acknowledges others, however long that takes, and the node may share that sum out as it likes.

use super::{GrantFreshness, Record};
use crate::gpu::Gpu;
use crate::policy::Policy;
use crate::protocol::sync::{GpuState, Mode};
use crate::units::Watts;

/// A GPU that is idle, or has a job of which the server does not know.
struct Movable {
    uuid: String,
    minimum: Watts,
    /// What it was last read at.
    limit: Watts,
    /// Absent while it is idle.
    target: Option<Watts>,
    share: Watts,
}

impl Record {
    /// The most that a GPU may have without a new answer.
    pub(super) fn kept_limit(&self, uuid: &str) -> Option<Watts> {
        let grant = self.desired.grant(uuid)?;
        Some(self.gpu_record(uuid).offline_limit.unwrap_or(grant.limit))
    }

    /// The first half of a move: lowers the limits of those of `gpus` that give. Returns whether any waits to rise.
    pub(crate) fn lend_watts(&mut self, gpus: &[&Gpu], policy: &Policy) -> bool {
        let movable = self.share_out(gpus, policy);
        for gpu in &movable {
            if Some(gpu.share) < self.kept_limit(&gpu.uuid) {
                self.set_offline_limit(&gpu.uuid, gpu.share);
            }
        }
        movable
            .iter()
            .any(|gpu| gpu.target.is_some() && gpu.share > gpu.limit)
    }

    /// The second half: raises the limits of those that take, if the others have been read back low enough.
    pub(crate) fn borrow_watts(&mut self, gpus: &[&Gpu], policy: &Policy) -> bool {
        let movable = self.share_out(gpus, policy);
        let highest: Watts = movable.iter().map(|gpu| gpu.share.max(gpu.limit)).sum();
        if movable.is_empty() || highest > self.watts_for(&movable) {
            return false;
        }
        for gpu in &movable {
            if Some(gpu.share) != self.kept_limit(&gpu.uuid) {
                self.set_offline_limit(&gpu.uuid, gpu.share);
            }
        }
        true
    }

    /// Whether a report with these states has told the server of every move.
    pub(crate) fn has_told_of_moves(&self, sent: &[GpuState]) -> bool {
        self.gpus.iter().all(|state| {
            let told = sent.iter().find(|told| told.uuid == state.uuid);
            state.offline_limit == told.and_then(|told| told.offline_limit)
        })
    }

    pub(crate) fn drop_offline_limits(&mut self) {
        for gpu in self.gpu_records.values_mut() {
            gpu.offline_limit = None;
        }
        for state in &mut self.gpus {
            state.offline_limit = None;
        }
    }

    /// The GPU's state says so too, since a process that cannot see the GPU reports the state as it finds it.
    fn set_offline_limit(&mut self, uuid: &str, limit: Watts) {
        self.gpu_record_mut(uuid).offline_limit = Some(limit);
        for state in self.gpus.iter_mut().filter(|state| state.uuid == uuid) {
            state.offline_limit = Some(limit);
            state.max_pending_limit = state.max_pending_limit.max(limit);
        }
    }

    /// New jobs rise together from their minimums toward their targets. Idle GPUs keep what they leave.
    fn share_out(&self, gpus: &[&Gpu], policy: &Policy) -> Vec<Movable> {
        let desired = &self.desired;
        let has_watts = desired.budgeted && !self.is_unanswered_since_boot;
        if !has_watts || desired.mode != Mode::Enforce || desired.is_beneath_excess {
            return Vec::new();
        }
        let mut movable = Vec::from_iter(gpus.iter().filter_map(|gpu| self.movable(gpu, policy)));
        let minimums = movable.iter().map(|gpu| gpu.minimum).sum();
        let room = self.watts_for(&movable).above(minimums);
        let gaps: Watts = movable.iter().map(Movable::gap).sum();
        let mut left = room;
        for gpu in movable.iter_mut().filter(|gpu| gpu.target.is_some()) {
            let raise =
                u64::from(gpu.gap().0) * u64::from(room.min(gaps).0) / u64::from(gaps.0.max(1));
            gpu.share = Watts(gpu.minimum.0 + raise as u32);
            left.0 -= raise as u32;
        }
        for gpu in movable.iter_mut().filter(|gpu| gpu.target.is_none()) {
            let keeps = gpu.share.above(gpu.minimum).min(left);
            gpu.share = Watts(gpu.minimum.0 + keeps.0);
            left.0 -= keeps.0;
        }
        movable
    }

    fn movable(&self, gpu: &Gpu, policy: &Policy) -> Option<Movable> {
        let grant = self.desired.grant(&gpu.uuid)?;
        let jobs = self.open_on(&gpu.uuid).map(|allocation| &allocation.id);
        let has_its_job = !grant.allocations.is_empty() && grant.allocations.iter().eq(jobs);
        if has_its_job || grant.is_for_admin_group {
            return None;
        }
        let reading = self.last_reading(&gpu.uuid)?;
        let wanted = self.target_settings(gpu, &reading, policy, GrantFreshness::Lost);
        Some(Movable {
            uuid: gpu.uuid.clone(),
            minimum: gpu.range?.min,
            limit: reading.configured_watts()?,
            target: wanted.wanted_limit,
            share: self.kept_limit(&gpu.uuid)?,
        })
    }

    /// The sum of the grants, less the most that the other GPUs may have.
    fn watts_for(&self, movable: &[Movable]) -> Watts {
        let (mut granted, mut fixed) = (Watts(0), Watts(0));
        for grant in &self.desired.grants {
            granted.0 += grant.limit.0;
            if movable.iter().all(|gpu| gpu.uuid != grant.uuid) {
                let left = self.settings_left(&grant.uuid).and_then(|left| left.limit);
                let last_seen = left.map(|limit| limit.round_up());
                let most = last_seen.max(self.kept_limit(&grant.uuid));
                fixed.0 += most.unwrap_or_default().max(grant.limit).0;
            }
        }
        granted.above(fixed)
    }
}

impl Movable {
    fn gap(&self) -> Watts {
        self.target.unwrap_or_default().above(self.minimum)
    }
}
