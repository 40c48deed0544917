//! Looks up the QOS of the jobs that have started, for reports. Before Slurm 25.11 no hook is told it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use host::log::LastError;
use ledger::Observation;
use libpower::units::JobId;
use slurm::commands::Slurm;
use tokio::sync::{Mutex, Notify};

use crate::Server;
use crate::blocking::{blocking, lock};

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(10);
/// One question serves all jobs that start in this time. Slurm remembers an ended job for five minutes by default.
const LEAST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The pause after a question, as a multiple of the time that it took.
const REST_PER_QUESTION: u32 = 50;

#[derive(Default)]
pub struct QosLookup {
    jobs: std::sync::Mutex<BTreeSet<JobId>>,
    has_jobs: Notify,
    /// It is locked while Slurm is asked.
    last_error: Mutex<LastError>,
}

impl QosLookup {
    pub fn add(&self, job: JobId) {
        lock(&self.jobs).insert(job);
        self.has_jobs.notify_one();
    }
}

pub async fn run(server: &'static Server) {
    loop {
        server.qos_lookup.has_jobs.notified().await;
        let started = Instant::now();
        look_up(server).await;
        let rest = started.elapsed() * REST_PER_QUESTION;
        tokio::time::sleep(rest.clamp(LEAST_PAUSE, LONGEST_PAUSE)).await;
    }
}

/// A job whose QOS Slurm does not tell now stays without one.
pub async fn look_up(server: &'static Server) {
    let mut last_error = server.qos_lookup.last_error.lock().await;
    let jobs = std::mem::take(&mut *lock(&server.qos_lookup.jobs));
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    if jobs.is_empty() {
        return;
    }
    let answer = blocking(move || (!slurm.lacks_accounting()).then(|| slurm.qos_of_started_jobs()));
    let mut found = match answer.await {
        Some(Ok(found)) => found,
        Some(Err(error)) => {
            return last_error.warn(format_args!(
                "reports will lack the QOS of some jobs: {error}"
            ));
        }
        None => return,
    };
    last_error.clear();
    found.retain(|job, _| jobs.contains(job));
    let stored = server.engine.change(move |state, now| {
        state.ledger.observe(Observation::Qos(&found), now);
        Ok(state.store.note_qos(&found)?)
    });
    // The engine logs a failure.
    stored.await.ok();
}
