//! What few allocations have: GPUs that were hardly used, and limits that observe mode would have set.

use std::time::Duration;

use super::Interval;
use crate::allocation::NodeAllocation;
use crate::units::Timestamp;

/// Times are in GPU-seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Findings {
    pub wasted_s: f64,
    /// The time of the GPUs that were in observe mode at some point.
    pub observed_s: f64,
    /// The time in which their limits would have been beneath their targets.
    pub beneath_s: f64,
    /// The time in which they drew more than those limits, and the energy above them.
    pub over_s: f64,
    pub over_j: f64,
}

impl Findings {
    /// Also gives the time that they are of.
    pub fn of(allocation: &NodeAllocation, now: Timestamp) -> (Interval, Findings) {
        let age_ms = allocation.age_ms(now);
        let mut findings = Findings::default();
        for gpu in &allocation.gpus {
            findings.wasted_s += gpu.wasted_seconds(age_ms);
            if let Some(would_be) = &gpu.would_be {
                findings.observed_s += age_ms as f64 / 1000.0;
                let beneath_s = would_be.shortfall.seconds(age_ms);
                findings.beneath_s += beneath_s;
                // A reading also covers some time before the shortfall began.
                findings.over_s += beneath_s.min(would_be.over_ms as f64 / 1000.0);
                findings.over_j += would_be.over_mj as f64 / 1000.0;
            }
        }
        let from = allocation.started;
        let until = from + Duration::from_millis(age_ms);
        (Interval { from, until }, findings)
    }

    pub(super) fn add(&mut self, other: &Findings, part: f64) {
        self.wasted_s += other.wasted_s * part;
        self.observed_s += other.observed_s * part;
        self.beneath_s += other.beneath_s * part;
        self.over_s += other.over_s * part;
        self.over_j += other.over_j * part;
    }
}
