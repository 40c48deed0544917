//! Counts what has happened, which shows that the games have reached what the checks are about.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    Raise,
    OfflineRaise,
    KillBetweenWrites,
    StepWithSteeringLoans,
    AcknowledgedChange,
    RefusedChange,
    StrictUndo,
    RestartWithOpenUndo,
    ClockStepDuringCut,
    TopologySlip,
    FailedCommit,
    FreshDatabase,
    DeferredFit,
    BootInOutage,
    SilentReboot,
    BurnIn,
    Failover,
    SuspendedGpuAtRest,
    ThrottledGpuAtRest,
    StarvedGpuAtRest,
}

/// How often each must happen in ten games.
const LEAST: [(Event, usize); 20] = [
    (Event::Raise, 200),
    (Event::OfflineRaise, 10),
    (Event::KillBetweenWrites, 10),
    (Event::StepWithSteeringLoans, 100),
    (Event::AcknowledgedChange, 200),
    (Event::RefusedChange, 50),
    (Event::StrictUndo, 2),
    (Event::RestartWithOpenUndo, 1),
    (Event::ClockStepDuringCut, 2),
    (Event::TopologySlip, 5),
    (Event::FailedCommit, 5),
    (Event::FreshDatabase, 2),
    (Event::DeferredFit, 200),
    (Event::BootInOutage, 5),
    (Event::SilentReboot, 1),
    (Event::BurnIn, 2),
    (Event::Failover, 5),
    (Event::SuspendedGpuAtRest, 2),
    (Event::ThrottledGpuAtRest, 10),
    (Event::StarvedGpuAtRest, 2),
];

#[derive(Debug, Default)]
pub struct Tally(BTreeMap<Event, usize>);

impl Tally {
    pub fn add(&mut self, event: Event, times: usize) {
        *self.0.entry(event).or_default() += times;
    }

    pub fn note(&mut self, event: Event) {
        self.add(event, 1);
    }

    pub fn merge(&mut self, other: Tally) {
        for (event, times) in other.0 {
            self.add(event, times);
        }
    }

    pub fn check_eventful(&self, games: usize) {
        for (event, least) in LEAST {
            let times = self.0.get(&event).copied().unwrap_or_default();
            assert!(times >= least * games / 10, "too few of {event:?}: {times}");
        }
    }
}
