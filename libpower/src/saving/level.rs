//! What one GPU does under one ceiling, and how its speed under two compares. Power says nothing of speed.

use crate::gpu::IDLE_UTILIZATION_PCT;

/// A sample whose draw is further than this from the others' has caught a pause.
const OUTLIER: f64 = 0.12;
const FEWEST_SAMPLES: usize = 3;
/// The error of a whole number that never varies.
const ROUNDING_ERROR: f64 = 0.29;
/// The part of a noisy signal's error that is taken off the speed. The signals already lean toward too low a speed.
const CAUTION: f64 = 0.25;
/// Beneath these, a signal says more of its rounding and of the driver's own traffic than of the work.
const LEAST_MEMORY_PCT: f64 = 10.0;
const LEAST_PIPES_PCT: f64 = 2.0;
/// A signal that has moved by this share, and by more than its noise, shows other work.
const NEW_PHASE: f64 = 0.08;

/// One GPU over one of the agent's intervals. Activities are percentages.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample {
    pub clock_mhz: f64,
    pub utilization: f64,
    pub memory: f64,
    /// From GPM, and zero on a card without it.
    pub pipes: f64,
    pub dram: f64,
    pub draw_w: f64,
}

impl Sample {
    pub(super) fn is_idle(&self) -> bool {
        self.utilization < f64::from(IDLE_UTILIZATION_PCT)
    }
}

/// The error of a sum of two independent values. `f64::hypot` would need glibc 2.35, which RHEL 9 lacks.
pub(super) fn joint_error(one: f64, other: f64) -> f64 {
    (one * one + other * other).sqrt()
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Mean {
    pub value: f64,
    /// Of one sample, and of the mean.
    spread: f64,
    pub error: f64,
    /// Its error is that of rounding, which more samples do not lessen.
    is_constant: bool,
}

impl Mean {
    /// `step` is the signal's resolution.
    fn of(samples: &[Sample], signal: fn(&Sample) -> f64, step: f64) -> Mean {
        let count = samples.len() as f64;
        let value = samples.iter().map(signal).sum::<f64>() / count;
        let squares: f64 = samples.iter().map(|it| (signal(it) - value).powi(2)).sum();
        let spread = (squares / (count - 1.0).max(1.0)).sqrt();
        let mut error = spread / count.sqrt();
        if spread == 0.0 {
            error = ROUNDING_ERROR * step;
        }
        Mean {
            value,
            spread: spread.max(step / 2.0),
            error,
            is_constant: spread == 0.0,
        }
    }

    /// This over `base`, and the error of that.
    fn ratio_to(self, base: Mean) -> (f64, f64) {
        let ratio = self.value / base.value;
        (
            ratio,
            joint_error(self.error, ratio * base.error) / base.value,
        )
    }

    fn is_unlike(self, value: f64, noise: f64) -> bool {
        (value - self.value).abs() > (NEW_PHASE * self.value).max(noise)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Level {
    pub is_idle: bool,
    pub clock_mhz: f64,
    utilization: Mean,
    memory: Mean,
    pipes: Mean,
    dram: Mean,
    pub draw: Mean,
}

/// A speed as a share of that without a ceiling.
#[derive(Clone, Copy, Debug)]
pub(super) struct Speed {
    /// What the signals vouch for. No work slows down more than its clock.
    pub at_least: f64,
    /// What they allow.
    pub at_most: f64,
}

impl Level {
    /// Absent while too few of the samples agree.
    pub fn of(samples: &[Sample]) -> Option<Level> {
        let is_idle = samples.iter().filter(|it| it.is_idle()).count() * 4 > samples.len() * 3;
        let mut kept = Vec::from_iter(samples.iter().copied().filter(|it| it.is_idle() == is_idle));
        kept.sort_by(|a, b| a.draw_w.total_cmp(&b.draw_w));
        let usual_w = kept.get(kept.len() / 2)?.draw_w;
        kept.retain(|it| is_idle || (it.draw_w - usual_w).abs() <= OUTLIER * usual_w);
        if kept.len() < FEWEST_SAMPLES || kept.len() * 2 < samples.len() {
            return None;
        }
        Some(Level {
            is_idle,
            clock_mhz: Mean::of(&kept, |it| it.clock_mhz, 0.0).value,
            utilization: Mean::of(&kept, |it| it.utilization, 1.0),
            memory: Mean::of(&kept, |it| it.memory, 1.0),
            pipes: Mean::of(&kept, |it| it.pipes, 0.1),
            dram: Mean::of(&kept, |it| it.dram, 0.1),
            draw: Mean::of(&kept, |it| it.draw_w, 0.0),
        })
    }

    /// Memory traffic and the pipes' busy cycles count work done, so they follow the speed. The cycles in which any
    /// kernel ran only bound it from beneath, since a GPU that waits for others looks busy.
    pub fn speed_against(&self, free: &Level) -> Speed {
        let of_clock = (self.clock_mhz / free.clock_mhz).min(1.0);
        let signals = [
            (
                self.utilization,
                free.utilization,
                of_clock,
                IDLE_UTILIZATION_PCT.into(),
                false,
            ),
            (self.memory, free.memory, 1.0, LEAST_MEMORY_PCT, true),
            (self.pipes, free.pipes, of_clock, LEAST_PIPES_PCT, true),
            (self.dram, free.dram, 1.0, LEAST_MEMORY_PCT, true),
        ];
        let (mut at_least, mut at_most) = (of_clock, None::<f64>);
        for (now, base, cycles, least, counts_work) in signals {
            if base.value < least {
                continue;
            }
            let (ratio, error) = now.ratio_to(base);
            let caution = if now.is_constant { 1.0 } else { CAUTION };
            at_least = at_least.max(cycles * (ratio - caution * error));
            if counts_work {
                at_most = Some(at_most.unwrap_or(0.0).max(cycles * (ratio + 3.0 * error)));
            }
        }
        Speed {
            at_least: at_least.min(1.0),
            at_most: at_most.unwrap_or(1.0),
        }
    }

    /// Whether a lower clock can explain how this differs from the same GPU without a ceiling.
    pub fn may_be_same_work(&self, free: &Level) -> bool {
        if self.is_idle || free.is_idle {
            return self.is_idle == free.is_idle;
        }
        let of_clock = (self.clock_mhz / free.clock_mhz).min(1.0);
        let has_risen = |now: Mean, base: Mean, noise: f64| {
            now.value > base.value && base.is_unlike(now.value, noise)
        };
        self.speed_against(free).at_most > of_clock - NEW_PHASE
            && !has_risen(self.draw, free.draw, 3.0 * free.draw.spread)
            && !has_risen(self.memory, free.memory, 3.0 * free.memory.spread)
    }

    /// Under the same ceiling.
    pub fn is_like(&self, other: &Level) -> bool {
        let pairs = [
            (self.utilization, other.utilization),
            (self.memory, other.memory),
            (self.draw, other.draw),
        ];
        let differs = |(a, b): (Mean, Mean)| a.is_unlike(b.value, 2.0 * a.spread.max(b.spread));
        self.is_idle == other.is_idle && (self.is_idle || !pairs.into_iter().any(differs))
    }

    /// Whether a later sample under the same ceiling shows other work.
    pub fn is_unlike(&self, sample: &Sample) -> bool {
        if self.is_idle {
            return !sample.is_idle();
        }
        let pairs = [
            (self.utilization, sample.utilization),
            (self.memory, sample.memory),
            (self.draw, sample.draw_w),
        ];
        pairs
            .into_iter()
            .any(|(mean, value)| mean.is_unlike(value, 3.0 * mean.spread))
    }
}
