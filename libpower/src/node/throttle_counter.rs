//! Counts the time for which gpupower's own limit has held a GPU back.

use serde::{Deserialize, Serialize};

use crate::units::Milliwatts;

/// A GPU that its limit holds back draws at least this share of it. A GH200 was seen at 95%.
const NEAR_THE_LIMIT: f64 = 0.9;
/// Over a longer time, a low mean may hide stretches at the limit.
const LONGEST_JUDGED_NS: u64 = 60_000_000_000;

/// The driver's counter of time under the power cap also runs on GPUs that draw far less than their limit.
/// This one follows it only while the limit is gpupower's and the mean draw is near it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThrottleCounter {
    pub total_ns: u64,
    /// The driver's two counters, and the uptime, at the last reading.
    capped_ns: u64,
    energy_mj: u64,
    read_at_ns: u64,
    /// The uptime when the limit was last written.
    pub written_at_ns: u64,
    /// The limit that held up to the last reading.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    limit: Option<Milliwatts>,
}

impl ThrottleCounter {
    pub fn new(total_ns: u64, capped_ns: u64, energy_mj: u64, read_at_ns: u64) -> Self {
        ThrottleCounter {
            total_ns,
            capped_ns,
            energy_mj,
            read_at_ns,
            written_at_ns: 0,
            limit: None,
        }
    }

    /// `limit` is the one that gpupower has held since the last reading. `sampled_draw` stands in for an
    /// energy counter that is not the GPU's alone. `None` says that the time cannot be told.
    pub fn advance(
        &mut self,
        capped_ns: u64,
        energy_mj: u64,
        now_ns: u64,
        limit: Option<Milliwatts>,
        sampled_draw: Option<Milliwatts>,
    ) -> Option<u64> {
        let last = *self;
        self.capped_ns = capped_ns;
        self.energy_mj = energy_mj;
        self.read_at_ns = now_ns;
        self.limit = limit;
        let (Some(capped_ns), Some(spent_mj)) = (
            capped_ns.checked_sub(last.capped_ns),
            energy_mj.checked_sub(last.energy_mj),
        ) else {
            self.total_ns = 0;
            return None;
        };
        let Some(limit) = limit else {
            return Some(self.total_ns);
        };
        let elapsed_ns = now_ns.saturating_sub(last.read_at_ns);
        let held_ns = now_ns.saturating_sub(last.read_at_ns.max(last.written_at_ns));
        let spent_mj = match sampled_draw {
            Some(_) if elapsed_ns > LONGEST_JUDGED_NS && capped_ns > 0 => return None,
            Some(draw) => f64::from(draw.0) * held_ns as f64 / 1e9,
            None => spent_mj as f64,
        };
        // How long the energy would have lasted at the limit.
        let paid_for_ns = spent_mj / (f64::from(limit.0) * NEAR_THE_LIMIT) * 1e9;
        // Before a write, a GPU that is held back drew at least the lower of the two limits.
        let mut needed_ns = held_ns as f64;
        if sampled_draw.is_none() {
            let before = last.limit.unwrap_or(limit).min(limit);
            needed_ns += (elapsed_ns - held_ns) as f64 * f64::from(before.0) / f64::from(limit.0);
        }
        if paid_for_ns >= needed_ns {
            self.total_ns += capped_ns.min(held_ns);
        } else if elapsed_ns > LONGEST_JUDGED_NS && capped_ns > 0 && paid_for_ns >= capped_ns as f64
        {
            return None;
        }
        Some(self.total_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND_NS: u64 = 1_000_000_000;

    /// The seconds that count, after `seconds` at a mean draw with the driver's counter running for `capped_s`.
    fn counted(seconds: u64, mean_w: u64, capped_s: u64, limit_w: Option<u32>) -> Option<u64> {
        let mut counter = ThrottleCounter::new(0, 0, 0, 0);
        let limit = limit_w.map(|watts| Milliwatts(watts * 1000));
        let (capped_ns, now_ns) = (capped_s * SECOND_NS, seconds * SECOND_NS);
        let total = counter.advance(capped_ns, mean_w * 1000 * seconds, now_ns, limit, None);
        total.map(|total| total / SECOND_NS)
    }

    #[test]
    fn time_counts_only_near_a_limit_of_ours() {
        assert_eq!(counted(5, 663, 5, Some(700)), Some(5));
        assert_eq!(counted(15, 99, 9, Some(250)), Some(0));
        assert_eq!(counted(5, 700, 5, None), Some(0));
    }

    #[test]
    fn energy_from_before_a_write_does_not_count_for_the_time_after_it() {
        // The limit was 300 W for eight seconds, and 500 W for two. The driver's counter ran throughout.
        let counted = |before_w: u64, after_w: u64| {
            let mut counter = ThrottleCounter::new(0, 0, 0, 0);
            counter.advance(0, 0, 0, Some(Milliwatts(300_000)), None);
            counter.written_at_ns = 8 * SECOND_NS;
            let (spent_mj, now_ns) = ((8 * before_w + 2 * after_w) * 1000, 10 * SECOND_NS);
            counter.advance(now_ns, spent_mj, now_ns, Some(Milliwatts(500_000)), None)
        };
        assert_eq!(counted(290, 490), Some(2 * SECOND_NS));
        assert_eq!(counted(200, 200), Some(0));
    }

    #[test]
    fn a_long_time_that_may_have_had_stretches_at_the_limit_is_not_guessed() {
        assert_eq!(counted(3600, 300, 1800, Some(500)), None);
        assert_eq!(counted(3600, 100, 3600, Some(500)), Some(0));
    }
}
