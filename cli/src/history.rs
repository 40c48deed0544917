//! Finds jobs' runs: in the server's history, or in the node files on this machine.

use std::time::Duration;

use api::calls::{ListJobs, ListRuns};
use api::client::ClientError;
use host::node_files::{FileError, NodeFiles};
use host::system::now;
use libpower::accounts::AccountTree;
use libpower::allocation::NodeAllocation;
use libpower::job::JobName;
use libpower::report::{RunReport, runs_named};
use libpower::run::{GroupId, Run, runs_of};
use libpower::units::{JobId, StepId};
use libpower::usage::{Ranking, RunFilter, Tariffs};

use crate::outcome::Failure;
use crate::source::{PAGE, Source};

/// Runs with their allocations, newest first, and the tariffs that they started under.
type LocalHistory = (Vec<(Run, Vec<NodeAllocation>)>, Tariffs);

/// What `read` finds on this machine's nodes. A run's id is its position.
pub fn of_this_machine(
    source: &Source,
    read: impl Fn(&NodeFiles) -> Result<Vec<NodeAllocation>, FileError>,
) -> Result<LocalHistory, Failure> {
    let allocations = source.local_allocations(read)?;
    let tariffs = Tariffs::of_allocations(&allocations);
    let mut runs = runs_of(allocations, &source.config.policy);
    for (id, (run, _)) in (0..).zip(&mut runs) {
        run.id = GroupId(id);
    }
    Ok((runs, tariffs))
}

/// It is empty where it is not needed, or Slurm has none.
pub fn accounts_from_slurm(source: &Source, is_needed: bool) -> AccountTree {
    let slurm = source.slurm();
    if !is_needed || slurm.lacks_accounting() {
        return AccountTree::new();
    }
    slurm.account_tree().unwrap_or_else(|error| {
        eprintln!("gpupower: warning: sub-accounts do not count under their parents: {error}");
        AccountTree::new()
    })
}

/// All runs of a job, or of one step, newest first. While the server is down or has not heard of the job, this
/// machine's files may have it.
pub fn runs_of_job(
    source: &Source,
    job: JobName,
    step: Option<StepId>,
    only_latest_period: bool,
) -> Result<Vec<RunReport>, Failure> {
    let outage = match source.try_call(&ListRuns {
        job,
        step,
        only_latest_period,
    }) {
        Some(Ok(runs)) if !runs.is_empty() => return Ok(runs),
        Some(Err(refusal @ ClientError::Refused(_))) => return Err(refusal.into()),
        answer => answer.and_then(Result::err),
    };
    let named = local_names(source, job)?;
    if let (None, [(_, id)]) = (&outage, &named[..])
        && source.has_server()
        && job != JobName::Plain(*id)
    {
        // The server lacks the other name of a job whose PrologSlurmctld was lost.
        let mut runs = runs_of_job(source, JobName::Plain(*id), step, only_latest_period)?;
        runs.retain(|run| run.job_id == *id);
        return Ok(Vec::from_iter(runs.into_iter().map(|run| RunReport {
            alias: named[0].0,
            ..run
        })));
    }
    let (mut runs, tariffs) = of_this_machine(source, |files| {
        let of_jobs: Result<Vec<_>, _> = named
            .iter()
            .map(|(_, id)| files.job_allocations(*id))
            .collect();
        Ok(of_jobs?.concat())
    })?;
    for (run, _) in &mut runs {
        run.alias = named
            .iter()
            .find(|(_, id)| *id == run.job.id)
            .and_then(|(alias, _)| *alias);
    }
    let mut reports = Vec::new();
    for (run, allocations) in runs_named(job, runs, |(run, _)| run) {
        match step {
            Some(step) => {
                reports.extend(RunReport::of_step(run, &allocations, step, &tariffs, now()))
            }
            None => reports.push(RunReport::new(run, allocations, &tariffs, now())),
        }
    }
    let Some(outage) = outage else {
        return Ok(reports);
    };
    if reports.is_empty() {
        return Err(outage.into());
    }
    for report in &mut reports {
        report.notices.push(format!(
            "this is from this machine's records alone: {outage}"
        ));
    }
    Ok(reports)
}

/// The ids that a name stands for, each with its other name. Nodes keep their files by id.
fn local_names(source: &Source, job: JobName) -> Result<Vec<(Option<JobName>, JobId)>, Failure> {
    let nodes = source.local_nodes(None)?;
    let tasks = nodes.iter().flat_map(|files| files.tasks_of(job));
    let mut named = Vec::from_iter(tasks.map(|(task, id)| (Some(task), id)));
    named.sort();
    named.dedup();
    match job {
        JobName::Plain(id) if named.iter().all(|it| it.1 != id) => named.push((None, id)),
        alias if named.is_empty() => {
            let resolved = source.slurm().resolve(alias).ok().flatten();
            named.extend(resolved.map(|id| (Some(alias), id)));
        }
        _ => {}
    }
    Ok(named)
}

pub fn search(source: &Source, filter: RunFilter, limit: u32) -> Result<Vec<RunReport>, Failure> {
    if source.has_server() {
        return in_pages(source, filter, limit);
    }
    let (mut runs, tariffs) = of_this_machine(source, NodeFiles::all_allocations)?;
    let (accounts, now) = (accounts_from_slurm(source, filter.account.is_some()), now());
    let mut ranking = Ranking::default();
    for (run, allocations) in runs
        .iter()
        .filter(|(run, _)| filter.accepts(run, &accounts))
    {
        for allocation in allocations {
            ranking.add_allocation(run.id, allocation, now);
        }
    }
    let ids = ranking
        .in_order(filter.order, filter.only_idle)
        .into_iter()
        .take(limit as usize);
    let chosen = ids.map(|id| std::mem::take(&mut runs[id.0 as usize]));
    Ok(Vec::from_iter(chosen.map(|(run, allocations)| {
        RunReport::new(run, allocations, &tariffs, now)
    })))
}

/// By start, each page goes on from the last one's oldest start, so that jobs which start meanwhile shift nothing.
fn in_pages(source: &Source, filter: RunFilter, limit: u32) -> Result<Vec<RunReport>, Failure> {
    let mut jobs: Vec<RunReport> = Vec::new();
    loop {
        let mut call = ListJobs {
            filter: filter.clone(),
            limit: PAGE.min(limit - jobs.len() as u32),
            offset: 0,
        };
        if filter.needs_ranking() {
            call.offset = jobs.len() as u32;
        } else if let Some(oldest) = jobs.last().map(|job| job.started_ms) {
            call.filter.until_ms = Some(oldest + Duration::from_millis(1));
            let newest_last = jobs.iter().rev();
            call.offset = newest_last.take_while(|it| it.started_ms == oldest).count() as u32;
        }
        let page = source.call(&call)?;
        let is_last = page.len() < PAGE as usize;
        jobs.extend(page);
        if is_last {
            return Ok(jobs);
        }
    }
}
