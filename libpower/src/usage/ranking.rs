//! Orders runs by their figures, from what reports read, so that only the first ones have to be loaded.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::{Findings, Interval, Portion, SharedGpu, WholeGpus};
use crate::allocation::NodeAllocation;
use crate::counters::Readings;
use crate::run::GroupId;
use crate::units::Timestamp;

/// The largest or the newest comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum RunOrder {
    #[default]
    Start,
    Length,
    Gpus,
    Energy,
    /// The mean power of one GPU.
    Power,
    /// The idle time of the GPUs that the run hardly used.
    Wasted,
}

#[derive(Debug, Default)]
struct Figures {
    time: Option<Interval>,
    gpus: u32,
    joules: f64,
    /// The GPU-seconds and the energy of the GPUs that were measured throughout.
    measured_s: f64,
    measured_j: f64,
    wasted_s: f64,
}

#[derive(Debug, Default)]
pub struct Ranking(HashMap<GroupId, Figures>);

impl Ranking {
    fn figures(&mut self, run: GroupId, time: Interval) -> &mut Figures {
        let figures = self.0.entry(run).or_default();
        figures.time = Some(figures.time.unwrap_or(time).joined(time));
        figures
    }

    pub fn add_whole(&mut self, run: GroupId, time: Interval, gpus: &WholeGpus) {
        let figures = self.figures(run, time);
        figures.gpus += gpus.count.unwrap_or(0);
        figures.joules += gpus.joules + gpus.partial_joules;
        figures.measured_s += f64::from(gpus.measured) * time.seconds();
        figures.measured_j += gpus.joules;
    }

    /// A shared GPU counts whole, as it does in the job's own report.
    pub fn add_shares(&mut self, run: GroupId, time: Interval, shares: &[SharedGpu]) {
        for share in shares {
            let mut gpu = WholeGpus {
                count: Some(1),
                ..WholeGpus::NONE
            };
            if let Some(Readings(first, last)) = share.1 {
                (gpu.measured, gpu.joules) = (1, last.saturating_sub(first) as f64 / 1000.0);
            }
            self.add_whole(run, time, &gpu);
        }
    }

    pub fn add_waste(&mut self, run: GroupId, time: Interval, wasted_s: f64) {
        self.figures(run, time).wasted_s += wasted_s;
    }

    pub fn add_allocation(&mut self, run: GroupId, allocation: &NodeAllocation, now: Timestamp) {
        if let Some(measured) = Portion::all_of(allocation, now).first() {
            self.add_whole(run, measured.time, &measured.whole);
            self.add_shares(run, measured.time, &measured.shares);
        }
        let (time, findings) = Findings::of(allocation, now);
        self.add_waste(run, time, findings.wasted_s);
    }

    pub fn in_order(self, order: RunOrder, only_idle: bool) -> Vec<GroupId> {
        let mut scored = Vec::new();
        for (run, figures) in self.0 {
            let time = figures.time.unwrap_or_default();
            let score = match order {
                RunOrder::Start => time.from.0 as f64,
                RunOrder::Length => time.seconds(),
                RunOrder::Gpus => figures.gpus.into(),
                RunOrder::Energy => figures.joules,
                RunOrder::Power if figures.measured_s > 0.0 => {
                    figures.measured_j / figures.measured_s
                }
                RunOrder::Power => 0.0,
                RunOrder::Wasted => figures.wasted_s,
            };
            if !only_idle || figures.wasted_s > 0.0 {
                scored.push((score, run));
            }
        }
        scored.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
        scored.into_iter().map(|(_, run)| run).collect()
    }
}
