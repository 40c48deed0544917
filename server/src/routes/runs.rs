//! The calls that show jobs' runs. A user sees only their own.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use api::calls::{CloseJob, ListJobs, ListRuns, ShowJob};
use host::system::now;
use ledger::{Ledger, Observation, views};
use libpower::accounts::AccountTree;
use libpower::allocation::NodeAllocation;
use libpower::job::JobName;
use libpower::report::{JobReport, RunReport};
use libpower::run::Run;
use libpower::units::StepId;
use libpower::usage::Ranking;

use super::call::Reply;
use super::{accounts, usage};
use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::error::ApiError;
use crate::store::{Detail, StoredRun};

/// A job's closing line may delay its end by a second in all.
const TIME_TO_READ: Duration = Duration::from_millis(450);

/// The reports of stored runs, or of one step of each, with the latest telemetry of those that are running.
pub async fn reports_of(
    server: &'static Server,
    mut runs: Vec<StoredRun>,
    step: Option<StepId>,
) -> Result<Vec<RunReport>, ApiError> {
    if runs.is_empty() {
        return Ok(Vec::new());
    }
    let refreshed = server.engine.read(move |ledger, now| {
        let mut silent = HashMap::new();
        for (run, allocations) in &mut runs {
            copy_live_totals(ledger, run, allocations);
            silent.extend(views::silent_nodes_of(ledger, run.id, now).map(|nodes| (run.id, nodes)));
        }
        (runs, silent, now)
    });
    let (runs, mut silent, now) = refreshed.await?;
    blocking(move || {
        let tariffs = server.history.tariffs()?;
        let reports = runs
            .into_iter()
            .filter_map(|(run, allocations)| match step {
                Some(step) => RunReport::of_step(run, &allocations, step, &tariffs, now),
                None => Some(RunReport::new(run, allocations, &tariffs, now)),
            });
        let mut reports = Vec::from_iter(reports);
        for report in reports.iter_mut().filter(|it| it.ended_ms.is_none()) {
            if let Some(nodes) = silent.remove(&report.run_id) {
                report.mark_stale(&nodes);
            }
        }
        Ok(reports)
    })
    .await
}

/// A running job's totals change with every report, so only the ledger has the latest.
fn copy_live_totals(ledger: &Ledger, run: &Run, allocations: &mut [NodeAllocation]) {
    let open = views::open_allocations(ledger, run.id);
    let live: HashMap<_, _> = open.map(|live| (&live.id, live)).collect();
    for allocation in allocations {
        if let Some(live) = live.get(&allocation.id) {
            for (gpu, live) in allocation.gpus.iter_mut().zip(&live.gpus) {
                gpu.totals = live.totals;
                gpu.activity = live.activity;
                gpu.saving.clone_from(&live.saving);
            }
        }
    }
}

async fn visible_runs(
    server: &'static Server,
    caller: Caller,
    job: JobName,
    detail: Detail,
    is_wanted: impl FnMut(&Run) -> bool + Send + 'static,
) -> Result<Vec<StoredRun>, ApiError> {
    let runs = blocking(move || server.history.runs_of(job, detail, is_wanted)).await?;
    if caller.is_admin || runs.iter().all(|(run, _)| run.job.uid == caller.uid) {
        Ok(runs)
    } else if server.auth.cluster.has_private_jobs() {
        Ok(Vec::new())
    } else {
        Err(ApiError::denied(format!(
            "job {job} belongs to another user"
        )))
    }
}

/// Has the agents read these runs' counters, and waits a moment for that. Returns whether any is still running.
async fn read_now(
    server: &'static Server,
    runs: &[StoredRun],
    has_ended: bool,
) -> Result<bool, ApiError> {
    let running = runs.iter().filter(|(run, _)| run.ended.is_none());
    let ids = Vec::from_iter(running.map(|(run, _)| run.id));
    if ids.is_empty() {
        return Ok(false);
    }
    let deadline = Instant::now() + TIME_TO_READ;
    // While nothing can be stored, the last readings serve.
    server
        .engine
        .observe(Observation::WantsTotals(ids.clone()))
        .await
        .ok();
    let is_awaited = move |ledger: &Ledger| {
        ids.iter()
            .any(|id| views::awaits_totals(ledger, *id, has_ended))
    };
    server.engine.wait_while(is_awaited, Some(deadline)).await?;
    Ok(true)
}

fn detail(only_latest_period: bool) -> Detail {
    if only_latest_period {
        Detail::LatestPeriod
    } else {
        Detail::Timelines
    }
}

pub async fn show(server: &'static Server, caller: Caller, call: ShowJob) -> Reply<ShowJob> {
    let mut has_one = false;
    let is_latest = move |run: &Run| {
        run.is_called(call.job)
            && call.run_id.is_none_or(|id| id == run.id)
            && !std::mem::replace(&mut has_one, true)
    };
    let runs = visible_runs(
        server,
        caller,
        call.job,
        detail(call.only_latest_period),
        is_latest,
    )
    .await?;
    Ok(reports_of(server, runs, None).await?.pop())
}

pub async fn list_of_job(
    server: &'static Server,
    caller: Caller,
    call: ListRuns,
) -> Reply<ListRuns> {
    let job = call.job;
    let Some(step) = call.step else {
        let runs = visible_runs(server, caller, job, detail(call.only_latest_period), |_| {
            true
        })
        .await?;
        return reports_of(server, runs, None).await;
    };
    let load = || visible_runs(server, caller, job, Detail::Step(step), |_| true);
    let mut runs = load().await?;
    // The step may have ended since its nodes last reported.
    if read_now(server, &runs, false).await? {
        runs = load().await?;
    }
    reports_of(server, runs, Some(step)).await
}

pub async fn close(server: &'static Server, caller: Caller, call: CloseJob) -> Reply<CloseJob> {
    let (closing, job) = (call.closing, JobName::Plain(call.closing.job_id));
    let load = || {
        visible_runs(server, caller, job, Detail::LatestPeriod, move |run| {
            closing.is_about(run.job.id, run.alias)
        })
    };
    let runs = load().await?;
    let mut closing = closing;
    if !closing.consider(runs.iter().flat_map(|(_, allocations)| allocations)) {
        return Ok(None);
    }
    let runs = if read_now(server, &runs, closing.has_ended).await? {
        load().await?
    } else {
        runs
    };
    let name = match runs.first().and_then(|(run, _)| run.alias) {
        Some(task @ JobName::ArrayTask(..)) => task,
        _ => job,
    };
    let report = JobReport::new(name, reports_of(server, runs, None).await?);
    let due = report.filter(|report| closing.is_due(&report.latest));
    Ok(due.map(|report| report.latest.closing_line(0, now())))
}

pub async fn list(server: &'static Server, caller: Caller, call: ListJobs) -> Reply<ListJobs> {
    let ListJobs {
        filter,
        limit,
        offset,
    } = call;
    let owner = caller.visible_uid();
    let accounts = match filter.account {
        Some(_) => accounts::tree(server, caller).await?,
        None => AccountTree::new(),
    };
    let runs = if filter.needs_ranking() {
        let ranked = usage::read_together(server, move |moment| {
            let mut ranking = Ranking::default();
            for run in views::runs_with_gpus(&moment.ledger) {
                if owner.is_none_or(|owner| owner == run.job.uid) && filter.accepts(run, &accounts)
                {
                    for allocation in views::open_allocations(&moment.ledger, run.id) {
                        ranking.add_allocation(run.id, allocation, moment.now);
                    }
                }
            }
            moment
                .history
                .ranked_runs(ranking, &filter, owner, &accounts, (offset, limit))
        });
        ranked.await?
    } else {
        blocking(move || {
            server
                .history
                .runs(&filter, owner, &accounts, offset, limit)
        })
        .await?
    };
    reports_of(server, runs, None).await
}
