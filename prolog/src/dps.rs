//! The hooks' work where DPS owns the limits and profiles.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use dps::{Dps, DpsError, GroupNames, GroupPlan, JobStatus, LockSubject, cluster_of_hook};
use host::config::{Config, DpsConfig};
use libpower::dps::{DpsOutcome, DpsResult, DpsSettings, NO_CAPS, can_be_met};
use libpower::job::Job;
use libpower::protocol::admission::JobStart;
use libpower::text::count;
use libpower::units::JobId;
use slurm::commands::Slurm;
use slurm::environment;
use tracing::{info, warn};

use crate::outcome::{HookError, Status, print};

/// The pauses before a failed deletion is tried again.
const RETRIES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
/// Each sweep lists all of DPS's groups and Slurm's jobs, so a busy cluster has only one in this time.
const SWEEP_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_WAIT_FOR_SWEEP: Duration = Duration::from_secs(60);

fn group_name(job: JobId) -> String {
    GroupNames::new(&cluster_of_hook().unwrap_or_default()).of(job)
}

/// Waits longer for Slurm than usual, because a strict job depends on the note in its record.
pub fn patient_slurm(config: &Config) -> Slurm {
    Slurm::new(&config.slurm, config.hook.deadline.0 / 2)
}

/// PrologSlurmctld's part.
pub fn establish(
    config: &Config,
    dps: &DpsConfig,
    start: &JobStart,
    settings: DpsSettings,
) -> DpsOutcome {
    let plan = GroupPlan {
        job: start.job.id,
        nodes: start.nodes.clone(),
        settings,
        strict: start.request.strict,
    };
    let untried = DpsOutcome::new(group_name(plan.job), Some(plan.settings.clone()));
    if !can_be_met(&start.request) {
        return untried.short_of(DpsResult::Failed, NO_CAPS);
    }
    if plan.nodes.is_empty() {
        return untried.short_of(DpsResult::Failed, "SLURM_JOB_NODELIST names no nodes");
    }
    match Dps::open(config, dps) {
        Ok(mut dps) => {
            let (outcome, saw_other_jobs) = dps.establish(&plan);
            if saw_other_jobs {
                start_cleanup(config);
            }
            outcome
        }
        Err(error) => untried.short_of(DpsResult::Failed, error),
    }
}

/// It is not waited for: an EpilogSlurmctld that outlasts the nodes' Epilog holds waiting jobs back until the next
/// scheduling pass. Slurm kills a hook's process group when the hook ends, and waits for whoever has its output.
pub fn start_cleanup(config: &Config) {
    let spawned = std::env::current_exe().and_then(|program| {
        Command::new(program)
            .args(["dps-cleanup", "--config"])
            .arg(&config.path)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
    });
    if let Err(error) = spawned {
        warn!("cannot start the clean-up in DPS: {error}");
    }
}

fn release(dps: &mut Dps, job: JobId) {
    let group = dps.controller.names.of(job);
    let mut pauses = RETRIES.into_iter();
    while let Err(error) = dps.release(job) {
        warn!("job {job}: group {group} is not deleted yet: {error}");
        match (pauses.next(), error) {
            // Repeating a bad password could lock the account.
            (None, _) | (_, DpsError::Login(_)) => return,
            (Some(pause), _) => std::thread::sleep(pause),
        }
    }
}

/// `gpupower-hook dps-cleanup`. Started by EpilogSlurmctld, it first deletes that job's group.
pub fn cleanup(config: &Config) -> Result<Status, HookError> {
    let section = config
        .dps
        .as_ref()
        .ok_or_else(|| HookError::Incomplete(format!("{} has no [dps]", config.path.display())))?;
    let mut dps = Dps::open(config, section)?;
    let context = environment::variable("SLURM_SCRIPT_CONTEXT");
    let job = context.as_ref().and_then(|_| Some(environment::job()?.id));
    if let (Some("epilog_slurmctld"), Some(job)) = (context.as_deref(), job) {
        release(&mut dps, job);
    }

    // One sweep runs and one waits. The one that waits will see all that a third would.
    let folder = dps.controller.folder.clone();
    let next = folder.lock(LockSubject::NextSweep, Instant::now());
    if next.is_none() && job.is_some() {
        return Ok(Status::Done);
    }
    let _lock = folder.lock(LockSubject::Sweep, Instant::now() + LONGEST_WAIT_FOR_SWEEP);
    drop(next);
    let is_starting = context.as_deref() == Some("prolog_slurmctld");
    let sweep = dps.sweep(if is_starting { job } else { None });
    for group in &sweep.deleted {
        info!("deleted DPS group {group}, whose job is gone");
    }
    if job.is_some() {
        std::thread::sleep(SWEEP_PAUSE);
    }
    if let Some(error) = sweep.error {
        return Err(error.into());
    }
    let groups = count(sweep.deleted.len(), "group");
    Ok(print(&format!("{groups} deleted")))
}

/// Prolog's part: PrologSlurmctld's outcome, for the plugin and the reports.
pub fn outcome_of(config: &Config, job: &Job) -> Option<DpsOutcome> {
    config.dps.as_ref()?;
    let group = group_name(job.id);
    let why = match JobStatus::ask(&patient_slurm(config), job.id) {
        Ok(Some(JobStatus {
            note: Some(note), ..
        })) if note.outcome.group == group && note.restart_count == job.restart_count => {
            return Some(note.outcome);
        }
        Ok(_) => "PrologSlurmctld left no word; an admin can run `gpupower doctor`".to_owned(),
        Err(error) => error.to_string(),
    };
    Some(DpsOutcome::new(group, None).short_of(DpsResult::Unknown, why))
}
