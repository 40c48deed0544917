//! A GPU's site limit: the one that it was found with, or that another writer has since given it.

use serde::{Deserialize, Serialize};

use super::Record;
use crate::allocation::Cause;
use crate::gpu::{Gpu, GpuSettings, Reading};
use crate::policy::Policy;
use crate::profile::ProfileSet;
use crate::protocol::sync::DesiredState;
use crate::units::{Amount, Milliwatts};

/// What another writer has set while gpupower held the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteLimit {
    limit: Milliwatts,
    /// The admin's standing cap at that time. The later word counts, so the limit holds until that cap changes.
    outranked_cap: Option<Amount>,
}

/// The limit that a GPU's firmware has set with some profiles. It holds for as long as they do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProfileLimit {
    pub profiles: ProfileSet,
    pub limit: Milliwatts,
}

impl Record {
    /// What the GPU goes back to. `None` while gpupower holds no setting on it.
    pub fn settings_to_restore(&self, uuid: &str) -> Option<GpuSettings> {
        let found = *self.found.get(uuid)?;
        let Some(site) = self.site_limits.get(uuid) else {
            return Some(found);
        };
        // Without persistence mode the driver would forget the site's limit.
        Some(GpuSettings {
            limit: Some(site.limit),
            persistence: found.persistence.and(Some(true)),
            ..found
        })
    }

    /// A limit that was set by hand after the admin's standing cap.
    pub(super) fn hand_limit(&self, uuid: &str) -> Option<Milliwatts> {
        let site = self.site_limits.get(uuid)?;
        site.outranked_cap.and(Some(site.limit))
    }

    pub(super) fn profile_limit(
        &self,
        uuid: &str,
        profiles: Option<ProfileSet>,
    ) -> Option<Milliwatts> {
        let set = self.profile_limits.get(uuid)?;
        (profiles == Some(set.profiles)).then_some(set.limit)
    }

    /// gpupower holds no setting on the GPU any more.
    pub fn let_go(&mut self, uuid: &str) {
        self.found.remove(uuid);
        self.site_limits.remove(uuid);
        self.profile_limits.remove(uuid);
        self.note_write(uuid, None);
    }

    /// Compares a reading with what gpupower left on the GPU. If another writer has changed the limit,
    /// that moves the site limit, and the result is a line for the log.
    pub fn notice_other_writer(
        &mut self,
        gpu: &Gpu,
        reading: &Reading,
        policy: &Policy,
    ) -> Option<String> {
        let uuid = &gpu.uuid;
        let has_rebooted = self.unread_since_boot.remove(uuid);
        let left = self.settings_left(uuid);
        let written = self.last_seen.get(uuid).and_then(|seen| seen.written);
        let limit = reading.settings.limit?;
        let is_ours = match left.and_then(|left| left.limit) {
            // A script that lifts a paused GPU for a test, and puts back what it found, has lowered nothing.
            Some(left) => left == limit || left > limit && written == Some(limit),
            None => !has_rebooted,
        };
        if is_ours || policy.under_dps {
            return None;
        }
        let preset = self.desired.preset_of(gpu.index);
        if let (Some(left), Some(_)) = (left, preset.cap) {
            self.found.entry(uuid.clone()).or_insert(left);
        }
        let Some(found) = self.found.get(uuid).and_then(|found| found.limit) else {
            let is_news = self.desired.budgeted && !has_rebooted;
            return is_news.then(|| site_limit_line(limit, limit));
        };
        // A reset is nobody's decision, so it lifts nothing.
        let has_lost_persistence = left
            .is_some_and(|left| left.persistence > reading.settings.persistence)
            && reading.settings.persistence.is_some();
        let was_reset = has_rebooted || has_lost_persistence;
        let old = self.site_limits.get(uuid).copied();
        let most = if was_reset {
            old.map_or(found, |old| old.limit)
        } else {
            let full = policy.bounds(gpu, None, preset)?.full;
            found.max(full.into())
        };
        // A raise is no lowering, except from the idle limit, where an admin has no other way to set a cap.
        let is_raise = left.is_some_and(|left| left.limit < Some(limit));
        let least = if is_raise && !was_reset && !self.is_idle(uuid) {
            old.map_or(found, |old| old.limit)
        } else {
            Milliwatts(0)
        };
        let site = SiteLimit {
            limit: limit.min(most).max(least),
            outranked_cap: if was_reset {
                old.and_then(|old| old.outranked_cap)
            } else {
                preset.cap
            },
        };
        if site.limit == found && site.outranked_cap.is_none() {
            self.site_limits.remove(uuid);
        } else {
            self.site_limits.insert(uuid.clone(), site);
        }
        (!has_rebooted).then(|| site_limit_line(limit, site.limit))
    }

    /// Whether the GPU rests inside a budget.
    fn is_idle(&self, uuid: &str) -> bool {
        let grant = self.desired.grant(uuid);
        self.desired.budgeted
            && self
                .open_allocations()
                .all(|allocation| allocation.gpu(uuid).is_none())
            && grant.is_none_or(|grant| grant.cause == Cause::Idle)
    }

    /// A new standing cap is a later word than any limit that was set by hand.
    pub(super) fn follow_presets(&mut self) {
        for gpu in &self.inventory.gpus {
            if let Some(site) = self.site_limits.get_mut(&gpu.uuid)
                && site.outranked_cap != self.desired.preset_of(gpu.index).cap
            {
                site.outranked_cap = None;
            }
        }
    }

    /// Takes back from the server what a lost record knew.
    pub(super) fn recover_found(&mut self, desired: &DesiredState) {
        for (uuid, limit, profiles) in &desired.found {
            let seen = self.last_reading(uuid).unwrap_or_default().settings;
            let found = self.found.entry(uuid.clone()).or_insert(seen);
            found.limit = Some((*limit).into());
            found.profiles = found.profiles.and(Some(*profiles));
        }
    }
}

fn site_limit_line(set: Milliwatts, site_limit: Milliwatts) -> String {
    format!(
        "something else has set its limit to {}, so its site limit is {}",
        set.round_up(),
        site_limit.round_up()
    )
}
