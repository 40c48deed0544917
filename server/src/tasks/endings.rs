//! Finds the jobs that Slurm has cut short, so that no comparison counts them. No hook is told of a cancel or a
//! time limit, and such a job's exit code is still 0 when EpilogSlurmctld runs.

use std::collections::BTreeMap;
use std::time::Duration;

use host::log::LastError;
use ledger::Observation;
use libpower::job::Job;
use libpower::units::JobId;
use slurm::commands::{Ending, Slurm};
use tokio::sync::Mutex;

use crate::Server;
use crate::blocking::{blocking, lock};
use crate::error::ApiError;

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(10);
/// One question serves all jobs that end in this time. Slurm remembers an ended job for five minutes by default.
const PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Endings {
    jobs: std::sync::Mutex<BTreeMap<JobId, Job>>,
    /// It is locked while Slurm is asked.
    last_error: Mutex<LastError>,
}

impl Endings {
    pub fn add(&self, job: Job) {
        lock(&self.jobs).insert(job.id, job);
    }
}

pub async fn run(server: &'static Server) {
    loop {
        tokio::time::sleep(PAUSE).await;
        look_up(server).await;
    }
}

/// A job that Slurm tells nothing of now counts as completed.
pub async fn look_up(server: &'static Server) {
    let mut last_error = server.endings.last_error.lock().await;
    let jobs = std::mem::take(&mut *lock(&server.endings.jobs));
    if jobs.is_empty() {
        return;
    }
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    let endings = match blocking(move || slurm.endings()).await {
        Ok(endings) => endings,
        Err(error) => {
            return last_error.warn(format_args!(
                "`report --compare` may count some jobs that were cancelled: {error}"
            ));
        }
    };
    last_error.clear();
    for (id, job) in jobs {
        match endings.get(&id) {
            Some(Ending::Completing) => server.endings.add(job),
            // The engine logs a failure.
            Some(Ending::CutShort) => drop(mark_failed(server, job).await),
            None => {}
        }
    }
}

pub async fn mark_failed(server: &Server, job: Job) -> Result<(), ApiError> {
    let marked = server.engine.change(move |state, now| {
        // Once its nodes' Epilogs have come, only the history has the run.
        state.store.mark_failed(&job)?;
        state.ledger.observe(Observation::JobFailed(&job), now);
        Ok(())
    });
    marked.await
}
