//! A job while it runs.

use libpower::steering::DemandEstimate;
use libpower::units::Watts;

use super::Phases;
use super::cluster::SimGpu;

pub(super) struct RunningGpu {
    /// Its index in the cluster.
    pub index: usize,
    pub gpu: SimGpu,
    /// How its peaks differ from the job's.
    pub factor: f32,
    pub limit: Watts,
    /// Its mean draw in this step, and in the one before.
    pub draw_w: f32,
    pub last_draw_w: f32,
}

impl RunningGpu {
    pub fn peak_w(&self, phases: &Phases) -> f32 {
        (phases.peak * self.factor).min(1.0) * self.gpu.range.max.0 as f32
    }
}

pub(super) struct RunningJob {
    pub gpus: Vec<RunningGpu>,
    pub estimate: DemandEstimate,
    pub job: usize,
    pub phases: Phases,
    pub started_s: f64,
    /// In seconds at full speed.
    pub work_s: f64,
    pub left_s: f64,
    pub speed: f64,
}
