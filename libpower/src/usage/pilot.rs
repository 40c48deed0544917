//! What a pilot in observe mode has shown: the peaks that were measured, and what a budget would have done.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::report::HOUR_S;
use super::{Findings, Interval};
use crate::job::JobName;
use crate::run::{GroupId, Run};
use crate::units::{Joules, Timestamp};

/// The report names this many jobs, and counts all.
const MOST_JOBS: usize = 1000;

/// The samples of one domain's draw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Peak {
    /// Absent for the sum of all GPUs, without their nodes' base load.
    pub domain: Option<String>,
    /// The GPUs' measured draw, and for a domain its nodes' base load as the topology gives it.
    pub peak_w: f64,
    pub peak_ms: Timestamp,
    /// The limit at that time.
    pub limit_w: Option<f64>,
    pub over_limit_s: f64,
    /// The time that the samples cover. An inner domain is sampled only while it is over its limit.
    pub sampled_s: f64,
    /// The part of that time in which some GPUs gave no draw, so that the figures are lower bounds.
    #[serde(default)]
    pub partial_s: f64,
}

impl Peak {
    pub fn add(&mut self, other: &Peak) {
        if other.peak_w > self.peak_w {
            (self.peak_w, self.peak_ms, self.limit_w) =
                (other.peak_w, other.peak_ms, other.limit_w);
        }
        self.over_limit_s += other.over_limit_s;
        self.sampled_s += other.sampled_s;
        self.partial_s += other.partial_s;
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PilotMeasured {
    pub peaks: Vec<Peak>,
    /// The runs that had GPUs in observe mode, and those GPUs' time.
    pub jobs: u64,
    pub gpu_hours: f64,
}

/// It assumes that the jobs would have drawn the same, and run at the same times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PilotEstimated {
    /// The runs whose limits would have been beneath their targets, and for how long.
    pub throttled_jobs: u64,
    pub throttled_gpu_hours: f64,
    /// Those of them that drew more than those limits, for how long, and the energy above them.
    pub slowed_jobs: u64,
    pub slowed_gpu_hours: f64,
    pub excess_kwh: f64,
    /// The throttled runs, those with the most energy above their limits first.
    pub jobs: Vec<PilotJob>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PilotJob {
    pub job: JobName,
    pub name: Option<String>,
    pub user: String,
    pub account: Option<String>,
    pub throttled_gpu_hours: f64,
    pub slowed_gpu_hours: f64,
    pub excess_kwh: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PilotReport {
    pub since_ms: Timestamp,
    pub until_ms: Timestamp,
    pub measured: PilotMeasured,
    /// Absent where no job ran in observe mode, or no budget was set.
    pub estimated: Option<PilotEstimated>,
}

/// A report in the making.
#[derive(Debug)]
pub struct Pilot {
    window: Interval,
    peaks: Vec<Peak>,
    runs: HashMap<GroupId, Findings>,
}

impl Pilot {
    pub fn new(window: Interval) -> Pilot {
        Pilot {
            window,
            peaks: Vec::new(),
            runs: HashMap::new(),
        }
    }

    pub fn window(&self) -> Interval {
        self.window
    }

    pub fn add_peak(&mut self, new: Peak) {
        match self.peaks.iter_mut().find(|peak| peak.domain == new.domain) {
            Some(peak) => peak.add(&new),
            None => self.peaks.push(new),
        }
    }

    pub fn add(&mut self, run: GroupId, time: Interval, findings: &Findings) {
        if let Some(part) = time.part_in(self.window)
            && findings.observed_s > 0.0
        {
            self.runs.entry(run).or_default().add(findings, part);
        }
    }

    pub fn finish<E>(
        mut self,
        load: impl Fn(GroupId) -> Result<Option<Run>, E>,
    ) -> Result<PilotReport, E> {
        let mut total = Findings::default();
        for findings in self.runs.values() {
            total.add(findings, 1.0);
        }
        let mut throttled = Vec::from_iter(self.runs.iter().filter(|(_, it)| it.beneath_s > 0.0));
        throttled.sort_by(|(_, a), (_, b)| {
            b.over_j
                .total_cmp(&a.over_j)
                .then(b.beneath_s.total_cmp(&a.beneath_s))
        });
        let mut jobs = Vec::new();
        for (id, findings) in throttled.iter().take(MOST_JOBS) {
            let Some(run) = load(**id)? else { continue };
            jobs.push(PilotJob {
                job: run.name(),
                name: run.title,
                user: run.job.user,
                account: run.job.account,
                throttled_gpu_hours: findings.beneath_s / HOUR_S,
                slowed_gpu_hours: findings.over_s / HOUR_S,
                excess_kwh: Joules(findings.over_j).kwh(),
            });
        }
        let estimated = PilotEstimated {
            throttled_jobs: throttled.len() as u64,
            throttled_gpu_hours: total.beneath_s / HOUR_S,
            slowed_jobs: throttled.iter().filter(|(_, it)| it.over_s > 0.0).count() as u64,
            slowed_gpu_hours: total.over_s / HOUR_S,
            excess_kwh: Joules(total.over_j).kwh(),
            jobs,
        };
        let had_budget = !throttled.is_empty() || self.peaks.iter().any(|it| it.domain.is_some());
        self.peaks.sort_by(|a, b| a.domain.cmp(&b.domain));
        Ok(PilotReport {
            since_ms: self.window.from,
            until_ms: self.window.until,
            estimated: (had_budget && !self.runs.is_empty()).then_some(estimated),
            measured: PilotMeasured {
                peaks: self.peaks,
                jobs: self.runs.len() as u64,
                gpu_hours: total.observed_s / HOUR_S,
            },
        })
    }
}
