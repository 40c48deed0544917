//! Writes into each allocation what was read back, and how that differs from what the job asked for.

use super::{Record, TargetSettings};
use crate::allocation::{AllocatedGpu, Cause, EndedBy, NodeAllocation, Period};
use crate::clock::NodeTime;
use crate::gpu::{Gpu, Reading};
use crate::policy::profiles_to_enforce;
use crate::profile::ProfileId;
use crate::units::{Milliwatts, Timestamp, Watts};

/// A node without a server keeps a job's whole timeline, up to this length.
const LONGEST_TIMELINE: usize = 2000;
const NOT_WHOLE: &str = "the job's options are declined, because it does not hold the whole GPU";

impl Record {
    /// Whether this read-back ends a period of an open allocation, whose totals must then be brought up to date first.
    pub(crate) fn ends_period(
        &self,
        uuid: &str,
        wanted: &TargetSettings,
        reading: &Reading,
    ) -> bool {
        let period = period_of(wanted, reading, Timestamp(0));
        let mut last_periods = self.open_on(uuid).filter_map(|it| it.gpu(uuid)?.latest());
        last_periods.any(|last| !continues(last, &period))
    }

    /// Notes a GPU's read-back in every open allocation on it. `fault` is why a write failed.
    pub fn audit(
        &mut self,
        gpu: &Gpu,
        wanted: &TargetSettings,
        reading: &Reading,
        fault: Option<&str>,
        now: &NodeTime,
    ) {
        for allocation in self.open_allocations_mut() {
            let request = allocation.request;
            let period = period_of(wanted, reading, allocation.time_at(now));
            let age_ms = allocation.age_ms(period.from);
            if allocation.has_gpu(&gpu.uuid)
                && !matches!(period.cause, Cause::Observed { .. })
                && allocation.node_profiles.is_empty()
            {
                allocation.node_profiles = wanted.node_profiles;
            }
            let Some(used) = allocation.gpu_mut(&gpu.uuid) else {
                continue;
            };
            used.default_limit = gpu.default_limit;
            note_shortfall(used, wanted, reading, age_ms);
            used.module_limit = reading.module_limit.map(Milliwatts::round_up);
            used.target = wanted.power_range.map(|range| range.target);
            let short_of_power = matches!(
                period.cause,
                Cause::Starved { .. } | Cause::Blocked | Cause::Offline | Cause::BootedOffline
            );
            used.starved |= short_of_power
                && reading.configured_watts() < wanted.power_range.map(|range| range.floor);

            used.warnings = limit_warnings(gpu, wanted, reading);
            used.warnings.extend(profile_warnings(gpu, wanted, reading));
            used.warnings.extend(wanted.bundle_objection.clone());
            used.warnings
                .extend(fault.map(|fault| format!("NVML failed: {fault}")));
            if used.shared && request.has_settings() && !wanted.request.has_settings() {
                used.warnings.push(NOT_WHOLE.to_owned());
            }
            extend_timeline(used, period);
        }
    }

    /// Notes what a GPU is at as Epilog ends its allocations, before it is restored. Without an agent, nobody has looked since Prolog.
    pub(crate) fn audit_ending(
        &mut self,
        uuid: &str,
        reading: &Reading,
        has_just_ended: impl Fn(&NodeAllocation) -> bool,
    ) {
        let limit = reading.enforced_watts();
        let profiles = reading.enforced_profiles;
        for allocation in &mut self.allocations {
            // EpilogSlurmctld comes first, so DPS may have put the idle policy back by now.
            if has_just_ended(allocation)
                && allocation.dps.is_none()
                && let Some(ending) = allocation.ending
                && ending.by == EndedBy::Epilog
                && let Some(used) = allocation.gpu_mut(uuid)
                && let Some(last) = used.latest()
                && (last.limit, last.profiles) != (limit, profiles)
            {
                let from = ending.at.max(Timestamp(last.from.0 + 1));
                used.warnings.push(Cause::ChangedOutside.to_string());
                used.timeline.push(Period {
                    from,
                    limit,
                    profiles,
                    cause: Cause::ChangedOutside,
                    step: None,
                    joules_before: used.totals.joules().ok(),
                });
            }
        }
    }

    /// Gives the agent's sample of a GPU's utilization to the allocations on it.
    pub(crate) fn note_utilization(&mut self, uuid: &str, percent: Option<u8>, now: &NodeTime) {
        for allocation in self.open_allocations_mut() {
            let age_ms = allocation.age_ms(allocation.time_at(now));
            if let Some(used) = allocation.gpu_mut(uuid) {
                used.activity.note(percent, age_ms);
            }
        }
    }

    /// Gives new allocations their GPUs' part of the node's base load. `own` is the one in the node's config.
    pub(crate) fn note_base_load(&mut self, own: Option<Watts>) {
        let gpus = self.inventory.gpus.len().max(1) as u32;
        let base_load = self.desired.base_load.or(own).map(Milliwatts::from);
        for allocation in self.open_allocations_mut() {
            if !allocation.awaits_job_policy && allocation.base_load_share.is_none() {
                allocation.base_load_share = base_load.map(|load| Milliwatts(load.0 / gpus));
            }
        }
    }

    /// Notes that the GPUs with the chosen UUIDs could not be read.
    pub fn audit_unreadable(&mut self, fault: &str, chosen: impl Fn(&str) -> bool) {
        let held = self.open_allocations_mut().flat_map(|open| &mut open.gpus);
        for used in held.filter(|used| chosen(&used.uuid)) {
            used.warnings = vec![format!("NVML failed: {fault}")];
        }
    }

    /// Call once every GPU is audited.
    pub fn note_satisfied_allocations(&mut self) {
        for allocation in self.open_allocations_mut() {
            let mut gpus = allocation.gpus.iter();
            allocation.satisfied |= allocation.dps.is_none()
                && allocation.notices.is_empty()
                && !allocation.awaits_job_policy
                && gpus.all(|gpu| gpu.warnings.is_empty() && gpu.latest().is_some());
        }
    }
}

fn cause_of<'a>(wanted: &'a TargetSettings, reading: &Reading) -> &'a Cause {
    if reading.settings.limit == wanted.settings.limit {
        &wanted.cause
    } else {
        &Cause::WriteFailed
    }
}

fn note_shortfall(used: &mut AllocatedGpu, wanted: &TargetSettings, reading: &Reading, at_ms: u64) {
    let cause = cause_of(wanted, reading);
    // A job that has chosen no watts loses nothing by the site's limit.
    let target = if wanted.chose_watts {
        wanted.power_range.map(|range| range.target)
    } else {
        wanted.wanted_limit
    };
    let missed = if cause.is_harmless() { None } else { target };
    let shortfall = used.shortfall.get_or_insert_default();
    shortfall.note(reading.configured_watts(), missed, cause, at_ms);
    if let Cause::Observed { would_be } = cause {
        let observed = used.would_be.get_or_insert_default();
        observed
            .shortfall
            .note(*would_be, wanted.wanted_limit, cause, at_ms);
    } else if let Some(observed) = &mut used.would_be {
        observed.shortfall.note(None, None, cause, at_ms);
    }
}

fn period_of(wanted: &TargetSettings, reading: &Reading, from: Timestamp) -> Period {
    Period {
        from,
        limit: reading.enforced_watts(),
        profiles: reading.enforced_profiles,
        cause: cause_of(wanted, reading).clone(),
        step: wanted.step,
        joules_before: Some(0.0),
    }
}

fn continues(last: &Period, next: &Period) -> bool {
    (last.limit, last.profiles, last.step) == (next.limit, next.profiles, next.step)
        && (next.cause == last.cause || next.cause == Cause::Waiting)
}

fn extend_timeline(used: &mut AllocatedGpu, mut period: Period) {
    if let Some(last) = used.latest() {
        if continues(last, &period) {
            return;
        }
        // A period is known by its start, so starts must rise even if the clock does not.
        period.from = period.from.max(Timestamp(last.from.0 + 1));
        period.joules_before = used.totals.joules().ok();
    }
    if used.timeline.len() >= LONGEST_TIMELINE {
        used.timeline.remove(0);
    }
    used.timeline.push(period);
}

fn limit_warnings(gpu: &Gpu, wanted: &TargetSettings, reading: &Reading) -> Vec<String> {
    let (Some(power_range), Some(range), Some(configured)) =
        (wanted.power_range, gpu.range, reading.configured_watts())
    else {
        if wanted.chose_watts {
            return vec!["this GPU's power limit cannot be set".to_owned()];
        }
        return Vec::new();
    };
    let (asked, allowed, target) = (power_range.asked, power_range.allowed, power_range.target);
    let mut warnings = Vec::new();
    if wanted.request.cap.is_some() && asked != allowed {
        warnings.push(format!(
            "{asked} is outside the pool's range, and was clamped to {allowed}"
        ));
    }
    if wanted.request.cap.is_some() && allowed != target {
        warnings.push(format!(
            "{allowed} is outside this GPU's range of {} to {}, and was clamped to {target}",
            range.min, range.max
        ));
    }
    let cause = cause_of(wanted, reading);
    let shortfall = format_args!("the limit is {configured} instead of {target} ({cause})");
    match cause {
        _ if configured == target => {}
        Cause::Observed { .. } if !wanted.chose_watts => {}
        Cause::Untouched | Cause::Preset if wanted.chose_watts => warnings.push(format!(
            "{target} was clamped to {configured}, the limit that the site has set on this GPU"
        )),
        Cause::Untouched | Cause::Preset | Cause::Profile | Cause::Steered | Cause::Suspended => {}
        Cause::Offline | Cause::BootedOffline | Cause::Blocked
            if configured < power_range.floor =>
        {
            warnings.push(format!("starved: {shortfall}"))
        }
        _ => warnings.push(shortfall.to_string()),
    }
    if !wanted.chose_watts {
        return warnings;
    }
    if let Some(enforced) = reading.enforced_watts()
        && enforced < configured
    {
        warnings.push(format!(
            "another limiter, such as the BMC, holds this GPU at {enforced} instead of \
             {configured}"
        ));
    }
    if let (Some(module), Some(limit)) = (gpu.module, reading.module_limit)
        && Watts(limit.round_up().0 / module.gpus.max(1)) < configured
    {
        warnings.push(format!(
            "its Grace module, with the CPU and memory, is limited to {}, which holds this GPU \
             beneath {configured}",
            limit.round_up()
        ));
    }
    warnings
}

fn profile_warnings(gpu: &Gpu, wanted: &TargetSettings, reading: &Reading) -> Vec<String> {
    let missing =
        profiles_to_enforce(gpu, wanted.request.profiles).without(reading.enforced_profiles);
    if missing.is_empty() {
        return Vec::new();
    }
    if gpu.profiles.is_empty() && gpu.is_incomplete {
        return vec![format!(
            "{missing} is not enforced: NVML failed to list this GPU's profiles"
        )];
    }
    if gpu.profiles.is_empty() {
        return vec![format!(
            "no firmware profile was enforced: {} has no workload profiles, or its driver is too old \
             ({missing} was requested)",
            gpu.model
        )];
    }
    let ids = missing.iter();
    Vec::from_iter(ids.map(|id| why_not_enforced(id, gpu, reading, &wanted.cause)))
}

fn why_not_enforced(id: ProfileId, gpu: &Gpu, reading: &Reading, cause: &Cause) -> String {
    let Some(offered) = gpu.profiles.iter().find(|offered| offered.id == id) else {
        let offered = gpu.offered_profiles();
        return format!("{id} is not enforced: {} offers only {offered}", gpu.model);
    };
    let winners = offered.conflicts.shared_with(reading.enforced_profiles);
    if matches!(
        cause,
        Cause::Observed { .. } | Cause::Paused | Cause::Maintenance
    ) {
        format!("{id} is not enforced ({cause})")
    } else if !winners.is_empty() {
        format!("{id} is not enforced: it conflicts with {winners} and lost the arbitration")
    } else if *cause == Cause::Dps {
        format!("NVML does not show {id} as enforced by DPS")
    } else {
        format!("{id} is not enforced")
    }
}
