//! A GPU's site limit: the one that it was found with, or that another writer has since given it.

use super::Record;
use super::gpu_record::{ProfileLimit, SiteLimit};
use crate::allocation::Cause;
use crate::gpu::{Gpu, GpuSettings, Reading};
use crate::policy::Policy;
use crate::profile::ProfileSet;
use crate::protocol::sync::DesiredState;
use crate::units::Milliwatts;

impl Record {
    /// What the GPU goes back to. `None` while gpupower holds no setting on it.
    pub fn settings_to_restore(&self, uuid: &str) -> Option<GpuSettings> {
        let found = *self.found.get(uuid)?;
        let Some(site) = self.gpu_record(uuid).site_limit else {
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
        let site = self.gpu_record(uuid).site_limit?;
        site.outranked_cap.and(Some(site.limit))
    }

    pub(super) fn profile_limit(&self, uuid: &str, with: Option<ProfileSet>) -> Option<Milliwatts> {
        match self.gpu_record(uuid).profile_limit {
            Some(set) if Some(set.profiles) == with => Some(set.limit),
            _ => None,
        }
    }

    pub fn note_profile_limit(&mut self, uuid: &str, profiles: ProfileSet, limit: Milliwatts) {
        self.gpu_record_mut(uuid).profile_limit = Some(ProfileLimit { profiles, limit });
    }

    /// gpupower holds no setting on the GPU any more.
    pub(crate) fn let_go(&mut self, uuid: &str) {
        self.found.remove(uuid);
        let gpu = self.gpu_record_mut(uuid);
        gpu.site_limit = None;
        gpu.profile_limit = None;
        gpu.handed_over = None;
        self.note_write(uuid, None);
    }

    /// Compares a reading with what gpupower left on the GPU. If another writer has changed the limit,
    /// that moves the site limit, and the result is a line for the log.
    pub(crate) fn notice_other_writer(
        &mut self,
        gpu: &Gpu,
        reading: &Reading,
        policy: &Policy,
    ) -> Option<String> {
        let uuid = &gpu.uuid;
        if self.is_handed_over(uuid) {
            if self.desired.in_maintenance {
                return None;
            }
            return self.take_back(gpu, reading.settings);
        }
        let has_rebooted = std::mem::take(&mut self.gpu_record_mut(uuid).is_unread_since_boot);
        let left = self.settings_left(uuid);
        let written = self.gpu_record(uuid).written_limit;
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
        if preset.cap.is_some()
            && let Some(left) = left
        {
            self.found.entry(uuid.clone()).or_insert(left);
        }
        let Some(found) = self.found.get(uuid).and_then(|found| found.limit) else {
            if has_rebooted || !self.desired.budgeted {
                return None;
            }
            return Some(site_limit_line(limit, limit));
        };
        // A reset is nobody's decision, so it lifts nothing.
        let has_lost_persistence = left
            .is_some_and(|left| left.persistence > reading.settings.persistence)
            && reading.settings.persistence.is_some();
        let old = self.gpu_record(uuid).site_limit;
        let old_limit = old.map_or(found, |old| old.limit);
        let site = if has_rebooted || has_lost_persistence {
            SiteLimit {
                limit: limit.min(old_limit),
                outranked_cap: old.and_then(|old| old.outranked_cap),
            }
        } else {
            let full = self
                .desired
                .policy_or(policy)
                .bounds(gpu, None, preset)?
                .full;
            let mut new_limit = limit.min(found.max(full.into()));
            // A raise is no lowering, except from the idle limit, where an admin has no other way to set a cap.
            if left.is_some_and(|left| left.limit < Some(limit)) && !self.is_idle(uuid) {
                new_limit = new_limit.max(old_limit);
            }
            SiteLimit {
                limit: new_limit,
                outranked_cap: preset.cap,
            }
        };
        let is_as_found = site.limit == found && site.outranked_cap.is_none();
        self.gpu_record_mut(uuid).site_limit = if is_as_found { None } else { Some(site) };
        if has_rebooted {
            return None;
        }
        Some(site_limit_line(limit, site.limit))
    }

    /// Whether the GPU rests inside a budget.
    fn is_idle(&self, uuid: &str) -> bool {
        let grant = self.desired.grant(uuid);
        self.desired.budgeted
            && self.open_on(uuid).next().is_none()
            && grant.is_none_or(|grant| grant.cause == Cause::Idle)
    }

    /// A new standing cap outranks any limit that was set by hand before it.
    pub(super) fn follow_presets(&mut self) {
        for gpu in &self.inventory.gpus {
            if let Some(record) = self.gpu_records.get_mut(&gpu.uuid)
                && let Some(site) = &mut record.site_limit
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
            let recalled = Some((*limit).into());
            // After a reboot, this may be a limit that was set by hand, which the driver would forget.
            if found.limit != recalled {
                found.persistence = found.persistence.and(Some(true));
            }
            found.limit = recalled;
            found.profiles = found.profiles.and(Some(*profiles));
        }
    }
}

fn site_limit_line(set: Milliwatts, site_limit: Milliwatts) -> String {
    let (set, site_limit) = (set.round_up(), site_limit.round_up());
    format!("something else has set its limit to {set}, so its site limit is {site_limit}")
}
