//! Asks Slurm about jobs whose hooks may have been lost, and about nodes that have gone silent.
//!
//! A full round runs every `server.reconcile_interval`. Between rounds, only the queue is asked
//! for, and only while a job's ending is unfinished or a suspended job has given up its watts.

use std::time::{Duration, Instant};

use host::log::LastError;
use ledger::{Observation, ReconcileSnapshot, views};
use slurm::commands::{Slurm, SlurmError, UnknownJobs};

use crate::Server;
use crate::blocking::blocking;
use crate::engine::Engine;
use crate::error::ApiError;

const POLL: Duration = Duration::from_secs(1);
/// How long an ending may stay unfinished, and also the least time between two checks.
const GRACE: Duration = Duration::from_secs(2);
/// The pause after a check, as a multiple of the time that it took. It spares a slurmctld with a long queue.
const REST_PER_CHECK: u32 = 5;
const SLURM_TIME_LIMIT: Duration = Duration::from_secs(6);

#[derive(Debug, thiserror::Error)]
enum ReconcileError {
    #[error(transparent)]
    Slurm(#[from] SlurmError),
    #[error(transparent)]
    Ledger(#[from] ApiError),
}

pub async fn run(server: &'static Server) {
    let mut next_round = Instant::now() + GRACE;
    let mut last_error = LastError::default();
    let mut unknown_jobs = UnknownJobs::default();
    loop {
        tokio::time::sleep(POLL).await;
        let is_round = Instant::now() >= next_round;
        if is_round {
            next_round = Instant::now() + server.config.server.reconcile_interval.0;
        } else if !is_waiting_for_slurm(&server.engine).await {
            continue;
        }
        let started = Instant::now();
        if let Err(error) = check(server, is_round, &mut unknown_jobs).await {
            last_error.warn(format_args!(
                "cannot check against Slurm, so nothing is released: {error}"
            ));
        } else {
            last_error.clear();
        }
        let rest = (started.elapsed() * REST_PER_CHECK).min(next_round - Instant::now());
        tokio::time::sleep(rest.max(GRACE - POLL)).await;
    }
}

async fn is_waiting_for_slurm(engine: &Engine) -> bool {
    let answer = engine.read(|ledger, now| {
        views::has_unfinished_ending(ledger, GRACE, now) || ReconcileSnapshot::awaits_resume(ledger)
    });
    answer.await.unwrap_or(false)
}

/// Runs one of Slurm's commands, unless its answer is not needed.
async fn query_if<T: Send + 'static>(
    is_needed: bool,
    slurm: &Slurm,
    query: fn(&Slurm) -> Result<T, SlurmError>,
) -> Result<Option<T>, SlurmError> {
    if !is_needed {
        return Ok(None);
    }
    let slurm = slurm.clone();
    blocking(move || query(&slurm)).await.map(Some)
}

/// The ledger gets every answer that Slurm gave, even if another query failed.
async fn check(
    server: &Server,
    is_round: bool,
    unknown_jobs: &mut UnknownJobs,
) -> Result<(), ReconcileError> {
    let before = server.engine.read(|ledger, _| {
        let has_gpus = views::installed_gpus(ledger) > 0;
        (ReconcileSnapshot::of(ledger), has_gpus)
    });
    let (snapshot, has_gpus) = before.await?;
    let needs_states = is_round && has_gpus;
    let needs_queue = is_round || snapshot.has_jobs();
    let needs_power = is_round && snapshot.needs_node_power();
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    let queue = query_if(needs_queue, &slurm, Slurm::queue).await;
    match &queue {
        Ok(Some(_)) => server.auth.cluster.set_blindness(None),
        Err(error) if error.is_blind() => {
            server.auth.cluster.set_blindness(Some(error.to_string()))
        }
        _ => {}
    }
    let power = query_if(needs_power, &slurm, Slurm::node_power).await;
    let states = query_if(needs_states, &slurm, |slurm| slurm.node_states(None)).await;

    let applied = server.engine.change(move |state, now| {
        let ledger = &mut state.ledger;
        if let Ok(Some(nodes)) = &power {
            ledger.observe(Observation::NodePower(&snapshot, nodes), now);
        }
        if let Ok(Some(states)) = states {
            let closed = states.into_iter().filter(|(_, state)| state.is_closed());
            let closed = closed.map(|(node, _)| node).collect();
            ledger.observe(Observation::Drained(closed), now);
        }
        let mut jobs = None;
        if let Ok(Some(queue)) = &queue {
            ledger.observe(Observation::Queue(&snapshot, queue), now);
            if is_round {
                jobs = Some(views::jobs_without_allocations(ledger, queue));
            }
        } else if queue.is_err() {
            ledger.observe(Observation::NoQueue, now);
        }
        Ok((jobs, queue.and(power)))
    });
    let (jobs, queried) = applied.await?;
    if let Some(jobs) = jobs {
        let mut moved = std::mem::take(unknown_jobs);
        let (by_node, moved) = blocking(move || (moved.sift(&slurm, &jobs), moved)).await;
        *unknown_jobs = moved;
        let observation = Observation::UnknownJobs(by_node);
        server.engine.observe(observation).await?;
    }
    queried?;
    Ok(())
}
