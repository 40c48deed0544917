//! Writes into each hold what was read back, and how that differs from what the job asked for.

use super::{Goal, Record};
use crate::clock::NodeTime;
use crate::gpu::{Gpu, Reading};
use crate::hold::{Cause, EndedBy, Ending, GpuUse, Hold, Period};
use crate::policy::profiles_to_enforce;
use crate::units::{Milliwatts, Timestamp, Watts};

/// A node without a server keeps a job's whole timeline, up to this length.
const LONGEST_TIMELINE: usize = 2000;

impl Record {
    /// Whether this read-back ends a period of an open hold, whose meter must then be brought up to date first.
    pub fn ends_period(&self, uuid: &str, goal: &Goal, reading: &Reading) -> bool {
        let period = period_of(goal, reading, Timestamp(0));
        let mut last_periods = self
            .open_holds()
            .filter_map(|hold| hold.gpu(uuid)?.latest());
        last_periods.any(|last| !continues(last, &period))
    }

    /// Notes a GPU's read-back in every open hold on it. `fault` is why a write failed.
    pub fn audit(
        &mut self,
        gpu: &Gpu,
        goal: &Goal,
        reading: &Reading,
        fault: Option<&str>,
        now: &NodeTime,
    ) {
        for hold in self.holds.iter_mut().filter(|hold| hold.is_open()) {
            let (request, period) = (hold.request, period_of(goal, reading, hold.time_at(now)));
            let Some(used) = hold.gpus.iter_mut().find(|used| used.uuid == gpu.uuid) else {
                continue;
            };
            let cause = &period.cause;
            used.module_limit = reading.module_limit.map(Milliwatts::round_up);
            used.target = goal.aim.map(|aim| aim.target);
            let short_of_power = matches!(
                cause,
                Cause::Starved { .. } | Cause::Blocked | Cause::Offline
            );
            used.starved |=
                short_of_power && reading.configured_watts() < goal.aim.map(|aim| aim.floor);

            used.warnings = limit_warnings(gpu, goal, reading, cause);
            used.warnings.extend(profile_warnings(gpu, goal, reading));
            used.warnings
                .extend(fault.map(|fault| format!("NVML failed: {fault}")));
            if used.shared && request.has_settings() && !goal.request.has_settings() {
                used.warnings.push(
                    "the job's options are declined, because it does not hold the whole GPU"
                        .to_owned(),
                );
            }
            extend_timeline(used, period);
        }
    }

    /// Notes what a GPU is at as Epilog ends its holds, before it is restored. Without an agent, nobody has looked since Prolog.
    pub fn audit_ending(
        &mut self,
        uuid: &str,
        reading: &Reading,
        has_just_ended: impl Fn(&Hold) -> bool,
    ) {
        let (limit, profiles) = (reading.enforced_watts(), reading.enforced_profiles);
        // EpilogSlurmctld comes first, so DPS may have put the idle policy back by now.
        let is_due = |hold: &&mut Hold| has_just_ended(hold) && hold.dps.is_none();
        for hold in self.holds.iter_mut().filter(is_due) {
            let Some(Ending {
                at,
                by: EndedBy::Epilog,
            }) = hold.ending
            else {
                continue;
            };
            let has_changed = |used: &&mut GpuUse| {
                used.uuid == uuid
                    && used
                        .latest()
                        .is_some_and(|last| (last.limit, last.profiles) != (limit, profiles))
            };
            for used in hold.gpus.iter_mut().filter(has_changed) {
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
        let open = self.holds.iter_mut().filter(|hold| hold.is_open());
        for used in open
            .flat_map(|hold| &mut hold.gpus)
            .filter(|used| used.uuid == uuid)
        {
            used.warnings = vec![format!("NVML failed: {fault}")];
        }
    }

    /// Call once every GPU is audited.
    pub fn note_satisfied_holds(&mut self) {
        for hold in self
            .holds
            .iter_mut()
            .filter(|hold| hold.is_open() && hold.dps.is_none())
        {
            let all_well = hold
                .gpus
                .iter()
                .all(|gpu| gpu.warnings.is_empty() && gpu.latest().is_some());
            hold.satisfied |= all_well && hold.notices.is_empty() && !hold.awaits_ruling;
        }
    }
}

fn period_of(goal: &Goal, reading: &Reading, from: Timestamp) -> Period {
    Period {
        from,
        limit: reading.enforced_watts(),
        profiles: reading.enforced_profiles,
        cause: if reading.settings.limit == goal.settings.limit {
            goal.cause.clone()
        } else {
            Cause::WriteFailed
        },
        step: goal.step,
        joules_before: Some(0.0),
    }
}

fn continues(last: &Period, next: &Period) -> bool {
    (last.limit, last.profiles, last.step) == (next.limit, next.profiles, next.step)
        && (next.cause == last.cause || next.cause == Cause::Waiting)
}

fn extend_timeline(used: &mut GpuUse, mut period: Period) {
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

fn limit_warnings(gpu: &Gpu, goal: &Goal, reading: &Reading, cause: &Cause) -> Vec<String> {
    let (Some(aim), Some(range), Some(configured)) =
        (goal.aim, gpu.range, reading.configured_watts())
    else {
        let warning = goal
            .chose_watts
            .then(|| "this GPU's power limit cannot be set".to_owned());
        return warning.into_iter().collect();
    };
    let mut warnings = Vec::new();
    if goal.request.cap.is_some() && aim.asked != aim.allowed {
        warnings.push(format!(
            "{} is outside the pool's range, and was clamped to {}",
            aim.asked, aim.allowed
        ));
    }
    if goal.request.cap.is_some() && aim.allowed != aim.target {
        warnings.push(format!(
            "{} is outside this GPU's range of {} to {}, and was clamped to {}",
            aim.allowed, range.min, range.max, aim.target
        ));
    }
    match cause {
        _ if configured == aim.target => {}
        Cause::Untouched | Cause::Preset if goal.chose_watts => {
            warnings.push(format!(
                "{} was clamped to {configured}, the limit that the site has set on this GPU",
                aim.target
            ));
        }
        Cause::Untouched | Cause::Preset | Cause::Profile | Cause::Steered => {}
        Cause::Offline | Cause::Blocked if configured < aim.floor => {
            warnings.push(format!(
                "starved: the limit is {configured} instead of {} ({cause})",
                aim.target
            ));
        }
        _ => warnings.push(format!(
            "the limit is {configured} instead of {} ({cause})",
            aim.target
        )),
    }
    if let Some(enforced) = reading
        .enforced_watts()
        .filter(|enforced| goal.chose_watts && *enforced < configured)
    {
        warnings.push(format!(
            "another limiter, such as the BMC, holds this GPU at {enforced} instead of \
             {configured}"
        ));
    }
    if let (Some(module), Some(limit), true) = (gpu.module, reading.module_limit, goal.chose_watts)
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

fn profile_warnings(gpu: &Gpu, goal: &Goal, reading: &Reading) -> Vec<String> {
    let missing =
        profiles_to_enforce(gpu, goal.request.profiles).without(reading.enforced_profiles);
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
        match &goal.cause {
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
