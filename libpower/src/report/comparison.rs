//! What a profile, a bundle or a cap did, judged by runs of the same name on the same GPUs with and without it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::RunReport;
use crate::allocation::{Cause, NodeAllocation};
use crate::profile::ProfileId;
use crate::rules::{MAX_P, MAX_Q};
use crate::run::Run;
use crate::units::{JobId, Joules, Timestamp};
use crate::usage::{Findings, Label, Tariffs};

/// Slurm gives these names to jobs that have none, so they say nothing of the work.
const PLACEHOLDERS: [&str; 5] = ["wrap", "sbatch", "interactive", "no-shell", "bash"];

/// The medians of some runs, so that one odd run does not count for much.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MeasuredRuns {
    pub runs: usize,
    pub length_s: f64,
    pub energy_kwh: f64,
    /// Of one GPU.
    pub mean_power_w: f64,
}

/// It assumes that runs of one name do the same work.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Effect {
    pub energy_saved_pct: f64,
    pub slowdown_pct: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Comparison {
    pub name: String,
    pub model: String,
    pub gpus: usize,
    pub setting: String,
    pub measured_with: MeasuredRuns,
    /// These two are absent where no such job ran without a setting.
    pub measured_without: Option<MeasuredRuns>,
    pub estimated: Option<Effect>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ComparisonReport {
    pub comparisons: Vec<Comparison>,
    pub notices: Vec<String>,
}

impl Label {
    /// Its profiles, bundle and cap in words. It is empty for a run at the GPUs' full power.
    pub fn setting(&self) -> String {
        let mut parts = Vec::new();
        if !self.profiles.is_empty() {
            parts.push(self.profiles.to_string());
        }
        let is_implied = self.bundle == MAX_Q && self.profiles.contains(ProfileId::MAX_Q);
        if !self.bundle.is_empty() && self.bundle != MAX_P && !is_implied {
            parts.push(format!("bundle {}", self.bundle));
        }
        parts.extend(self.cap.map(|cap| format!("cap {cap}")));
        parts.extend(self.slowdown.map(|bound| format!("slowdown {bound}")));
        parts.join(", ")
    }
}

/// The job's name, the GPUs' model and their number.
type Work = (String, String, usize);

impl ComparisonReport {
    /// The runs' timelines must be whole.
    pub fn of(runs: Vec<(Run, Vec<NodeAllocation>)>) -> ComparisonReport {
        let mut by_work = BTreeMap::<Work, BTreeMap<String, Vec<MeasuredRuns>>>::new();
        let requeued = requeued_jobs(&runs);
        for (run, allocations) in runs {
            if !requeued.contains(&run.job.id)
                && let Some((work, setting, figures)) = comparable(run, allocations)
            {
                by_work
                    .entry(work)
                    .or_default()
                    .entry(setting)
                    .or_default()
                    .push(figures);
            }
        }
        let mut comparisons = Vec::new();
        for ((name, model, gpus), mut by_setting) in by_work {
            let without = by_setting.remove("").map(|runs| medians(&runs));
            for (setting, runs) in by_setting {
                let with = medians(&runs);
                comparisons.push(Comparison {
                    name: name.clone(),
                    model: model.clone(),
                    gpus,
                    setting,
                    measured_with: with,
                    measured_without: without,
                    estimated: without.map(|without| Effect {
                        energy_saved_pct: 100.0 * (1.0 - with.energy_kwh / without.energy_kwh),
                        slowdown_pct: 100.0 * (with.length_s / without.length_s - 1.0),
                    }),
                });
            }
        }
        ComparisonReport {
            comparisons,
            notices: Vec::new(),
        }
    }
}

/// The jobs that ran more than once. Each of their runs may have done only a part of the work.
fn requeued_jobs(runs: &[(Run, Vec<NodeAllocation>)]) -> BTreeSet<JobId> {
    let mut first_seen = BTreeMap::new();
    let mut requeued = BTreeSet::new();
    for (run, _) in runs.iter().filter(|(run, _)| run.refusal.is_none()) {
        let job = &run.job;
        if *first_seen.entry(job.id).or_insert(job.restart_count) != job.restart_count {
            requeued.insert(job.id);
        }
    }
    requeued
}

/// Only a run that had one setting from start to end, and all the power for it, shows what that setting does.
fn comparable(run: Run, allocations: Vec<NodeAllocation>) -> Option<(Work, String, MeasuredRuns)> {
    let label = Label::of(&run);
    let mut labels = Vec::from_iter(allocations.iter().map(|allocation| label.on(allocation)));
    labels.dedup_by_key(|label| (label.model.clone(), label.profiles));
    let [label] = &labels[..] else { return None };
    let mut setting = label.setting();
    for limit in imposed_limits(&run, &allocations) {
        let comma = if setting.is_empty() { "" } else { ", " };
        setting += &format!("{comma}{limit}");
    }
    if run.has_failed
        || run.job_policy.replacement.is_some()
        || !allocations.iter().all(|it| is_undisturbed(it, &setting))
    {
        return None;
    }
    let report = RunReport::new(run, allocations, &Tariffs::default(), Timestamp(0));
    let figures = MeasuredRuns {
        runs: 1,
        length_s: report.length_s,
        energy_kwh: Joules(report.energy_j?).kwh(),
        mean_power_w: report.mean_power_w?,
    };
    let name = report
        .name
        .filter(|name| !PLACEHOLDERS.contains(&name.as_str()))?;
    if report.slowed.is_some()
        || report.refusal.is_some()
        || figures.length_s <= 0.0
        || figures.energy_kwh <= 0.0
    {
        return None;
    }
    Some((
        (name, label.model.clone()?, report.gpus.len()),
        setting,
        figures,
    ))
}

/// The limits that a run had without asking for them. With one, it is no baseline.
fn imposed_limits(run: &Run, allocations: &[NodeAllocation]) -> BTreeSet<String> {
    let gpus = allocations.iter().flat_map(|allocation| &allocation.gpus);
    let periods = gpus.flat_map(|gpu| &gpu.timeline);
    let of_nodes = periods
        .filter(|period| period.cause == Cause::Preset)
        .filter_map(|period| Some(format!("node's limit {}", period.limit?)));
    let of_pool = run.job_policy.rules.max_cap;
    of_nodes
        .chain(of_pool.map(|cap| format!("pool's cap {cap}")))
        .collect()
}

fn is_undisturbed(allocation: &NodeAllocation, setting: &str) -> bool {
    let mut periods = allocation.gpus.iter().flat_map(|gpu| &gpu.timeline);
    let is_disturbed = periods.any(|period| {
        let was_not_set = matches!(
            period.cause,
            Cause::Observed { .. } | Cause::Paused | Cause::Maintenance
        );
        period.step.is_some() || was_not_set && !setting.is_empty()
    });
    !is_disturbed
        && !allocation.is_open()
        && !allocation.settings_withdrawn
        && allocation.gpus.iter().all(|gpu| !gpu.shared)
        && Findings::of(allocation, allocation.started).1.wasted_s == 0.0
}

fn medians(runs: &[MeasuredRuns]) -> MeasuredRuns {
    let median = |figure: fn(&MeasuredRuns) -> f64| {
        let mut values = Vec::from_iter(runs.iter().map(figure));
        values.sort_by(f64::total_cmp);
        values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
    };
    MeasuredRuns {
        runs: runs.len(),
        length_s: median(|run| run.length_s),
        energy_kwh: median(|run| run.energy_kwh),
        mean_power_w: median(|run| run.mean_power_w),
    }
}
