//! A report's rows, and the sums behind them.

use serde::{Deserialize, Serialize};

use super::{Bill, BillTerms, Grouping, Interval, Tariffs};
use crate::units::{Joules, Timestamp};

pub(crate) const HOUR_S: f64 = 3600.0;
/// The part of the idle time that may be unmeasured without a remark. The last few seconds always are.
const IDLE_TOLERANCE: f64 = 0.001;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct UsageReport {
    pub by: Grouping,
    pub then_by: Option<Grouping>,
    pub since_ms: Timestamp,
    pub until_ms: Timestamp,
    pub rows: Vec<Row>,
    /// In a report by account alone: each account that has sub-accounts among the rows, with their figures added to its own.
    pub parents: Vec<Row>,
    /// Of all jobs, without `idle`.
    pub total: Row,
    /// The GPUs that no job held. Absent from a report of one user or account.
    pub idle: Option<Row>,
    #[serde(flatten)]
    pub terms: BillTerms,
    pub notices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Row {
    /// Absent for the jobs that have no account, pool, profile or node.
    pub name: Option<String>,
    /// Its name under the second key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub second_name: Option<String>,
    /// The account above it among `parents`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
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
    /// These two are absent where no tariff gave a rate.
    pub cost: Option<f64>,
    pub co2_kg: Option<f64>,
    /// False where `cost` and `co2_kg` lack some energy, because it was not measured or had no rate.
    pub bill_complete: bool,
    /// The share of the nodes' base load that `cost` and `co2_kg` include. It is not measured.
    pub base_load_kwh: f64,
    /// The idle time of GPUs that jobs held and hardly used. Absent unless it was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wasted_gpu_hours: Option<f64>,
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
    pub wasted_s: f64,
    pub bill: Bill,
}

impl Sums {
    pub fn add(&mut self, other: &Sums) {
        self.gpu_s += other.gpu_s;
        self.measured_s += other.measured_s;
        self.joules += other.joules;
        self.partial_joules += other.partial_joules;
        self.lacks_energy |= other.lacks_energy;
        self.timed_s += other.timed_s;
        self.throttled_s += other.throttled_s;
        self.lacks_throttled |= other.lacks_throttled;
        self.wasted_s += other.wasted_s;
        self.bill.add(&other.bill);
    }

    /// A part of these sums, with its bill. That part was used during `time`.
    pub fn billed(
        &self,
        part: f64,
        time: Interval,
        base_load_w: Option<f64>,
        tariffs: &Tariffs,
    ) -> Sums {
        let (gpu_s, joules, partial_joules) = (
            self.gpu_s * part,
            self.joules * part,
            self.partial_joules * part,
        );
        let base_load_j = if gpu_s > 0.0 {
            base_load_w.map(|watts| watts * gpu_s)
        } else {
            Some(0.0)
        };
        Sums {
            gpu_s,
            measured_s: self.measured_s * part,
            joules,
            partial_joules,
            timed_s: self.timed_s * part,
            throttled_s: self.throttled_s * part,
            bill: tariffs.bill(time, joules + partial_joules, base_load_j),
            ..*self
        }
    }

    /// It has no names yet.
    pub fn row(&self, jobs: u64) -> Row {
        let joules = self.joules + self.partial_joules;
        let mut row = Row {
            name: None,
            second_name: None,
            parent: None,
            jobs,
            gpu_hours: self.gpu_s / HOUR_S,
            energy_kwh: None,
            energy_complete: !self.lacks_energy,
            unmeasured_gpu_hours: (self.gpu_s - self.measured_s).max(0.0) / HOUR_S,
            mean_power_w: None,
            throttled_hours: None,
            throttled_complete: !self.lacks_throttled,
            cost: None,
            co2_kg: None,
            bill_complete: !self.lacks_energy && self.bill.is_complete(),
            base_load_kwh: Joules(self.bill.base_load_j).kwh(),
            wasted_gpu_hours: Some(self.wasted_s / HOUR_S),
        };
        if !self.lacks_energy || self.measured_s > 0.0 || joules > 0.0 {
            row.energy_kwh = Some(Joules(joules).kwh());
            row.cost = self.bill.cost.value();
            row.co2_kg = self.bill.co2_kg.value();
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
        Row {
            wasted_gpu_hours: None,
            ..sums.row(0)
        }
    }
}
