//! The cuts, and when each is in force. They stack, and the lowest holds.
//!
//! When the wall clock steps, nobody can tell whether it was wrong before or is wrong now. So each cut also keeps
//! the clock by which it was set or last began, and it is in force while either of the two says so.

#[cfg(test)]
mod tests;

use std::time::Duration;

use libpower::clock::{ClockStep, NodeTime};
use libpower::protocol::settings::{Cut, CutId, CutView};
use libpower::topology::Topology;
use libpower::units::Timestamp;
use serde::{Deserialize, Serialize};

/// A machine that has just booted gets this long to set its clock, before that clock may end a cut.
const TIME_TO_SET_CLOCK: Duration = Duration::from_secs(300);

/// The keys are a released format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cuts {
    cuts: Vec<CutEntry>,
    #[serde(default)]
    last_cut_id: CutId,
    /// The server's clocks as they were last read.
    #[serde(default)]
    clock: Option<NodeTime>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct CutEntry {
    #[serde(default)]
    id: CutId,
    #[serde(flatten)]
    cut: Cut,
    /// How far the wall clock has stepped away from the cut's own clock.
    #[serde(default)]
    stepped: ClockStep,
}

/// One stretch of time for which a cut is in force.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Window {
    from: Timestamp,
    until: Option<Timestamp>,
}

impl CutEntry {
    /// The first window that has not ended at `time`.
    fn window_at(&self, time: Timestamp) -> Option<Window> {
        let (from, until) = (self.cut.from_ms, self.cut.until_ms);
        if until.is_some_and(|until| until <= time) {
            return None;
        }
        Some(Window { from, until })
    }

    /// The same by the cut's own clock, in the wall clock's terms.
    fn own_window_at(&self, time: Timestamp) -> Option<Window> {
        let window = self.window_at(time + -self.stepped)?;
        Some(Window {
            from: window.from + self.stepped,
            until: window.until.map(|until| until + self.stepped),
        })
    }

    /// The window that is open at `time` by either clock, or else opens first.
    fn next_window(&self, time: Timestamp) -> Option<Window> {
        let both = [self.window_at(time), self.own_window_at(time)];
        let windows = both.into_iter().flatten();
        windows.min_by_key(|window| window.from.max(time))
    }

    fn is_in_force(&self, time: Timestamp) -> bool {
        is_open(self.next_window(time), time)
    }

    fn follow_step(&mut self, step: ClockStep) {
        if self.cut.length_ms.is_some() {
            // It was given a length and no time of day, so no wall clock has a say in it.
            self.cut.from_ms += step;
            self.cut.until_ms = self.cut.until_ms.map(|until| until + step);
        } else {
            self.stepped += step;
        }
    }

    /// Nothing but the wall clock tells how much time has passed since `last`.
    fn follow_boot(&mut self, last: Timestamp, now: Timestamp) {
        self.cut.length_ms = None;
        if now < last {
            self.stepped += ClockStep::between(last, now);
        } else if let Some(window) = self.own_window_at(last)
            && let Some(until) = window.until
            && until <= now
        {
            let resumed_at = (until - TIME_TO_SET_CLOCK).max(window.from).max(last);
            self.stepped += ClockStep::between(resumed_at, now);
        }
    }
}

fn is_open(window: Option<Window>, time: Timestamp) -> bool {
    window.is_some_and(|window| window.from <= time)
}

impl Cuts {
    pub fn is_empty(&self) -> bool {
        self.cuts.is_empty()
    }

    /// 0.1.0 stored its cuts without ids.
    pub fn number(&mut self) {
        for entry in self.cuts.iter_mut().filter(|it| it.id == CutId(0)) {
            self.last_cut_id.0 += 1;
            entry.id = self.last_cut_id;
        }
    }

    pub fn add(&mut self, cut: Cut) -> CutId {
        self.last_cut_id.0 += 1;
        let (id, stepped) = (self.last_cut_id, ClockStep::default());
        self.cuts.push(CutEntry { id, cut, stepped });
        id
    }

    pub fn remove(&mut self, dropped: &[CutView]) {
        self.cuts
            .retain(|entry| dropped.iter().all(|cut| cut.id != entry.id));
    }

    /// Each domain's limit at `time`.
    pub fn limits(&self, topology: &Topology, time: Timestamp) -> Vec<f64> {
        let rated = topology.limits();
        let mut limits = rated.clone();
        for entry in self.cuts.iter().filter(|entry| entry.is_in_force(time)) {
            if let Some(domain) = topology.domain_id(&entry.cut.domain) {
                let at = domain.index();
                limits[at] = limits[at].min(entry.cut.watts(rated[at]));
            }
        }
        limits
    }

    /// Those in force come first, the lowest of each domain before the others. The rest follow as they start.
    pub fn views(&self, topology: &Topology, now: Timestamp) -> Vec<CutView> {
        let (rated, limits) = (topology.limits(), self.limits(topology, now));
        let mut views = Vec::new();
        for entry in &self.cuts {
            if let Some(domain) = topology.domain_id(&entry.cut.domain)
                && let Some(window) = entry.next_window(now)
            {
                let limit_w = entry.cut.watts(rated[domain.index()]);
                let in_force = window.from <= now;
                views.push(CutView {
                    id: entry.id,
                    cut: Cut {
                        from_ms: window.from,
                        until_ms: window.until,
                        length_ms: None,
                        ..entry.cut.clone()
                    },
                    limit_w,
                    in_force,
                    is_lowest: in_force && limit_w <= limits[domain.index()],
                });
            }
        }
        views.sort_by_key(|view| (!view.is_lowest, view.cut.from_ms.max(now), view.id));
        views
    }

    /// Takes a reading of the server's clocks. Returns the step of the wall clock since the last one, which
    /// may have been taken before a restart.
    pub fn follow_clock(&mut self, time: &NodeTime) -> Option<ClockStep> {
        let last = self.clock.replace(time.clone())?;
        if last.uptime.boot_id != time.uptime.boot_id {
            for entry in &mut self.cuts {
                entry.follow_boot(last.wall, time.wall);
            }
            return None;
        }
        let step = time.step_since(&last)?;
        for entry in &mut self.cuts {
            entry.follow_step(step);
        }
        Some(step)
    }

    /// Drops the cuts that have ended by both clocks. Returns whether there is anything new to store.
    pub fn pass_time(&mut self, now: Timestamp) -> bool {
        let count = self.cuts.len();
        self.cuts.retain(|entry| entry.next_window(now).is_some());
        let mut has_changed = self.cuts.len() < count;
        for entry in &mut self.cuts {
            // What the wall clock begins runs its course, whatever that clock does next.
            if is_open(entry.window_at(now), now) && !is_open(entry.own_window_at(now), now) {
                entry.stepped = ClockStep::default();
                has_changed = true;
            }
        }
        has_changed
    }
}
