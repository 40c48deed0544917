//! A report's rows, and the sums behind them.

use serde::{Deserialize, Serialize};

use super::Grouping;
use crate::units::Timestamp;

const HOUR_S: f64 = 3600.0;
const KWH_J: f64 = 3.6e6;
/// The part of the idle time that may be unmeasured without a remark. The last few seconds always are.
const IDLE_TOLERANCE: f64 = 0.001;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct UsageReport {
    pub by: Grouping,
    pub since_ms: Timestamp,
    pub until_ms: Timestamp,
    pub rows: Vec<Row>,
    /// Of all jobs, without `idle`.
    pub total: Row,
    /// The GPUs that no job held. Absent from one user's report.
    pub idle: Option<Row>,
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Row {
    /// Absent for the jobs that have no account, pool, profile or node.
    pub name: Option<String>,
    /// Each run of a requeued job counts.
    pub jobs: u64,
    pub gpu_hours: f64,
    /// What was measured. Absent if nothing was.
    pub energy_kwh: Option<f64>,
    pub energy_complete: bool,
    /// The part of `gpu_hours` whose energy is missing.
    pub unmeasured_gpu_hours: f64,
    /// Of one GPU, over the time that was measured.
    pub mean_power_w: Option<f64>,
    /// Summed over the GPUs. Absent if nothing was measured.
    pub throttled_hours: Option<f64>,
    pub throttled_complete: bool,
}

/// Times are in GPU-seconds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sums {
    pub gpu_s: f64,
    /// The time that `joules` covers.
    pub measured_s: f64,
    pub joules: f64,
    /// What broken measurements counted before they broke.
    pub partial_joules: f64,
    pub lacks_energy: bool,
    /// The time that `throttled_s` covers.
    pub timed_s: f64,
    pub throttled_s: f64,
    pub lacks_throttled: bool,
}

impl Sums {
    pub fn add(&mut self, other: &Sums, part: f64) {
        self.gpu_s += other.gpu_s * part;
        self.measured_s += other.measured_s * part;
        self.joules += other.joules * part;
        self.partial_joules += other.partial_joules * part;
        self.lacks_energy |= other.lacks_energy;
        self.timed_s += other.timed_s * part;
        self.throttled_s += other.throttled_s * part;
        self.lacks_throttled |= other.lacks_throttled;
    }

    pub fn row(&self, name: Option<String>, jobs: u64) -> Row {
        let joules = self.joules + self.partial_joules;
        let mut row = Row {
            name,
            jobs,
            gpu_hours: self.gpu_s / HOUR_S,
            energy_kwh: None,
            energy_complete: !self.lacks_energy,
            unmeasured_gpu_hours: (self.gpu_s - self.measured_s).max(0.0) / HOUR_S,
            mean_power_w: None,
            throttled_hours: None,
            throttled_complete: !self.lacks_throttled,
        };
        if !self.lacks_energy || self.measured_s > 0.0 || joules > 0.0 {
            row.energy_kwh = Some(joules / KWH_J);
        }
        if self.measured_s > 0.0 {
            row.mean_power_w = Some(self.joules / self.measured_s);
        }
        if !self.lacks_throttled || self.timed_s > 0.0 {
            row.throttled_hours = Some(self.throttled_s / HOUR_S);
        }
        row
    }

    /// These idle sums, out of the `unheld_s` in which no job held a GPU.
    pub fn idle_row(self, unheld_s: f64) -> Row {
        let gpu_s = unheld_s.max(self.measured_s);
        let sums = Sums {
            gpu_s,
            lacks_energy: self.measured_s == 0.0
                || gpu_s - self.measured_s > gpu_s * IDLE_TOLERANCE,
            lacks_throttled: true,
            ..self
        };
        sums.row(None, 0)
    }
}
