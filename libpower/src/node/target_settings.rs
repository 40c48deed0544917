//! What one GPU should be set to.

use super::Record;
use crate::allocation::Cause;
use crate::effective::EffectiveRequest;
use crate::gpu::{Bounds, Gpu, GpuSettings, Reading};
use crate::policy::{Policy, PowerRange};
use crate::profile::ProfileSet;
use crate::protocol::sync::Mode;
use crate::request::Request;
use crate::units::{Milliwatts, StepId, Watts};

/// Whether the node's grants come from an answer that has just arrived. A governed GPU rises on such a one, or
/// within the watts that its node keeps through an outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GrantFreshness {
    Fresh,
    /// The server is about to be asked.
    Pending,
    /// The server is unreachable, or there is none.
    Lost,
    /// The server is unreachable, and the node has checked that its GPUs' limits fit into the sum of its grants.
    Kept,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TargetSettings {
    /// The settings to reach. They equal the reading's when there is nothing to write.
    pub settings: GpuSettings,
    /// Whether these are the settings as found, so that reaching them lets go of the GPU.
    pub restores: bool,
    /// Whether these are the last settings that gpupower writes before the GPU is an engineer's.
    pub hands_over: bool,
    pub cause: Cause,
    /// The options that count on this GPU.
    pub(super) request: Request,
    pub(super) step: Option<StepId>,
    /// Absent where gpupower has no limit in mind for the job.
    pub(super) power_range: Option<PowerRange>,
    /// Whether the job chose its watts, by a cap or a bundle.
    pub(super) chose_watts: bool,
    /// What a job would get if no budget held it back.
    pub(super) wanted_limit: Option<Watts>,
    /// The node's standing profiles, where they count for a job.
    pub(super) node_profiles: ProfileSet,
    /// Why the job does not get the bundle that it names.
    pub(super) bundle_objection: Option<String>,
}

impl Record {
    pub fn target_settings(
        &self,
        gpu: &Gpu,
        reading: &Reading,
        policy: &Policy,
        freshness: GrantFreshness,
    ) -> TargetSettings {
        let policy = self.desired.policy_or(policy);
        let seen = reading.settings;
        let found = self.settings_to_restore(&gpu.uuid).unwrap_or(seen);
        let on_gpu = Vec::from_iter(self.open_on(&gpu.uuid));
        let effective = match on_gpu[..] {
            [only] => EffectiveRequest::on_gpu(only, &only.job_policy, &gpu.uuid),
            _ => EffectiveRequest::NONE,
        };
        let request = effective.request;
        if policy.under_dps {
            return TargetSettings {
                settings: seen,
                restores: false,
                hands_over: false,
                cause: Cause::Dps,
                request,
                step: None,
                power_range: None,
                chose_watts: false,
                wanted_limit: None,
                node_profiles: ProfileSet::default(),
                bundle_objection: None,
            };
        }
        let any_grant = self.desired.grant(&gpu.uuid);
        let ids = on_gpu.iter().map(|allocation| &allocation.id);
        let current_grant = any_grant.filter(|grant| grant.allocations.iter().eq(ids));
        let grant = current_grant.or(any_grant.filter(|grant| grant.idle_limit.is_some()));
        let governed = grant.is_some() || self.desired.budgeted;
        let wants_limit = !on_gpu.is_empty() && (governed || effective.has_settings());
        let preset = self.desired.preset_of(gpu.index);
        let standing = effective.within(preset);
        let bounds = policy.bounds(gpu, found.limit.map(Milliwatts::round_up), standing);
        let power_range = match bounds {
            Some(bounds) if wants_limit => Some(policy.power_range(effective, &gpu.model, bounds)),
            _ => None,
        };
        let target = power_range.map(|range| range.target);

        let granted_profiles = grant.map(|grant| grant.profiles).unwrap_or_default();
        let node_profiles = effective.inherited(preset.profiles);
        let sources = [request.profiles, granted_profiles, node_profiles];
        let profiles = choose_profiles(gpu, found, sources);

        let (ceiling, ceiling_cause) = self.ceiling(&gpu.uuid, bounds, found, profiles);
        let is_fresh = freshness == GrantFreshness::Fresh;
        let is_lost = matches!(freshness, GrantFreshness::Lost | GrantFreshness::Kept);
        let has_no_watts = is_lost && self.desired.budgeted && self.is_unanswered_since_boot;
        let limit = if is_fresh && let Some(grant) = current_grant {
            lowered(ceiling, clamp(gpu, grant.limit))
        } else if has_no_watts {
            lowered(seen.limit, gpu.range.map(|range| range.min))
        } else if governed {
            let wanted = if on_gpu.is_empty() {
                grant.and_then(|grant| grant.idle_limit)
            } else {
                target
            };
            let kept = grant.and(self.kept_limit(&gpu.uuid));
            let most = [wanted, kept].into_iter().flatten().min();
            let may_rise =
                freshness == GrantFreshness::Kept && kept.is_some() && !on_gpu.is_empty();
            let highest = if may_rise {
                ceiling
            } else {
                seen.limit.min(ceiling)
            };
            lowered(highest, most.and_then(|it| clamp(gpu, it)))
        } else {
            lowered(ceiling, target)
        };
        let watts = limit.map(Milliwatts::round_up);
        let cause = if limit == ceiling && watts < target {
            ceiling_cause
        } else if let Some(grant) = current_grant
            && (is_fresh || watts == Some(grant.limit))
        {
            grant.cause.clone()
        } else if target.is_some() && watts == target {
            Cause::Target
        } else if !governed {
            ceiling_cause
        } else if has_no_watts {
            Cause::BootedOffline
        } else if is_lost {
            Cause::Offline
        } else {
            Cause::Waiting
        };

        // Without persistence mode the driver forgets settings as soon as its last client exits.
        let is_unchanged = limit == found.limit && profiles == found.profiles;
        let as_found = is_unchanged && !governed;
        let untouched = is_unchanged && !self.found.contains_key(&gpu.uuid);
        let persistence = found.persistence.map(|on| on || !(as_found || untouched));

        let hands_over = is_fresh && self.awaits_handover(&gpu.uuid);
        let (settings, restores, cause) = match self.desired.mode {
            Mode::Enforce => {
                // A limit that was set by hand may yet be undone while the job runs.
                let may_let_go = self.gpu_record(&gpu.uuid).site_limit.is_none()
                    || on_gpu.is_empty() && preset.cap.is_none();
                let settings = GpuSettings {
                    limit,
                    profiles,
                    persistence,
                };
                (settings, as_found && may_let_go, cause)
            }
            Mode::Observe => {
                let would_be = if wants_limit { watts } else { None };
                let cause = match grant.map(|grant| &grant.cause) {
                    Some(cause @ Cause::Observed { .. }) => cause.clone(),
                    _ => Cause::Observed { would_be },
                };
                (seen, false, cause)
            }
            Mode::Pause if hands_over => (found, false, Cause::Maintenance),
            Mode::Pause if self.desired.in_maintenance => (seen, false, Cause::Maintenance),
            Mode::Pause => (seen, false, Cause::Paused),
            Mode::Restore => (found, true, Cause::Paused),
        };
        // A part that cannot be read now cannot be written either, and a restore waits until it can.
        let writable = GpuSettings {
            limit: seen.limit.and(settings.limit),
            profiles: seen.profiles.and(settings.profiles),
            persistence: seen.persistence.and(settings.persistence),
        };
        TargetSettings {
            settings: writable,
            restores: restores && writable == settings,
            hands_over,
            cause,
            request,
            step: effective.step,
            power_range,
            chose_watts: request.cap.is_some()
                || request.bundle.is_some()
                || request.has_bundle_profile(),
            wanted_limit: target.min(ceiling.map(Milliwatts::round_up)),
            node_profiles,
            bundle_objection: policy.named_bundle(effective).err(),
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

/// What the GPU offers of the first source that names any profiles, or else those that it was found with.
fn choose_profiles(gpu: &Gpu, found: GpuSettings, sources: [ProfileSet; 3]) -> Option<ProfileSet> {
    let found = found.profiles?;
    let asked = sources.into_iter().find(|set| !set.is_empty());
    let usable = gpu
        .offered_profiles()
        .shared_with(asked.unwrap_or_default());
    Some(if usable.is_empty() { found } else { usable })
}

fn clamp(gpu: &Gpu, limit: Watts) -> Option<Watts> {
    gpu.range.map(|range| range.clamp(limit))
}

fn lowered(limit: Option<Milliwatts>, ceiling: Option<Watts>) -> Option<Milliwatts> {
    limit.map(|limit| ceiling.map_or(limit, |ceiling| limit.min(ceiling.into())))
}
