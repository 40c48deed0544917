//! When each cut must be in force, in true time.
//!
//! A cut begins when the server's clock, or the clock as it was when the cut was set, is within its times. From
//! then on it runs its course, whatever the clock does. After trouble with the clock it may also hold for longer.

use std::time::Duration;

use ledger::{Ledger, views};
use libpower::protocol::settings::{Cut, CutId};
use libpower::units::Timestamp;

use crate::clock::Clock;
use crate::site::PerDomain;

pub const DAY: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Waiting,
    /// Until this true time.
    Running(Option<Timestamp>),
    Over,
}

#[derive(Clone, Debug, PartialEq)]
struct Ordered {
    id: CutId,
    domain: usize,
    percent: u32,
    /// Its present or next window, as the admin gave it.
    from: Timestamp,
    until: Option<Timestamp>,
    stage: Stage,
    set_by: Clock,
    /// Whether that clock still counts, which it does for one window and while the machine keeps its time.
    keeps_own_clock: bool,
    is_daily: bool,
}

impl Ordered {
    fn follow(&mut self, clock: &Clock, now: Timestamp) {
        self.keeps_own_clock &= self.set_by.hidden_steps == clock.hidden_steps;
        let own = if self.keeps_own_clock {
            &self.set_by
        } else {
            clock
        };
        let has_ended = |it: &&Clock| self.until.is_some_and(|until| until <= it.wall(now));
        let is_over = match self.stage {
            Stage::Waiting => {
                let mut unended = [own, clock].into_iter().filter(|it| !has_ended(it));
                if let Some(begun) = unended.find(|it| self.from <= it.wall(now)) {
                    self.stage = Stage::Running(self.until.map(|until| begun.true_time(until)));
                }
                has_ended(&own) && has_ended(&clock)
            }
            Stage::Running(until) => until.is_some_and(|until| until <= now),
            Stage::Over => false,
        };
        if is_over && self.is_daily {
            self.from = self.from + DAY;
            self.until = self.until.map(|until| until + DAY);
            (self.stage, self.keeps_own_clock) = (Stage::Waiting, false);
            self.follow(clock, now);
        } else if is_over {
            self.stage = Stage::Over;
        }
    }

    fn is_running(&self) -> bool {
        matches!(self.stage, Stage::Running(_))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cuts(Vec<Ordered>);

impl Cuts {
    /// A daily cut's `from_ms` is the start of its first window.
    pub fn add(&mut self, id: CutId, domain: usize, percent: u32, cut: &Cut, by: &Clock) {
        let length = cut.length_ms.or(cut.every.as_ref().map(|it| it.length_ms));
        let by_length = length.map(|it| Timestamp(cut.from_ms.0 + it));
        self.0.push(Ordered {
            id,
            domain,
            percent,
            from: cut.from_ms,
            until: cut.until_ms.or(by_length),
            stage: Stage::Waiting,
            set_by: *by,
            keeps_own_clock: true,
            is_daily: cut.every.is_some(),
        });
    }

    pub fn reset(&mut self, domain: usize, only: Option<CutId>) {
        self.0
            .retain(|cut| cut.domain != domain || only.is_some_and(|id| id != cut.id));
    }

    pub fn ids(&self, domain: usize) -> Vec<CutId> {
        let own = self.0.iter().filter(|cut| cut.domain == domain);
        own.map(|cut| cut.id).collect()
    }

    /// A domain with a cut that only a command ends.
    pub fn lasting_domain(&self) -> Option<usize> {
        Some(self.0.iter().find(|cut| cut.until.is_none())?.domain)
    }

    pub fn has_timed(&self) -> bool {
        let mut timed = self.0.iter().filter(|cut| cut.until.is_some());
        timed.any(|cut| cut.stage != Stage::Over)
    }

    pub fn follow(&mut self, clock: &Clock, now: Timestamp) {
        self.0.iter_mut().for_each(|cut| cut.follow(clock, now));
    }

    /// Nothing tells a standby that its clock is a little ahead of the leader's, so it ends cuts that much earlier.
    pub fn excuse_skew(&mut self, ahead_ms: u64) {
        for cut in &mut self.0 {
            if let Stage::Running(Some(until)) = &mut cut.stage {
                until.0 -= ahead_ms;
            }
        }
    }

    /// A backup has no word of the clock's later steps.
    pub fn excuse_steps(&mut self, clock: &Clock) {
        for cut in &mut self.0 {
            if cut.set_by.steps != clock.steps && cut.stage != Stage::Running(None) {
                cut.stage = Stage::Over;
            }
        }
    }

    fn limits(&self, rated: PerDomain, counts: impl Fn(&Ordered) -> bool) -> PerDomain {
        let mut limits = rated;
        for cut in self.0.iter().filter(|cut| counts(cut)) {
            let watts = rated[cut.domain] * f64::from(cut.percent) / 100.0;
            limits[cut.domain] = limits[cut.domain].min(watts);
        }
        limits
    }

    pub fn highest_limits(&self, rated: PerDomain) -> PerDomain {
        self.limits(rated, Ordered::is_running)
    }

    pub fn lowest_limits(&self, rated: PerDomain, clock: &Clock) -> PerDomain {
        self.limits(rated, |cut| cut.is_running() || cut.set_by != *clock)
    }

    /// Also a cut that lies above another, or is yet to come, is still there.
    pub fn check_listed(&self, ledger: &Ledger, wall: Timestamp, rule: &str) {
        let listed = views::cuts(ledger, None, wall).unwrap();
        for cut in self.0.iter().filter(|cut| cut.stage != Stage::Over) {
            let mut own = listed.iter().filter(|it| it.id == cut.id);
            assert!(
                own.any(|it| it.in_force || !cut.is_running()),
                "rule 8: a cut has ended early: {cut:?} is not among {listed:?}"
            );
        }
        for view in listed {
            let is_ordered = self.0.iter().any(|cut| cut.id == view.id);
            assert!(is_ordered, "{rule}: nobody has ordered {view:?}");
        }
    }
}
