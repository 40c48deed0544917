//! The cuts, and when each is in force. They stack, and the lowest holds.
//!
//! When the wall clock steps, nobody can tell whether it was wrong before or is wrong now. So each cut also keeps
//! the clock by which it was set or last began, and it is in force while either of the two says so. A recurring cut
//! keeps that second clock for one window only.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::tz::TimeZone;
use libpower::clock::{ClockStep, NodeTime};
use libpower::protocol::settings::{Cut, CutId, CutView};
use libpower::topology::{DomainId, Topology};
use libpower::units::Timestamp;
use serde::{Deserialize, Serialize};

use super::schedule::{self, TimeZones, Window};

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
    #[serde(skip)]
    zones: TimeZones,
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
    /// When the window that a step found open or coming ends, by the own clock of a recurring cut.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    own_until: Option<Timestamp>,
    /// Where a recurring cut's time zone stood when it was set, in case the zone's rules go missing.
    #[serde(default)]
    utc_offset_s: i32,
    /// It was in force when time last passed.
    #[serde(skip)]
    has_begun: bool,
}

/// A stretch of time for which a cut is in force.
#[derive(Clone, Debug, PartialEq)]
pub struct CutWindow {
    pub cut: CutId,
    pub domain: DomainId,
    pub limit_w: f64,
    pub from: Timestamp,
    /// Absent for a cut that lasts until it is reset.
    pub until: Option<Timestamp>,
}

impl CutEntry {
    /// The first window that has not ended at `time`.
    fn window_at(&self, zones: &TimeZones, time: Timestamp) -> Option<Window> {
        let (from, until) = (self.cut.from_ms, self.cut.until_ms);
        if let Some(every) = &self.cut.every {
            let zone = zones.get(&every.time_zone, self.utc_offset_s);
            return schedule::window_at(every, &zone, from, time);
        }
        if until.is_some_and(|until| until <= time) {
            return None;
        }
        Some(Window { from, until })
    }

    /// The same by the cut's own clock, in the wall clock's terms.
    fn own_window_at(&self, zones: &TimeZones, time: Timestamp) -> Option<Window> {
        let own_time = time + -self.stepped;
        if self.own_until.is_some_and(|until| until <= own_time) {
            return None;
        }
        let window = self.window_at(zones, own_time)?;
        Some(Window {
            from: window.from + self.stepped,
            until: window.until.map(|until| until + self.stepped),
        })
    }

    /// The window that is open at `time` by either clock, or else opens first.
    fn next_window(&self, zones: &TimeZones, time: Timestamp) -> Option<Window> {
        let both = [self.window_at(zones, time), self.own_window_at(zones, time)];
        let windows = both.into_iter().flatten();
        windows.min_by_key(|window| window.from.max(time))
    }

    /// The windows that reach into this time. Those that touch are joined.
    fn windows(&self, zones: &TimeZones, from: Timestamp, until: Timestamp) -> Vec<Window> {
        let mut windows: Vec<Window> = Vec::new();
        let mut time = Some(from);
        while let Some(window) = time.and_then(|time| self.next_window(zones, time))
            && window.from < until
        {
            match windows.last_mut() {
                Some(last) if Some(window.from) <= last.until => last.until = window.until,
                _ => windows.push(window),
            }
            time = window.until;
        }
        windows
    }

    /// Lets the cut's own clock go once it has nothing more to say. Returns whether anything has changed.
    fn pass_time(&mut self, zones: &TimeZones, now: Timestamp) -> bool {
        if self.stepped == ClockStep::default() {
            return self.own_until.take().is_some();
        }
        let own = self.own_window_at(zones, now);
        // What the wall clock begins runs its course, whatever that clock does next.
        let wall = self.window_at(zones, now);
        let is_begun_by_wall =
            is_open(wall, now) && (!is_open(own, now) || ends_just_before(own, wall));
        let recurs = self.cut.every.is_some();
        if is_begun_by_wall || recurs && own.is_none() {
            (self.stepped, self.own_until) = (ClockStep::default(), None);
            return true;
        }
        if recurs && self.own_until.is_none() {
            let until = own.and_then(|window| window.until);
            self.own_until = until.map(|until| until + -self.stepped);
            return true;
        }
        false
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
    fn follow_boot(&mut self, zones: &TimeZones, last: Timestamp, now: Timestamp) {
        self.cut.length_ms = None;
        if now < last {
            self.stepped += ClockStep::between(last, now);
        } else if let Some(window) = self.own_window_at(zones, last)
            && let Some(until) = window.until
            && until <= now
        {
            let resumed_at = (until - TIME_TO_SET_CLOCK).max(window.from).max(last);
            self.stepped += ClockStep::between(resumed_at, now);
        }
    }
}

/// As it does where a standby's clock is a little behind the leader's, by an amount that can only be guessed.
fn ends_just_before(own: Option<Window>, wall: Option<Window>) -> bool {
    let (Some(own), Some(wall)) = (own, wall) else {
        return false;
    };
    own.until < wall.until && wall.until <= own.until.map(|until| until + TIME_TO_SET_CLOCK)
}

fn is_open(window: Option<Window>, time: Timestamp) -> bool {
    window.is_some_and(|window| window.from <= time)
}

impl Cuts {
    pub fn is_empty(&self) -> bool {
        self.cuts.is_empty()
    }

    pub fn zones(&self) -> &TimeZones {
        &self.zones
    }

    pub fn add_zone(&mut self, name: Option<String>, zone: TimeZone) {
        self.zones.insert(name, zone);
    }

    /// The time zones that cuts name, and whose rules the server has not handed over.
    pub fn missing_zones(&self) -> BTreeSet<String> {
        let recurring = self.cuts.iter().filter_map(|it| it.cut.every.as_ref());
        let missing = recurring.filter(|every| !self.zones.has(&every.time_zone));
        missing.filter_map(|it| it.time_zone.clone()).collect()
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
        let mut utc_offset_s = 0;
        if let (Some(every), Some(clock)) = (&cut.every, &self.clock) {
            utc_offset_s = self.zones.offset_s(&every.time_zone, clock.wall);
        }
        self.cuts.push(CutEntry {
            id: self.last_cut_id,
            cut,
            stepped: ClockStep::default(),
            own_until: None,
            utc_offset_s,
            has_begun: false,
        });
        self.last_cut_id
    }

    pub fn remove(&mut self, dropped: &[CutView]) {
        self.cuts
            .retain(|entry| dropped.iter().all(|cut| cut.id != entry.id));
    }

    /// Each domain's limit at `time`.
    pub fn limits(&self, topology: &Topology, time: Timestamp) -> Vec<f64> {
        self.limits_ahead(topology, time, Duration::ZERO)
    }

    /// The same, with the cuts that start within `lead` of it.
    pub fn limits_ahead(&self, topology: &Topology, time: Timestamp, lead: Duration) -> Vec<f64> {
        let rated = topology.limits();
        let mut limits = rated.clone();
        for entry in &self.cuts {
            if is_open(entry.next_window(&self.zones, time), time + lead)
                && let Some(domain) = topology.domain_id(&entry.cut.domain)
            {
                let at = domain.index();
                limits[at] = limits[at].min(entry.cut.watts(rated[at]));
            }
        }
        limits
    }

    /// Every window of every cut that reaches into this time, by cut and then in order. They are not clipped.
    pub fn windows(
        &self,
        topology: &Topology,
        from: Timestamp,
        until: Timestamp,
    ) -> Vec<CutWindow> {
        let rated = topology.limits();
        let mut windows = Vec::new();
        for entry in &self.cuts {
            let Some(domain) = topology.domain_id(&entry.cut.domain) else {
                continue;
            };
            for window in entry.windows(&self.zones, from, until) {
                windows.push(CutWindow {
                    cut: entry.id,
                    domain,
                    limit_w: entry.cut.watts(rated[domain.index()]),
                    from: window.from,
                    until: window.until,
                });
            }
        }
        windows
    }

    /// Those in force come first, the lowest of each domain before the others. The rest follow as they start.
    pub fn views(&self, topology: &Topology, now: Timestamp) -> Vec<CutView> {
        let (rated, limits) = (topology.limits(), self.limits(topology, now));
        let mut views = Vec::new();
        for entry in &self.cuts {
            if let Some(domain) = topology.domain_id(&entry.cut.domain)
                && let Some(window) = entry.next_window(&self.zones, now)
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
                entry.follow_boot(&self.zones, last.wall, time.wall);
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
        let zones = &self.zones;
        self.cuts
            .retain(|entry| entry.cut.every.is_some() || entry.next_window(zones, now).is_some());
        let mut has_changed = self.cuts.len() < count;
        for entry in &mut self.cuts {
            has_changed |= entry.pass_time(zones, now);
            // The stored reading of the clock tells a later boot which cuts had begun, also above a lower one.
            let is_in_force = is_open(entry.next_window(zones, now), now);
            has_changed |= is_in_force && !entry.has_begun;
            entry.has_begun = is_in_force;
        }
        has_changed
    }
}
