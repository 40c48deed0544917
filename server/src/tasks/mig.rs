//! Drains nodes in Slurm before they are partitioned, and resumes them afterwards.
//!
//! The ledger stores each change and its phase, so the work goes on after a restart.

use std::time::Duration;

use ledger::{Observation, views};
use libpower::protocol::mig::MigPhase;
use slurm::commands::Slurm;
use tokio::sync::Notify;

use crate::Server;
use crate::blocking::blocking;
use crate::error::ApiError;

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// Each job takes a Slurm command, and one job is enough to refuse. The ledger names the rest.
pub const MOST_JOBS_ASKED_ABOUT: usize = 20;

pub static CHANGE_STARTED: Notify = Notify::const_new();

pub async fn run(server: &'static Server) {
    loop {
        match advance(server).await {
            Ok(Some(pause)) => tokio::time::sleep(pause).await,
            Ok(None) => CHANGE_STARTED.notified().await,
            // The engine has logged why it could not store the step.
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

/// Takes the next step of the change in progress, if any, and gives the pause before the next.
async fn advance(server: &Server) -> Result<Option<Duration>, ApiError> {
    let engine = &server.engine;
    let Some((id, phase, nodes)) = engine.peek(views::mig_work).await? else {
        return Ok(None);
    };
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    // The reason marks the nodes that this change has drained. It resumes no others.
    let reason = format!("gpupower: MIG partitioning {}", id.0);
    match phase {
        MigPhase::Draining => {
            // The drain comes first, so that no job can start after the jobs have been listed.
            let jobs = blocking(move || {
                slurm.drain(&nodes, &reason)?;
                slurm.gpu_jobs(&nodes, MOST_JOBS_ASKED_ABOUT)
            });
            let jobs = jobs.await.map_err(|error| error.to_string());
            engine.observe(Observation::DrainedForMig(jobs)).await?;
        }
        MigPhase::Resuming => {
            let resumed = blocking(move || slurm.undrain(&nodes, &reason));
            let resumed = resumed.await.map_err(|error| error.to_string());
            let has_failed = resumed.is_err();
            let observation = Observation::ResumedAfterMig(resumed);
            engine.observe(observation).await?;
            if has_failed {
                return Ok(Some(RETRY_PAUSE));
            }
        }
        MigPhase::Partitioning | MigPhase::Finished => {}
    }
    Ok(Some(POLL))
}
