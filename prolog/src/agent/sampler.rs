//! Which GPUs' telemetry is due. On a slow driver they take turns, so that no hook waits behind all of them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use libpower::gpu::Gpu;
use libpower::units::GpuIndex;

#[derive(Default)]
pub struct Sampler {
    sampled: HashMap<GpuIndex, Instant>,
    time_per_gpu: Duration,
}

impl Sampler {
    fn age(&self, gpu: &Gpu, now: Instant) -> Duration {
        let sampled = self.sampled.get(&gpu.index);
        sampled.map_or(Duration::MAX, |at| now - *at)
    }

    /// The longest unread first, as many as fit into `time`. One that is a whole interval late is read regardless.
    pub fn due(
        &self,
        gpus: &[Gpu],
        interval: Duration,
        time: Duration,
        now: Instant,
    ) -> Vec<GpuIndex> {
        let mut due = Vec::from_iter(gpus.iter().map(|gpu| (self.age(gpu, now), gpu.index)));
        // The server's answer may come a moment early.
        due.retain(|(age, _)| *age >= interval * 9 / 10);
        due.sort_by_key(|(age, _)| std::cmp::Reverse(*age));
        let is_late = due.first().is_some_and(|(age, _)| *age >= interval * 2);
        let fitting = time.as_micros() / self.time_per_gpu.as_micros().max(1);
        due.truncate((fitting as usize).max(is_late.into()));
        due.into_iter().map(|(_, index)| index).collect()
    }

    pub fn note(&mut self, sampled: &[GpuIndex], from: Instant, until: Instant) {
        if !sampled.is_empty() {
            self.time_per_gpu = (until - from) / sampled.len() as u32;
            self.sampled
                .extend(sampled.iter().map(|index| (*index, from)));
        }
    }

    /// How long until a GPU can be sampled within `time`, or has to be.
    pub fn wait(&self, gpus: &[Gpu], interval: Duration, time: Duration, now: Instant) -> Duration {
        let oldest = gpus.iter().map(|gpu| self.age(gpu, now)).max();
        let period = if self.time_per_gpu > time {
            interval * 2
        } else {
            interval
        };
        interval.min(period.saturating_sub(oldest.unwrap_or_default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_gpus_take_turns_and_none_is_left_out() {
        let gpus = Vec::from_iter((0..4).map(|index| Gpu {
            index: GpuIndex(index),
            ..Gpu::default()
        }));
        let (second, start) = (Duration::from_secs(1), Instant::now());
        let mut sampler = Sampler::default();
        let all = sampler.due(&gpus, second * 5, second, start);
        sampler.note(&all, start, start + second * 2);
        assert_eq!(
            sampler.due(&gpus, second * 5, second, start + second * 3),
            []
        );

        let now = start + second * 5;
        let first = sampler.due(&gpus, second * 5, second, now);
        sampler.note(&first, now, now + second);
        assert_eq!(
            sampler.wait(&gpus, second * 5, second, now + second),
            Duration::ZERO
        );
        let rest = sampler.due(&gpus, second * 5, second, now + second);
        assert_eq!((first.len(), [first, rest].concat()), (2, all));
    }
}
