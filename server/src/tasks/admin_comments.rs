//! Adds each ended job's GPU energy to its AdminComment, where `jobs.admin_comment` is set.

use std::time::Duration;

use host::log::LastError;
use host::system::now;
use libpower::job::JobName;
use libpower::report::{JobReport, RunReport, RunState};
use libpower::usage::Tariffs;
use slurm::commands::{Noted, Slurm, SlurmError};

use crate::Server;
use crate::blocking::blocking;
use crate::store::{Detail, DueComment, StoreError};

const POLL: Duration = Duration::from_secs(1);
const BATCH: u32 = 100;
const SLURM_TIME_LIMIT: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// By then slurmdbd will never have the job.
const PATIENCE: Duration = Duration::from_secs(7 * 86_400);

#[derive(Debug, thiserror::Error)]
enum CommentError {
    #[error(transparent)]
    Slurm(#[from] SlurmError),
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub async fn run(server: &'static Server) {
    let mut last_error = LastError::default();
    loop {
        let mut due = Vec::new();
        if server.config.jobs.admin_comment {
            due = blocking(|| server.history.due_comments(now(), BATCH))
                .await
                .unwrap_or_default();
        }
        let mut has_settled_all = due.len() == BATCH as usize;
        for comment in due {
            let noted = blocking(move || note(server, comment)).await;
            match &noted {
                Ok(Noted::Done | Noted::TooEarly) => {}
                Ok(Noted::InSystemComment) => last_error.warn(
                    "sacctmgr would change the quotes or capitals in some jobs' AdminComment, \
                     so their energy is in their SystemComment",
                ),
                Ok(Noted::Impossible) => last_error.warn(
                    "some jobs' energy is not in Slurm's accounting, because sacctmgr could \
                     not add it without changing what is there",
                ),
                Err(error) => last_error.warn(format_args!(
                    "cannot add a job's energy to its AdminComment, and will try again: {error}"
                )),
            }
            let age = now().since(comment.since);
            let is_open = matches!(noted, Ok(Noted::TooEarly) | Err(_)) && age < PATIENCE;
            let again = is_open.then(|| now() + (age / 4).clamp(POLL, LONGEST_PAUSE));
            let settled = server
                .engine
                .change(move |state, _| Ok(state.store.settle_comment(comment, again)?));
            has_settled_all &= settled.await.is_ok();
        }
        if !has_settled_all {
            tokio::time::sleep(POLL).await;
        }
    }
}

fn note(server: &Server, comment: DueComment) -> Result<Noted, CommentError> {
    let job = JobName::Plain(comment.job);
    let runs = server
        .history
        .runs_of(job, Detail::LatestPeriod, |run| run.job.id == comment.job)?;
    let Some((name, uid)) = runs.first().map(|(run, _)| (run.name(), run.job.uid)) else {
        return Ok(Noted::Done);
    };
    let allocations = runs.iter().flat_map(|(_, allocations)| allocations);
    let has_shared = allocations.flat_map(|it| &it.gpus).any(|gpu| gpu.shared);
    let reports = runs
        .into_iter()
        .map(|(run, allocations)| RunReport::new(run, allocations, &Tariffs::default(), now()));
    let Some(report) = JobReport::new(name, reports.collect()) else {
        return Ok(Noted::Done);
    };
    if report.latest.state == RunState::Running {
        return Ok(Noted::TooEarly);
    }
    let mut figures = match report.latest.energy_j {
        // The figure is the whole GPU's, so a sum over jobs would count it several times.
        Some(joules) if has_shared => format!("gpu_energy_at_most_j={joules:.0}"),
        Some(joules) => format!("gpu_energy_j={joules:.0}"),
        None if !has_shared && report.latest.energy_at_least_j > 0.0 => format!(
            "gpu_energy_at_least_j={:.0}",
            report.latest.energy_at_least_j
        ),
        None => return Ok(Noted::Done),
    };
    if let Some(joules) = report.all_runs_energy_j
        && !report.earlier_runs.is_empty()
        && !has_shared
    {
        figures += &format!(" gpu_energy_all_runs_j={joules:.0}");
    }
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    Ok(slurm.note_energy(name, uid, &figures)?)
}
