//! Counters and means of values that are constant between changes.

use serde::{Deserialize, Serialize};

const WINDOW_US: u64 = 1_000_000;
/// More would outgrow a GPU's page.
const MAX_STEPS: usize = 16;

/// The same in every process, and unmoved by a step of the wall clock.
pub fn clock_us() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// Grows by its rate every microsecond.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Counter {
    total: u64,
    rate: u32,
    since_us: u64,
}

impl Counter {
    pub fn at(&self, now_us: u64) -> u64 {
        self.total + u64::from(self.rate) * now_us.saturating_sub(self.since_us)
    }

    pub fn set_rate(&mut self, rate: u32, now_us: u64) {
        (self.total, self.rate, self.since_us) = (self.at(now_us), rate, now_us);
    }

    fn restart(&mut self, total: u64) {
        (self.total, self.since_us) = (total, clock_us());
    }
}

/// The draw of a GPU or a module, its last second, and its energy.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sensor {
    energy_nj: Counter,
    /// When each draw began, oldest first. The first reaches back for ever.
    steps: Vec<(u64, u32)>,
}

impl Sensor {
    /// A new one has been running for a while, so that a reset of its counter shows.
    pub fn new() -> Self {
        let mut energy_nj = Counter::default();
        energy_nj.restart(5_000_000 * 1_000_000_000);
        Self {
            energy_nj,
            steps: Vec::new(),
        }
    }

    pub fn draw_mw(&self) -> u32 {
        self.energy_nj.rate
    }

    pub fn energy_mj(&self, now_us: u64) -> u64 {
        self.energy_nj.at(now_us) / 1_000_000
    }

    /// Over the last second.
    pub fn mean_mw(&self) -> u32 {
        let now_us = clock_us();
        self.mean_between(now_us.saturating_sub(WINDOW_US), now_us)
    }

    pub fn reset_energy(&mut self) {
        self.energy_nj.restart(0);
    }

    pub fn set_draw(&mut self, draw_mw: u32, now_us: u64) {
        if draw_mw == self.draw_mw() {
            return;
        }
        self.energy_nj.set_rate(draw_mw, now_us);
        let start_us = if self.steps.is_empty() { 0 } else { now_us };
        self.steps.push((start_us, draw_mw));
        while self.steps.len() > 1 && self.steps[1].0 + WINDOW_US <= now_us {
            self.steps.remove(0);
        }
        if self.steps.len() > MAX_STEPS {
            self.merge_shortest_steps();
        }
    }

    fn mean_between(&self, from_us: u64, to_us: u64) -> u32 {
        let (mut energy_nj, mut end_us) = (0, to_us);
        for &(start_us, draw_mw) in self.steps.iter().rev() {
            let start_us = start_us.max(from_us).min(end_us);
            energy_nj += u64::from(draw_mw) * (end_us - start_us);
            end_us = start_us;
        }
        (energy_nj / to_us.saturating_sub(from_us).max(1)) as u32
    }

    /// Replaces two neighbours by their mean. The present step is never one of them.
    fn merge_shortest_steps(&mut self) {
        let length_us = |at: &usize| self.steps[at + 2].0.saturating_sub(self.steps[*at].0);
        if let Some(at) = (0..self.steps.len() - 2).min_by_key(length_us) {
            self.steps[at].1 = self.mean_between(self.steps[at].0, self.steps[at + 2].0);
            self.steps.remove(at + 1);
        }
    }
}
