//! Under DPS and without the server, only Slurm knows of a run that DPS refused, or that ran on other machines.

use dps::JobStatus;
use host::system::{effective_uid, now, user_name};
use libpower::hostlist::fold;
use libpower::job::{Job, JobName};
use libpower::report::{RunReport, RunState};
use libpower::run::Run;
use libpower::usage::Tariffs;

use crate::outcome::Failure;
use crate::source::Source;

/// Adds the run that Slurm knows of, if it is newer than the recorded ones.
pub fn with_noted_run(
    source: &Source,
    job: JobName,
    recorded: Result<Vec<RunReport>, Failure>,
) -> Result<Vec<RunReport>, Failure> {
    let Some(noted) = noted_run(source, job) else {
        return recorded;
    };
    let mut runs = recorded.unwrap_or_default();
    if runs
        .iter()
        .all(|run| run.job_id == noted.job_id && run.restart_count < noted.restart_count)
    {
        runs.insert(0, noted);
    }
    Ok(runs)
}

/// What PrologSlurmctld left with the job in Slurm.
fn noted_run(source: &Source, job: JobName) -> Option<RunReport> {
    let slurm = source.slurm();
    let (id, alias) = match job {
        JobName::Plain(id) => (id, None),
        alias => (slurm.resolve(alias).ok()??, Some(alias)),
    };
    let status = JobStatus::ask(&slurm, id).ok()??;
    if ![0, status.uid].contains(&effective_uid()) {
        return None;
    }
    let note = status.note?;
    let settings = note.outcome.settings.clone().unwrap_or_default();
    let run = Run {
        job: Job {
            id,
            restart_count: note.restart_count,
            uid: status.uid,
            user: user_name(status.uid),
            ..Job::default()
        },
        alias,
        request: note.request,
        bundle: settings.bundle,
        priority: settings.priority,
        started: note.at_ms,
        refusal: note.outcome.refusal(&note.request),
        dps: Some(note.outcome),
        ..Run::default()
    };
    let mut report = RunReport::new(run, Vec::new(), &Tariffs::default(), now());
    if report.refusal.is_none() {
        report.nodes = fold(&status.nodes);
        let notices = &mut report.notices;
        notices.extend(report.dps.iter().filter_map(|dps| dps.notice()));
        notices.push("this is from Slurm alone; the job's nodes have its GPUs' figures".to_owned());
        if !status.is_running {
            report.state = RunState::Ended;
        }
    }
    Some(report)
}
