//! What one GPU should be set to.

use super::Record;
use crate::allocation::{Cause, allocations_on};
use crate::effective::EffectiveRequest;
use crate::gpu::{Bounds, Gpu, GpuSettings, Reading};
use crate::policy::{Policy, PowerRange};
use crate::profile::ProfileSet;
use crate::protocol::sync::{Grant, Mode};
use crate::request::Request;
use crate::units::{Milliwatts, StepId, Watts};

/// How the node stands with the server. A governed GPU rises only on a fresh answer:
/// since an older one, the server may have given its watts away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contact {
    Fresh,
    /// The server is about to be asked.
    Pending,
    Lost,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TargetSettings {
    /// The settings to reach. They equal the reading's when there is nothing to write.
    pub settings: GpuSettings,
    /// Whether these are the settings as found, so that reaching them lets go of the GPU.
    pub restores: bool,
    pub cause: Cause,
    /// The options that count on this GPU.
    pub(super) request: Request,
    pub(super) step: Option<StepId>,
    /// Absent where gpupower has no limit in mind for the job.
    pub(super) power_range: Option<PowerRange>,
    /// Whether the job chose its watts, by a cap or a bundle.
    pub(super) chose_watts: bool,
}

impl Record {
    pub fn target_settings(
        &self,
        gpu: &Gpu,
        reading: &Reading,
        policy: &Policy,
        contact: Contact,
    ) -> TargetSettings {
        let found = self
            .settings_to_restore(&gpu.uuid)
            .unwrap_or(reading.settings);
        let allocations_on = allocations_on(self.open_allocations(), &gpu.uuid);
        let effective = match allocations_on[..] {
            [only] => EffectiveRequest::on_gpu(only, &only.job_policy, &gpu.uuid),
            _ => EffectiveRequest::NONE,
        };
        let request = effective.request;
        if policy.under_dps {
            return TargetSettings {
                settings: reading.settings,
                restores: false,
                cause: Cause::Dps,
                request,
                step: None,
                power_range: None,
                chose_watts: false,
            };
        }
        let is_current = |grant: &Grant| {
            grant
                .allocations
                .iter()
                .eq(allocations_on.iter().map(|allocation| &allocation.id))
        };
        let grant = self
            .desired
            .grant(&gpu.uuid)
            .filter(|grant| grant.idle_limit.is_some() || is_current(grant));
        let governed = grant.is_some() || self.desired.budgeted;
        let wants_limit = !allocations_on.is_empty() && (governed || effective.has_settings());
        let preset = self.desired.preset_of(gpu.index);
        let bounds = policy.bounds(gpu, found.limit.map(Milliwatts::round_up), preset);
        let power_range = bounds
            .filter(|_| wants_limit)
            .map(|bounds| policy.power_range(effective, &gpu.model, bounds));
        let target = power_range.map(|power_range| power_range.target);

        let sources = [
            request.profiles,
            grant.map(|grant| grant.profiles).unwrap_or_default(),
            preset.profiles,
        ];
        let usable: ProfileSet = sources
            .into_iter()
            .find(|set| !set.is_empty())
            .unwrap_or_default()
            .shared_with(gpu.offered_profiles());
        let profiles = found
            .profiles
            .map(|found| if usable.is_empty() { found } else { usable });

        let clamp = |watts| gpu.range.map(|range| range.clamp(watts));
        let (ceiling, ceiling_cause) = self.ceiling(&gpu.uuid, bounds, found, profiles);
        let current_grant = grant.filter(|grant| is_current(grant));
        let limit = match current_grant {
            Some(grant) if contact == Contact::Fresh => lowered(ceiling, clamp(grant.limit)),
            _ if governed => {
                let wanted = if allocations_on.is_empty() {
                    grant.and_then(|grant| grant.idle_limit)
                } else {
                    target
                };
                let most = [wanted, grant.map(|grant| grant.limit)];
                let most = most.into_iter().flatten().min().and_then(clamp);
                lowered(reading.settings.limit.min(ceiling), most)
            }
            _ => lowered(ceiling, target),
        };
        let watts = limit.map(Milliwatts::round_up);
        let cause = match current_grant {
            _ if limit == ceiling && watts < target => ceiling_cause,
            Some(grant) if contact == Contact::Fresh || watts == Some(grant.limit) => {
                grant.cause.clone()
            }
            _ if target.is_some() && watts == target => Cause::Target,
            _ if !governed => ceiling_cause,
            _ if contact == Contact::Lost => Cause::Offline,
            _ => Cause::Waiting,
        };

        // Without persistence mode the driver forgets settings as soon as its last client exits.
        let as_found = !governed && (limit, profiles) == (found.limit, found.profiles);
        let untouched = !self.found.contains_key(&gpu.uuid)
            && (limit, profiles) == (found.limit, found.profiles);
        let persistence = found
            .persistence
            .map(|found| found || !(as_found || untouched));

        let (settings, restores, cause) = match self.desired.mode {
            Mode::Enforce => (
                GpuSettings {
                    limit,
                    profiles,
                    persistence,
                },
                // A limit that was set by hand may yet be undone while the job runs.
                as_found
                    && (!self.site_limits.contains_key(&gpu.uuid)
                        || allocations_on.is_empty() && preset.cap.is_none()),
                cause,
            ),
            Mode::Observe => {
                let would_be = limit.filter(|_| wants_limit).map(Milliwatts::round_up);
                let cause = grant
                    .map(|grant| &grant.cause)
                    .filter(|cause| matches!(cause, Cause::Observed { .. }));
                (
                    reading.settings,
                    false,
                    cause.cloned().unwrap_or(Cause::Observed { would_be }),
                )
            }
            Mode::Pause => (reading.settings, false, Cause::Paused),
            Mode::Restore => (found, true, Cause::Paused),
        };
        // A part that cannot be read now cannot be written either, and a restore waits until it can.
        let seen = reading.settings;
        let writable = GpuSettings {
            limit: seen.limit.and(settings.limit),
            profiles: seen.profiles.and(settings.profiles),
            persistence: seen.persistence.and(settings.persistence),
        };
        let (settings, restores) = (writable, restores && writable == settings);
        let chose_watts = request.cap.is_some() || policy.chosen_bundle(&request).is_some();
        TargetSettings {
            settings,
            restores,
            cause,
            request,
            step: effective.step,
            power_range,
            chose_watts,
        }
    }

    /// The most that a GPU may have with these profiles, and why.
    fn ceiling(
        &self,
        uuid: &str,
        bounds: Option<Bounds>,
        found: GpuSettings,
        profiles: Option<ProfileSet>,
    ) -> (Option<Milliwatts>, Cause) {
        let mut ceiling = match bounds {
            Some(bounds) if bounds.by_preset => (Some(bounds.ceiling.into()), Cause::Preset),
            _ => (found.limit, Cause::Untouched),
        };
        for (limit, cause) in [
            (self.hand_limit(uuid), Cause::Untouched),
            (self.profile_limit(uuid, profiles), Cause::Profile),
        ] {
            if limit.is_some() && limit < ceiling.0 {
                ceiling = (limit, cause);
            }
        }
        ceiling
    }
}

fn lowered(limit: Option<Milliwatts>, ceiling: Option<Watts>) -> Option<Milliwatts> {
    limit.map(|limit| ceiling.map_or(limit, |ceiling| limit.min(ceiling.into())))
}
