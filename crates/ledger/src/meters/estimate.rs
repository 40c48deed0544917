//! How much load one meter shows that the model does not know.
//!
//! A meter lags. Just after the GPUs' draw has fallen, it seems to show more unknown load, and lowering them for
//! that would feed on itself. So watts are taken only for what a reading shows above the highest draw that it may
//! stem from. They go back only for as much as a whole run of readings has shown less.

use std::collections::VecDeque;

/// A reading may be this many rounds older than the round in which its value first came.
const LAG: usize = 4;
/// A value that repeats, as between two scrapes, is taken to be no older than this many rounds.
const OLDEST: usize = 24;
/// Watts start to go back once this many readings in a row have shown less.
const PEAK_KEPT: usize = 12;
/// They go back in this many steps.
const STEPS_BACK: f64 = 20.0;
/// A meter has stuck if it repeats this often, although the model has moved by more than `MOVED` of its value.
const STUCK_AFTER: usize = 60;
const MOVED: f64 = 0.05;

#[derive(Clone, Debug, Default)]
pub struct Estimate {
    /// Both have the newest first. Each reading comes with the highest model that it may stem from.
    readings: VecDeque<(f64, f64)>,
    models: VecDeque<f64>,
    /// How often the newest value has come again, and the model once that had caught up with it.
    repeats: usize,
    first_model: f64,
    /// What the latest readings show above the recent draw.
    gaps: VecDeque<f64>,
    step_back: f64,
}

fn push<T>(history: &mut VecDeque<T>, value: T, length: usize) {
    history.push_front(value);
    history.truncate(length);
}

impl Estimate {
    /// Call it in every round, also where the meter fails.
    pub fn note_model(&mut self, model: f64) {
        push(&mut self.models, model, OLDEST + LAG + 1);
        // A meter may also be ahead of the agents' reports.
        for (_, highest) in &mut self.readings {
            *highest = highest.max(model);
        }
    }

    /// Returns whether the meter has stuck, in which case the reading must not be used.
    pub fn note_reading(&mut self, reading: f64) -> bool {
        let model = self.models.front().copied().unwrap_or_default();
        if self
            .readings
            .front()
            .is_some_and(|(last, _)| *last == reading)
        {
            self.repeats += 1;
        } else {
            self.repeats = 0;
        }
        // Either of the meter and the agents' reports may show a change first.
        if self.repeats <= LAG {
            self.first_model = model;
        }
        let shown_by_now = self.models.get(LAG + 1).copied().unwrap_or(model);
        let highest = self.highest_model(self.repeats.min(OLDEST) + LAG);
        push(&mut self.readings, (reading, highest), 3);
        self.repeats >= STUCK_AFTER && (shown_by_now - self.first_model).abs() > MOVED * reading
    }

    /// After a gap, it takes a whole new run of readings before any watts go back.
    pub fn note_gap(&mut self) {
        self.gaps.clear();
    }

    /// The unknown load after the newest reading. `held` is the one so far, and `noise` is too little to act on.
    pub fn next(&mut self, held: f64, noise: f64) -> f64 {
        let mut bounds = Vec::from_iter(self.readings.iter().map(|(read, model)| read - model));
        bounds.sort_by(f64::total_cmp);
        // The median passes over one spike.
        let [_, bound, _] = bounds[..] else {
            return held;
        };
        let gap = self.readings[0].0 - self.highest_model(LAG);
        push(&mut self.gaps, gap.max(bound).ceil(), PEAK_KEPT);
        if bound > held.max(noise) {
            self.step_back = 0.0;
            return bound.ceil();
        }
        let peak = self.gaps.iter().copied().fold(0.0, f64::max);
        let peak = if peak > noise { peak } else { 0.0 };
        if self.gaps.len() < PEAK_KEPT || peak > 0.0 && held - peak <= noise {
            return held;
        }
        self.step_down(held, noise).max(peak)
    }

    fn highest_model(&self, rounds_back: usize) -> f64 {
        let models = self.models.iter().take(rounds_back + 1);
        models.copied().fold(0.0, f64::max)
    }

    /// One step of giving watts back.
    pub fn step_down(&mut self, held: f64, noise: f64) -> f64 {
        self.step_back = self.step_back.max(held / STEPS_BACK).max(noise).ceil();
        (held - self.step_back).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: f64 = 10_000.0;

    /// The unknown load that is held in each round. The GPUs draw `busy` of what is left to them, and the meter
    /// is `lag` rounds late and changes only every `scrape` rounds.
    fn play(
        (lag, scrape): (usize, usize),
        unknown: impl Fn(usize) -> f64,
        busy: impl Fn(usize) -> f64,
    ) -> Vec<f64> {
        let (mut estimate, mut held) = (Estimate::default(), vec![0.0]);
        let mut truths = Vec::new();
        for round in 0..200 {
            let model = (LIMIT - held[round]) * busy(round);
            truths.push(model + unknown(round) + (round % 7) as f64);
            estimate.note_model(model);
            assert!(!estimate.note_reading(truths[(round / scrape * scrape).saturating_sub(lag)]));
            held.push(estimate.next(held[round], 50.0));
        }
        held
    }

    const METERS: [(usize, usize); 5] = [(0, 1), (3, 1), (1, 3), (2, 6), (2, 12)];

    #[test]
    fn a_load_comes_off_at_once_never_swings_and_goes_back_slowly() {
        for meter @ (lag, scrape) in METERS {
            let unknown = |round| {
                if (20..100).contains(&round) {
                    2000.0
                } else {
                    0.0
                }
            };
            let held = play(meter, unknown, |_| 1.0);
            let settled = &held[20 + lag + scrape + 1..100 + PEAK_KEPT];
            assert!(
                settled.iter().all(|it| (2000.0..2007.0).contains(it)),
                "{meter:?}: {held:?}"
            );
            assert!(
                held[100..]
                    .windows(2)
                    .all(|it| (-7.0..=101.0).contains(&(it[0] - it[1])))
            );
            assert_eq!(held[150], 0.0);
        }
    }

    #[test]
    fn jobs_that_come_and_go_are_no_unknown_load() {
        for meter in METERS {
            let held = play(meter, |_| 0.0, |round| [1.0, 0.2][round / 15 % 2]);
            assert!(held.iter().all(|it| *it == 0.0), "{meter:?}: {held:?}");
        }
    }

    #[test]
    fn a_load_is_found_beside_bursty_jobs() {
        let held = play(
            (1, 1),
            |_| 1000.0,
            |round| [1.0, 1.0, 0.3, 1.0, 0.3][round % 5],
        );
        assert!(
            held[10..].iter().all(|it| (1000.0..1007.0).contains(it)),
            "{held:?}"
        );
    }

    #[test]
    fn one_spike_takes_nothing() {
        let held = play(
            (0, 1),
            |round| if round == 30 { 3000.0 } else { 0.0 },
            |_| 1.0,
        );
        assert!(held.iter().all(|it| *it == 0.0));
    }

    #[test]
    fn a_value_that_ignores_the_gpus_has_stuck() {
        let mut estimate = Estimate::default();
        let stuck = (0..100).map(|round| {
            estimate.note_model(if round < 80 { 900.0 } else { 500.0 });
            estimate.note_reading(1000.0)
        });
        let first = Vec::from_iter(stuck).iter().position(|it| *it);
        assert_eq!(first, Some(80 + LAG + 1));
    }

    #[test]
    fn a_steady_value_has_not_stuck_whether_it_leads_or_follows_the_model() {
        for meter_moves_at in 80 - LAG..=80 + LAG {
            let mut estimate = Estimate::default();
            let load = |round, moves_at| if round < moves_at { 900.0 } else { 500.0 };
            for round in 0..200 {
                estimate.note_model(load(round, 80));
                let has_stuck = estimate.note_reading(load(round, meter_moves_at));
                assert!(!has_stuck, "moved at {meter_moves_at}, stuck at {round}");
            }
        }
    }
}
