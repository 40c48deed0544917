//! Replays a job history under a power budget, through the product's own fit and steering.
//!
//! Random numbers are seeded by the job, so every policy meets the same jobs.

mod cluster;
mod limits;
mod queue;
mod replay;
mod results;
mod running;
mod workload;

use std::fmt;

pub use cluster::SimCluster;
pub use queue::filling_time_s;
pub use replay::replay;
pub use results::Replayed;
pub use workload::{Phases, Workload};

/// The time between two steering steps, which is also the model's grain.
pub const STEP_S: f64 = 5.0;

/// One job of a history.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TraceJob {
    pub submitted_s: f64,
    /// At full power. Above zero.
    pub duration_s: f64,
    /// Above zero, and no more than the cluster has.
    pub gpus: usize,
}

/// How jobs arrive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrivals {
    /// When they were submitted. The replay lasts until all have finished.
    AsSubmitted,
    /// Whenever there is room, over and over, for this long.
    Saturated { window_s: f64 },
}

/// All that a replay needs but its policy.
#[derive(Clone, Copy, Debug)]
pub struct Scenario<'a> {
    /// In order of submission.
    pub jobs: &'a [TraceJob],
    pub cluster: &'a SimCluster,
    pub workload: &'a Workload,
    pub arrivals: Arrivals,
}

/// A way to stay within a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Strategy {
    Uncapped,
    FewerGpus,
    EqualCap,
    Fitted,
    Steered,
    Foresight,
}

impl Strategy {
    pub const ALL: [Strategy; 6] = [
        Strategy::Uncapped,
        Strategy::FewerGpus,
        Strategy::EqualCap,
        Strategy::Fitted,
        Strategy::Steered,
        Strategy::Foresight,
    ];
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Strategy::Uncapped => "uncapped",
            Strategy::FewerGpus => "fewer-gpus",
            Strategy::EqualCap => "equal-cap",
            Strategy::Fitted => "fitted",
            Strategy::Steered => "steered",
            Strategy::Foresight => "foresight",
        })
    }
}
