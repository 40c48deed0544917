//! The time for which a GPU was held beneath its target. A node adds it up, since it keeps only the end of a timeline.

use serde::{Deserialize, Serialize};

use super::{AllocatedGpu, Cause};
use crate::units::{Timestamp, Watts};

/// Its times are in milliseconds from the allocation's start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct Shortfall {
    /// The length of the stretches that are over.
    #[serde(skip_serializing_if = "is_default")]
    pub past_ms: u64,
    /// The start of the stretch that goes on.
    #[serde(skip_serializing_if = "is_default")]
    pub since_ms: Option<u64>,
    /// The lowest limit, and the target and the cause at that time.
    #[serde(skip_serializing_if = "is_default")]
    pub lowest: Watts,
    #[serde(skip_serializing_if = "is_default")]
    pub target: Watts,
    #[serde(skip_serializing_if = "is_default")]
    pub cause: Cause,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Shortfall {
    /// From `at_ms` on, the GPU has this limit.
    pub fn note(&mut self, limit: Option<Watts>, target: Option<Watts>, cause: &Cause, at_ms: u64) {
        if let (Some(limit), Some(target)) = (limit, target)
            && limit < target
        {
            if !self.has_happened() || limit < self.lowest {
                (self.lowest, self.target, self.cause) = (limit, target, cause.clone());
            }
            self.since_ms.get_or_insert(at_ms);
        } else if let Some(since_ms) = self.since_ms.take() {
            self.past_ms += at_ms.saturating_sub(since_ms);
        }
    }

    pub fn has_happened(&self) -> bool {
        self.target > Watts(0)
    }

    /// Its whole length, in an allocation that has lasted `age_ms`.
    pub fn seconds(&self, age_ms: u64) -> f64 {
        let open_ms = self
            .since_ms
            .map_or(0, |since| age_ms.saturating_sub(since));
        self.past_ms.saturating_add(open_ms) as f64 / 1000.0
    }

    /// For a step, and for a record of release 0.1.0, whose timeline must be whole.
    pub fn of_timeline(gpu: &AllocatedGpu, started: Timestamp) -> Shortfall {
        let mut shortfall = Shortfall::default();
        for period in &gpu.timeline {
            let target = gpu.target.filter(|_| period.cause.is_shortage());
            let at_ms = period.from.0.saturating_sub(started.0);
            shortfall.note(period.limit, target, &period.cause, at_ms);
        }
        shortfall
    }
}

/// An energy counter's value is assumed to be up to this old, so a short time can seem to hold more energy than it did.
const COUNTER_LAG_MS: f64 = 100.0;

/// What would have happened to a GPU in observe mode, had its limits been set.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct WouldBe {
    pub shortfall: Shortfall,
    /// The time in which it drew more than such a lower limit, and the energy above that limit.
    pub over_ms: u64,
    pub over_mj: u64,
}

impl WouldBe {
    pub(crate) fn note_energy(&mut self, limit: Watts, joules: f64, elapsed_ms: u64) {
        let over_mj = joules * 1000.0 - limit.as_f64() * elapsed_ms as f64;
        if self.shortfall.since_ms.is_some() && over_mj > limit.as_f64() * COUNTER_LAG_MS {
            self.over_ms += elapsed_ms;
            self.over_mj += over_mj as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_s_lag_is_no_draw_above_the_limit() {
        let mut would_be = WouldBe::default();
        would_be.shortfall.since_ms = Some(0);
        // At 750 W, this is the energy of 150 ms.
        would_be.note_energy(Watts(800), 112.5, 60);
        assert_eq!((would_be.over_ms, would_be.over_mj), (0, 0));
        would_be.note_energy(Watts(800), 4500.0, 5000);
        assert_eq!((would_be.over_ms, would_be.over_mj), (5000, 500_000));
    }
}
