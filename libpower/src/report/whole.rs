//! All that one job id stands for: the runs of a requeued job, the tasks of an array, or the parts of a heterogeneous job.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use serde::Serialize;

use super::{RunReport, RunState, Saved};
use crate::hostlist::{expand, fold};
use crate::job::JobName;
use crate::run::Run;
use crate::units::JobId;

/// Picks the runs of the newest job of this name. `runs` are newest first, and may have older jobs that had the same id.
pub fn runs_named<T>(name: JobName, mut runs: Vec<T>, run_of: impl Fn(&T) -> &Run) -> Vec<T> {
    runs.retain(|it| name.covers(run_of(it).name()) || run_of(it).is_called(name));
    let Some(newest) = runs.first().map(&run_of) else {
        return runs;
    };
    let mut restarts = HashMap::<JobId, u32>::new();
    let same_job = runs.iter().map(&run_of).take_while(|run| {
        let later = restarts.insert(run.job.id, run.job.restart_count);
        run.job.uid == newest.job.uid
            && name.covers(run.name()) == name.covers(newest.name())
            && (run.name() == name) == (newest.name() == name)
            // A run that Slurm repeats has a higher count, unless it never started.
            && later.is_none_or(|later| run.job.restart_count < later || run.refusal.is_some())
    });
    let count = same_job.count();
    runs.truncate(count);
    runs
}

/// What `gpupower job` shows.
#[derive(Debug, Serialize)]
pub struct JobReport {
    /// The latest run. For several tasks or parts, it is the sum of each one's latest run.
    #[serde(flatten)]
    pub latest: RunReport,
    /// The latest run of each task or part that has started, without its GPUs.
    pub tasks: Vec<RunReport>,
    /// Oldest first, and without their GPUs. Tries that were refused are left out.
    pub earlier_runs: Vec<RunReport>,
    /// With the earlier runs. Absent unless all of it is known.
    pub all_runs_energy_j: Option<f64>,
}

impl JobReport {
    /// `runs` are newest first.
    pub fn new(name: JobName, runs: Vec<RunReport>) -> Option<JobReport> {
        let mut latest = HashMap::<JobId, RunReport>::new();
        let mut earlier_runs = Vec::new();
        for run in runs {
            if let Entry::Vacant(place) = latest.entry(run.job_id) {
                place.insert(run);
            } else if run.state != RunState::Refused {
                earlier_runs.push(RunReport {
                    gpus: Vec::new(),
                    ..run
                });
            }
        }
        earlier_runs.reverse();
        let mut tasks = Vec::from_iter(latest.into_values());
        tasks.sort_by_key(RunReport::shown_id);
        let latest = match (name, &tasks[..]) {
            (JobName::Plain(id), [first, ..])
                if first.shown_id() != name && name.covers(first.shown_id()) =>
            {
                sum(id, &mut tasks)?
            }
            _ => tasks.pop()?,
        };
        let all_runs_energy_j = earlier_runs
            .iter()
            .chain([&latest])
            .map(|run| run.energy_j)
            .sum();
        Some(JobReport {
            latest,
            tasks,
            earlier_runs,
            all_runs_energy_j,
        })
    }
}

/// Takes the tasks' GPUs.
fn sum(id: JobId, tasks: &mut [RunReport]) -> Option<RunReport> {
    let gpus = Vec::from_iter(
        tasks
            .iter_mut()
            .flat_map(|task| std::mem::take(&mut task.gpus)),
    );
    let mut ran = Vec::from_iter(tasks.iter().filter(|task| task.state != RunState::Refused));
    if ran.is_empty() {
        ran.push(tasks.first()?);
    }
    let mut whole = RunReport {
        job_id: id,
        alias: None,
        notices: Vec::new(),
        gpus,
        ..ran[0].clone()
    };
    let ran = ran.into_iter();
    whole.started_ms = ran.clone().map(|task| task.started_ms).min()?;
    let ends = ran
        .clone()
        .map(|task| task.started_ms.0 as f64 / 1000.0 + task.length_s);
    whole.length_s = ends.fold(0.0, f64::max) - whole.started_ms.0 as f64 / 1000.0;
    whole.ended_ms = ran.clone().filter_map(|task| task.ended_ms).max();
    if ran.clone().any(|task| task.state == RunState::Running) {
        (whole.state, whole.ended_ms) = (RunState::Running, None);
    }
    whole.read_ms = ran.clone().filter_map(|task| task.read_ms).min();
    whole.nodes = fold(
        ran.clone()
            .flat_map(|task| expand(&task.nodes).unwrap_or_default()),
    );
    whole.saving = Saved::of_all(ran.clone());
    whole.starved = ran.clone().any(|task| task.starved);
    whole.partial = ran.clone().any(|task| task.partial);
    whole.energy_j = ran.clone().map(|task| task.energy_j).sum();
    whole.energy_at_least_j = ran.clone().map(|task| task.energy_at_least_j).sum();
    whole.cost = ran.clone().map(|task| task.cost).sum();
    whole.co2_kg = ran.clone().map(|task| task.co2_kg).sum();
    if ran
        .clone()
        .any(|task| task.terms.currency != whole.terms.currency)
    {
        whole.cost = None;
    }
    let mut includes = Vec::from_iter(
        ran.clone()
            .filter_map(|task| task.terms.bill_includes.as_deref()),
    );
    includes.dedup();
    if includes.len() > 1 {
        whole.terms.bill_includes =
            Some("each task's own tariff, which `gpupower job` shows for that task".to_owned());
    }
    whole
        .notices
        .extend(ran.flat_map(|task| task.notices.iter().cloned()));
    whole.notices.sort();
    whole.notices.dedup();
    whole.sum_up_gpus();
    Some(whole)
}
