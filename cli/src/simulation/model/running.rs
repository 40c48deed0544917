//! A job while it runs.

use libpower::steering::DemandEstimate;

use super::{Phases, SimCluster};

pub(super) struct RunningJob {
    pub gpus: Vec<usize>,
    pub estimate: DemandEstimate,
    pub job: usize,
    pub phases: Phases,
    /// By GPU: how its draw differs from the job's.
    pub factors: Vec<f32>,
    pub started_s: f64,
    /// In seconds at full speed.
    pub work_s: f64,
    pub left_s: f64,
    pub speed: f64,
}

impl RunningJob {
    pub fn unlimited_w(&self, cluster: &SimCluster) -> impl Iterator<Item = f32> {
        let max_w = cluster.range.max.0 as f32;
        (self.factors.iter()).map(move |factor| (self.phases.level * factor).min(1.0) * max_w)
    }
}
