//! Feeds the allocations' totals, with only that throttled time which gpupower's own limit has caused.

use super::Record;
use super::throttle_counter::ThrottleCounter;
use crate::allocation::{AllocatedGpu, Cause, EndedBy, StepUse};
use crate::clock::NodeTime;
use crate::counters::{CounterTotals, Counters, Gap};
use crate::gpu::IDLE_UTILIZATION_PCT;
use crate::units::{Milliwatts, Timestamp};

impl Record {
    /// The limit that holds the GPU, if that is gpupower's doing.
    fn own_limit(&self, uuid: &str) -> Option<Milliwatts> {
        let reading = self.state(uuid)?.reading?;
        let limit = reading.settings.limit?;
        let enforced = reading.enforced_limit.unwrap_or(limit);
        let is_ours = Some(limit) < self.settings_to_restore(uuid)?.limit && enforced >= limit;
        if is_ours { Some(limit) } else { None }
    }

    /// The last sample of the GPU's draw, if its energy counter is its Grace module's.
    fn draw_in_module(&self, uuid: &str) -> Option<Milliwatts> {
        let gpu = self.inventory.gpus.iter().find(|gpu| gpu.uuid == uuid)?;
        if !gpu.module?.has_the_counter {
            return None;
        }
        self.state(uuid)?.reading?.draw
    }

    /// The throttled time that totals take in place of the driver's. Call it before the GPU's new state is noted.
    fn own_throttled_ns(&mut self, uuid: &str, of_driver: Counters, now: &NodeTime) -> Option<u64> {
        let (capped_ns, energy_mj) = (of_driver.throttled_ns?, of_driver.energy_mj?);
        let now_ns = now.uptime.uptime_ns;
        let held = self.allocations.iter().filter_map(|it| it.gpu(uuid));
        let totals = Vec::from_iter(held.map(|gpu| gpu.totals));
        let mut counter = match self.gpu_record(uuid).throttle_counter {
            Some(known) if totals.iter().any(CounterTotals::has_started) => known,
            // The time between two jobs counts for neither.
            Some(known) => ThrottleCounter::new(known.total_ns, capped_ns, energy_mj, now_ns),
            // Totals that are older than this counter go on from their last value.
            None => {
                let readings = totals.iter().filter_map(CounterTotals::throttled_readings);
                let total_ns = readings.map(|readings| readings.1).max().unwrap_or(0);
                ThrottleCounter::new(total_ns, capped_ns, energy_mj, now_ns)
            }
        };
        let limit = self.own_limit(uuid);
        let draw = self.draw_in_module(uuid);
        let throttled_ns = counter.advance(capped_ns, energy_mj, now_ns, limit, draw);
        self.gpu_record_mut(uuid).throttle_counter = Some(counter);
        throttled_ns
    }

    /// The counters are not read at every write, and the time before it must not count for the new limit.
    pub(crate) fn note_limit_written(&mut self, uuid: &str, now: &NodeTime) {
        if let Some(counter) = &mut self.gpu_record_mut(uuid).throttle_counter {
            counter.written_at_ns = now.uptime.uptime_ns;
        }
    }

    /// Whether an allocation on the GPU needs its counters: it has just begun or ended, or they are asked for.
    pub(crate) fn awaits_counters(&self, uuid: &str) -> bool {
        self.allocations.iter().any(|allocation| {
            let gpu = allocation.gpu(uuid);
            let is_due = !allocation.is_open() || self.totals_due.contains(&allocation.job.id);
            gpu.is_some_and(|gpu| is_due || !gpu.totals.has_started())
        })
    }

    /// Gives a GPU's counters to every allocation on it.
    pub fn advance_totals(&mut self, uuid: &str, mut counters: Counters, now: &NodeTime) {
        if !self.allocations.iter().any(|it| it.has_gpu(uuid)) {
            return;
        }
        counters.throttled_ns = self.own_throttled_ns(uuid, counters, now);
        let is_idle =
            self.state(uuid).and_then(|state| state.utilization_pct) < Some(IDLE_UTILIZATION_PCT);
        for allocation in &mut self.allocations {
            let time = allocation.time_at(now);
            let ended_by = allocation.ended_by();
            for gpu in allocation.gpus.iter_mut().filter(|gpu| gpu.uuid == uuid) {
                if ended_by == Some(EndedBy::Reboot) {
                    gpu.totals.interrupt(Gap::Reset);
                } else if gpu.totals.has_started() {
                    let last = gpu.totals;
                    gpu.totals.advance(counters, time);
                    // A ceiling changes nothing in a pause.
                    if let Some(saving) = gpu.saving.as_mut().filter(|_| !is_idle) {
                        saving.stretch_mj += gpu.totals.counted_mj() - last.counted_mj();
                        saving.stretch_ms += time.0.saturating_sub(last.last_read().0);
                    }
                    if counters.energy_mj.is_some() {
                        note_energy_since(last, gpu, &mut allocation.step_uses, allocation.started);
                    }
                } else {
                    gpu.totals = CounterTotals::start(counters, time);
                    if allocation.adopted {
                        gpu.totals.interrupt(Gap::Late);
                    }
                }
            }
        }
    }
}

/// Shares out the energy that a GPU has used since its totals were `last`.
fn note_energy_since(
    last: CounterTotals,
    gpu: &mut AllocatedGpu,
    steps: &mut [StepUse],
    started: Timestamp,
) {
    let [last, new] = [last, gpu.totals].map(|totals| {
        (
            totals.last_read().0.saturating_sub(started.0),
            totals.counted_mj(),
        )
    });
    for step in steps {
        step.note_readings(gpu.index, last, new);
    }
    if let Some(period) = gpu.timeline.last()
        && let Cause::Observed {
            would_be: Some(limit),
        } = period.cause
        && let Some(observed) = &mut gpu.would_be
    {
        let joules = new.1.saturating_sub(last.1) as f64 / 1000.0;
        observed.note_energy(limit, joules, new.0.saturating_sub(last.0));
    }
}
