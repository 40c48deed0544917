//! One GPU in a run's report.

use serde::{Deserialize, Serialize};

use crate::allocation::{AllocatedGpu, NodeAllocation, Shortfall};
use crate::counters::Gap;
use crate::units::{GpuIndex, StepId, Timestamp, Watts};

/// How a limit was held beneath its target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Slowed {
    pub for_s: f64,
    /// The lowest limit, and the target and the reason at that time.
    pub lowest_w: Watts,
    pub target_w: Watts,
    pub reason: String,
    /// It still is.
    pub is_now: bool,
}

impl Slowed {
    fn of(allocation: &NodeAllocation, gpu: &AllocatedGpu, now: Timestamp) -> Option<Slowed> {
        let shortfall = match &gpu.shortfall {
            Some(shortfall) => shortfall,
            None => &Shortfall::of_timeline(gpu, allocation.started),
        };
        shortfall.has_happened().then(|| Slowed {
            for_s: shortfall.seconds(allocation.age_ms(now)),
            lowest_w: shortfall.lowest,
            target_w: shortfall.target,
            reason: shortfall.cause.to_string(),
            is_now: allocation.is_open() && shortfall.since_ms.is_some(),
        })
    }

    /// A job waits for its slowest GPU, so this has the longest time and the lowest share of a target.
    pub(super) fn worst<'a>(all: impl Iterator<Item = &'a Slowed> + Clone) -> Option<Slowed> {
        let share = |it: &Slowed| it.lowest_w.as_f64() / it.target_w.as_f64();
        let lowest = all.clone().min_by(|a, b| share(a).total_cmp(&share(b)))?;
        Some(Slowed {
            for_s: all.clone().map(|it| it.for_s).fold(0.0, f64::max),
            is_now: all.into_iter().any(|it| it.is_now),
            ..lowest.clone()
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GpuReport {
    pub node: String,
    pub index: GpuIndex,
    pub uuid: String,
    pub model: String,
    pub requested_profiles: Vec<String>,
    pub enforced_profiles: Vec<String>,
    pub target_w: Option<Watts>,
    /// The last limit enforced in the job.
    pub limit_w: Option<Watts>,
    pub energy_j: Option<f64>,
    /// Why `energy_j` is absent.
    pub energy_gap: Option<Gap>,
    /// `energy_j` is this GPU's part of its Grace module's, with the CPU and memory.
    pub energy_is_of_module: bool,
    /// The limit of the GPU's whole Grace module.
    pub module_limit_w: Option<Watts>,
    /// The figures are those of a whole GPU that other jobs may have used too.
    pub shared: bool,
    pub mean_power_w: Option<f64>,
    pub throttled_s: Option<f64>,
    pub starved: bool,
    /// Absent if its limit was never beneath its target.
    pub slowed: Option<Slowed>,
    pub held_s: f64,
    /// Its idle time, if the job hardly used it.
    pub wasted_s: f64,
    /// Why it has its last limit.
    pub reason: Option<String>,
    pub timeline: Vec<PeriodReport>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PeriodReport {
    pub from_ms: Timestamp,
    pub duration_s: f64,
    pub limit_w: Option<Watts>,
    pub enforced_profiles: Vec<String>,
    pub reason: String,
    /// The step whose own options were in force.
    pub step: Option<StepId>,
    pub energy_j: Option<f64>,
}

impl GpuReport {
    pub(super) fn new(
        allocation: &NodeAllocation,
        gpu: &AllocatedGpu,
        now: Timestamp,
    ) -> GpuReport {
        let end = allocation.ending.map_or(now, |ending| ending.at);
        let mut timeline = Vec::with_capacity(gpu.timeline.len());
        for (at, period) in gpu.timeline.iter().enumerate() {
            let (until, joules_after) = match gpu.timeline.get(at + 1) {
                Some(next) => (next.from, next.joules_before),
                None => (end, gpu.totals.joules().ok()),
            };
            let joules = period.joules_before.zip(joules_after);
            timeline.push(PeriodReport {
                from_ms: period.from,
                duration_s: until.since(period.from).as_secs_f64(),
                limit_w: period.limit,
                enforced_profiles: period.profiles.names(),
                reason: period.cause.to_string(),
                step: period.step,
                energy_j: joules.map(|(before, after)| after - before),
            });
        }
        GpuReport {
            node: allocation.node.clone(),
            index: gpu.index,
            uuid: gpu.uuid.clone(),
            model: gpu.model.clone(),
            requested_profiles: allocation.request.profiles.names(),
            enforced_profiles: gpu.latest().map_or(Vec::new(), |it| it.profiles.names()),
            target_w: gpu.target,
            limit_w: gpu.latest().and_then(|period| period.limit),
            energy_j: gpu.totals.joules().ok(),
            energy_gap: gpu.totals.joules().err(),
            energy_is_of_module: gpu.module.is_some_and(|module| module.has_the_counter),
            module_limit_w: gpu.module_limit,
            shared: gpu.shared,
            mean_power_w: gpu.totals.mean_watts(),
            throttled_s: gpu.totals.throttled().map(|time| time.as_secs_f64()),
            starved: gpu.starved,
            slowed: Slowed::of(allocation, gpu, now),
            held_s: allocation.age_ms(now) as f64 / 1000.0,
            wasted_s: gpu.wasted_seconds(allocation.age_ms(now)),
            reason: gpu.latest().map(|period| period.cause.to_string()),
            timeline,
        }
    }
}
