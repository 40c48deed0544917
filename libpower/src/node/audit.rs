//! Writes into each allocation what was read back, and how that differs from what the job asked for.

use super::{Record, TargetSettings};
use crate::allocation::{AllocatedGpu, Cause, EndedBy, Ending, NodeAllocation, Period};
use crate::clock::NodeTime;
use crate::gpu::{Gpu, Reading};
use crate::policy::profiles_to_enforce;
use crate::units::{Milliwatts, Timestamp, Watts};

/// A node without a server keeps a job's whole timeline, up to this length.
const LONGEST_TIMELINE: usize = 2000;

impl Record {
    /// Whether this read-back ends a period of an open allocation, whose meter must then be brought up to date first.
    pub fn ends_period(
        &self,
        uuid: &str,
        target_settings: &TargetSettings,
        reading: &Reading,
    ) -> bool {
        let period = period_of(target_settings, reading, Timestamp(0));
        let mut last_periods = self
            .open_allocations()
            .filter_map(|allocation| allocation.gpu(uuid)?.latest());
        last_periods.any(|last| !continues(last, &period))
    }

    /// Notes a GPU's read-back in every open allocation on it. `fault` is why a write failed.
    pub fn audit(
        &mut self,
        gpu: &Gpu,
        target_settings: &TargetSettings,
        reading: &Reading,
        fault: Option<&str>,
        now: &NodeTime,
    ) {
        for allocation in self
            .allocations
            .iter_mut()
            .filter(|allocation| allocation.is_open())
        {
            let (request, period) = (
                allocation.request,
                period_of(target_settings, reading, allocation.time_at(now)),
            );
            let Some(used) = allocation
                .gpus
                .iter_mut()
                .find(|used| used.uuid == gpu.uuid)
            else {
                continue;
            };
            let cause = &period.cause;
            used.module_limit = reading.module_limit.map(Milliwatts::round_up);
            used.target = target_settings
                .power_range
                .map(|power_range| power_range.target);
            let short_of_power = matches!(
                cause,
                Cause::Starved { .. } | Cause::Blocked | Cause::Offline
            );
            used.starved |= short_of_power
                && reading.configured_watts()
                    < target_settings
                        .power_range
                        .map(|power_range| power_range.floor);

            used.warnings = limit_warnings(gpu, target_settings, reading, cause);
            used.warnings
                .extend(profile_warnings(gpu, target_settings, reading));
            used.warnings
                .extend(fault.map(|fault| format!("NVML failed: {fault}")));
            if used.shared && request.has_settings() && !target_settings.request.has_settings() {
                used.warnings.push(
                    "the job's options are declined, because it does not hold the whole GPU"
                        .to_owned(),
                );
            }
            extend_timeline(used, period);
        }
    }

    /// Notes what a GPU is at as Epilog ends its allocations, before it is restored. Without an agent, nobody has looked since Prolog.
    pub fn audit_ending(
        &mut self,
        uuid: &str,
        reading: &Reading,
        has_just_ended: impl Fn(&NodeAllocation) -> bool,
    ) {
        let (limit, profiles) = (reading.enforced_watts(), reading.enforced_profiles);
        // EpilogSlurmctld comes first, so DPS may have put the idle policy back by now.
        let is_due = |allocation: &&mut NodeAllocation| {
            has_just_ended(allocation) && allocation.dps.is_none()
        };
        for allocation in self.allocations.iter_mut().filter(is_due) {
            let Some(Ending {
                at,
                by: EndedBy::Epilog,
            }) = allocation.ending
            else {
                continue;
            };
            let has_changed = |used: &&mut AllocatedGpu| {
                used.uuid == uuid
                    && used
                        .latest()
                        .is_some_and(|last| (last.limit, last.profiles) != (limit, profiles))
            };
            for used in allocation.gpus.iter_mut().filter(has_changed) {
                let from = used
                    .latest()
                    .map_or(at, |last| at.max(Timestamp(last.from.0 + 1)));
                used.warnings.push(Cause::ChangedOutside.to_string());
                used.timeline.push(Period {
                    from,
                    limit,
                    profiles,
                    cause: Cause::ChangedOutside,
                    step: None,
                    joules_before: used.meter.joules().ok(),
                });
            }
        }
    }

    /// Notes that a GPU could not be read.
    pub fn audit_unreadable(&mut self, uuid: &str, fault: &str) {
        let open = self
            .allocations
            .iter_mut()
            .filter(|allocation| allocation.is_open());
        for used in open
            .flat_map(|allocation| &mut allocation.gpus)
            .filter(|used| used.uuid == uuid)
        {
            used.warnings = vec![format!("NVML failed: {fault}")];
        }
    }

    /// Call once every GPU is audited.
    pub fn note_satisfied_allocations(&mut self) {
        for allocation in self
            .allocations
            .iter_mut()
            .filter(|allocation| allocation.is_open() && allocation.dps.is_none())
        {
            let all_well = allocation
                .gpus
                .iter()
                .all(|gpu| gpu.warnings.is_empty() && gpu.latest().is_some());
            allocation.satisfied |=
                all_well && allocation.notices.is_empty() && !allocation.awaits_job_policy;
        }
    }
}

fn period_of(target_settings: &TargetSettings, reading: &Reading, from: Timestamp) -> Period {
    Period {
        from,
        limit: reading.enforced_watts(),
        profiles: reading.enforced_profiles,
        cause: if reading.settings.limit == target_settings.settings.limit {
            target_settings.cause.clone()
        } else {
            Cause::WriteFailed
        },
        step: target_settings.step,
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
        period.joules_before = used.meter.joules().ok();
    }
    if used.timeline.len() >= LONGEST_TIMELINE {
        used.timeline.remove(0);
    }
    used.timeline.push(period);
}

fn limit_warnings(
    gpu: &Gpu,
    target_settings: &TargetSettings,
    reading: &Reading,
    cause: &Cause,
) -> Vec<String> {
    let (Some(power_range), Some(range), Some(configured)) = (
        target_settings.power_range,
        gpu.range,
        reading.configured_watts(),
    ) else {
        let warning = target_settings
            .chose_watts
            .then(|| "this GPU's power limit cannot be set".to_owned());
        return warning.into_iter().collect();
    };
    let mut warnings = Vec::new();
    if target_settings.request.cap.is_some() && power_range.asked != power_range.allowed {
        warnings.push(format!(
            "{} is outside the pool's range, and was clamped to {}",
            power_range.asked, power_range.allowed
        ));
    }
    if target_settings.request.cap.is_some() && power_range.allowed != power_range.target {
        warnings.push(format!(
            "{} is outside this GPU's range of {} to {}, and was clamped to {}",
            power_range.allowed, range.min, range.max, power_range.target
        ));
    }
    match cause {
        _ if configured == power_range.target => {}
        Cause::Untouched | Cause::Preset if target_settings.chose_watts => {
            warnings.push(format!(
                "{} was clamped to {configured}, the limit that the site has set on this GPU",
                power_range.target
            ));
        }
        Cause::Untouched | Cause::Preset | Cause::Profile | Cause::Steered => {}
        Cause::Offline | Cause::Blocked if configured < power_range.floor => {
            warnings.push(format!(
                "starved: the limit is {configured} instead of {} ({cause})",
                power_range.target
            ));
        }
        _ => warnings.push(format!(
            "the limit is {configured} instead of {} ({cause})",
            power_range.target
        )),
    }
    if let Some(enforced) = reading
        .enforced_watts()
        .filter(|enforced| target_settings.chose_watts && *enforced < configured)
    {
        warnings.push(format!(
            "another limiter, such as the BMC, holds this GPU at {enforced} instead of \
             {configured}"
        ));
    }
    if let (Some(module), Some(limit), true) = (
        gpu.module,
        reading.module_limit,
        target_settings.chose_watts,
    ) && Watts(limit.round_up().0 / module.gpus.max(1)) < configured
    {
        warnings.push(format!(
            "its Grace module, with the CPU and memory, is limited to {}, which holds this GPU \
             beneath {configured}",
            limit.round_up()
        ));
    }
    warnings
}

fn profile_warnings(gpu: &Gpu, target_settings: &TargetSettings, reading: &Reading) -> Vec<String> {
    let missing = profiles_to_enforce(gpu, target_settings.request.profiles)
        .without(reading.enforced_profiles);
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
    let explain = |id| {
        let Some(offered) = gpu.profiles.iter().find(|offered| offered.id == id) else {
            return format!(
                "{id} is not enforced: {} offers only {}",
                gpu.model,
                gpu.offered_profiles()
            );
        };
        let winners = offered.conflicts.shared_with(reading.enforced_profiles);
        match &target_settings.cause {
            cause @ (Cause::Observed { .. } | Cause::Paused) => {
                format!("{id} is not enforced ({cause})")
            }
            Cause::Dps if winners.is_empty() => {
                format!("NVML does not show {id} as enforced by DPS")
            }
            _ if winners.is_empty() => format!("{id} is not enforced"),
            _ => format!(
                "{id} is not enforced: it conflicts with {winners} and lost the arbitration"
            ),
        }
    };
    missing.iter().map(explain).collect()
}
