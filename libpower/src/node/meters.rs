//! Feeds the allocations' meters, with only that throttled time which gpupower's own limit has caused.

use serde::{Deserialize, Serialize};

use super::Record;
use crate::allocation::EndedBy;
use crate::clock::NodeTime;
use crate::meter::{Counters, Gap, Meter};
use crate::units::Milliwatts;

/// A GPU that its limit holds back draws at least this share of it. A GH200 was seen at 95%.
const NEAR_THE_LIMIT: f64 = 0.9;
/// Over a longer time, a low mean may hide stretches at the limit.
const LONGEST_JUDGED_NS: u64 = 60_000_000_000;

/// The driver's counter of time under the power cap also runs on GPUs that draw far less than their limit.
/// This one follows it only while the limit is gpupower's and the mean draw is near it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ThrottleCounter {
    total_ns: u64,
    /// The driver's two counters, and the uptime, at the last reading.
    capped_ns: u64,
    energy_mj: u64,
    read_at_ns: u64,
    /// The uptime when the limit was last written.
    written_at_ns: u64,
}

impl ThrottleCounter {
    /// `limit` is the one that gpupower has held since the last reading. `sampled_draw` stands in for an
    /// energy counter that is not the GPU's alone. `None` says that the time cannot be told.
    fn advance(
        &mut self,
        capped_ns: u64,
        energy_mj: u64,
        now_ns: u64,
        limit: Option<Milliwatts>,
        sampled_draw: Option<Milliwatts>,
    ) -> Option<u64> {
        let last = *self;
        (self.capped_ns, self.energy_mj, self.read_at_ns) = (capped_ns, energy_mj, now_ns);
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
        if paid_for_ns >= held_ns as f64 {
            self.total_ns += capped_ns.min(held_ns);
        } else if elapsed_ns > LONGEST_JUDGED_NS && capped_ns > 0 && paid_for_ns >= capped_ns as f64
        {
            return None;
        }
        Some(self.total_ns)
    }
}

impl Record {
    /// The limit that holds the GPU, if that is gpupower's doing.
    fn own_limit(&self, uuid: &str) -> Option<Milliwatts> {
        let reading = self.state(uuid)?.reading?;
        let limit = reading.settings.limit?;
        let is_ours = Some(limit) < self.settings_to_restore(uuid)?.limit
            && reading
                .enforced_limit
                .is_none_or(|enforced| enforced >= limit);
        is_ours.then_some(limit)
    }

    /// The last sample of the GPU's draw, if its energy counter is its Grace module's.
    fn draw_in_module(&self, uuid: &str) -> Option<Milliwatts> {
        let gpu = self.inventory.gpus.iter().find(|gpu| gpu.uuid == uuid)?;
        if !gpu.module?.has_the_counter {
            return None;
        }
        self.state(uuid)?.reading?.draw
    }

    /// Turns a GPU's counters into those that meters take. Call it before the GPU's new state is noted.
    fn own_counters(&mut self, uuid: &str, of_driver: Counters, now: &NodeTime) -> Counters {
        let (Some(capped_ns), Some(energy_mj)) = (of_driver.throttled_ns, of_driver.energy_mj)
        else {
            return Counters {
                throttled_ns: None,
                ..of_driver
            };
        };
        let (limit, now_ns) = (self.own_limit(uuid), now.uptime.uptime_ns);
        let meters = || {
            self.allocations
                .iter()
                .filter_map(|allocation| Some(allocation.gpu(uuid)?.meter))
        };
        let known = self.throttle_counters.get(uuid).copied();
        // Meters that are older than this counter go on from their last value.
        let metered = meters().filter_map(|meter| meter.throttled_readings());
        let mut counter = ThrottleCounter {
            total_ns: match known {
                Some(known) => known.total_ns,
                None => metered.map(|readings| readings.1).max().unwrap_or(0),
            },
            capped_ns,
            energy_mj,
            read_at_ns: now_ns,
            written_at_ns: 0,
        };
        // What happened between two jobs is nobody's.
        if let Some(known) = known.filter(|_| meters().any(|meter| meter.has_started())) {
            counter = known;
        }
        let throttled_ns = counter.advance(
            capped_ns,
            energy_mj,
            now_ns,
            limit,
            self.draw_in_module(uuid),
        );
        self.throttle_counters.insert(uuid.to_owned(), counter);
        Counters {
            throttled_ns,
            ..of_driver
        }
    }

    /// Throttled time from before a write that no reading came with is not that limit's.
    pub fn note_limit_written(&mut self, uuid: &str, now: &NodeTime) {
        if let Some(counter) = self.throttle_counters.get_mut(uuid) {
            counter.written_at_ns = now.uptime.uptime_ns;
        }
    }

    /// Whether an allocation on the GPU has just begun or ended, and so needs its counters.
    pub fn awaits_counters(&self, uuid: &str) -> bool {
        self.allocations.iter().any(|allocation| {
            allocation
                .gpu(uuid)
                .is_some_and(|gpu| !allocation.is_open() || !gpu.meter.has_started())
        })
    }

    /// Gives a GPU's counters to every allocation on it.
    pub fn advance_meters(&mut self, uuid: &str, of_driver: Counters, now: &NodeTime) {
        if self
            .allocations
            .iter()
            .all(|allocation| allocation.gpu(uuid).is_none())
        {
            return;
        }
        let counters = self.own_counters(uuid, of_driver, now);
        for allocation in &mut self.allocations {
            let (time, ended_by) = (allocation.time_at(now), allocation.ended_by());
            for gpu in allocation.gpus.iter_mut().filter(|gpu| gpu.uuid == uuid) {
                if ended_by == Some(EndedBy::Reboot) {
                    gpu.meter.interrupt(Gap::Reset);
                } else if gpu.meter.has_started() {
                    gpu.meter.advance(counters, time);
                } else {
                    gpu.meter = Meter::start(counters, time);
                    if allocation.adopted {
                        gpu.meter.interrupt(Gap::Late);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND_NS: u64 = 1_000_000_000;

    /// The seconds that count, after `seconds` at a mean draw with the driver's counter running for `capped_s`.
    fn counted(seconds: u64, mean_w: u64, capped_s: u64, limit_w: Option<u32>) -> Option<u64> {
        let mut counter = ThrottleCounter {
            total_ns: 0,
            capped_ns: 0,
            energy_mj: 0,
            read_at_ns: 0,
            written_at_ns: 0,
        };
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
    fn a_long_time_that_may_have_had_stretches_at_the_limit_is_not_guessed() {
        assert_eq!(counted(3600, 300, 1800, Some(500)), None);
        assert_eq!(counted(3600, 100, 3600, Some(500)), Some(0));
    }
}
