//! Asks Slurm about jobs whose hooks may have been lost, about nodes that have gone silent, and about DPS's groups.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::dps::{Dps, DpsError};
use host::slurm::Slurm;

use crate::engine::{Fault, State};
use crate::http::blocking;
use crate::{Server, log};

const PULSE: Duration = Duration::from_secs(1);
/// How long an ending may stay unfinished before Slurm is asked, and the least time between two questions.
const PATIENCE: Duration = Duration::from_secs(2);
const SLURM_TIME_LIMIT: Duration = Duration::from_secs(6);

pub async fn run(server: Arc<Server>) {
    if server.config.dps.is_some() {
        let server = Arc::clone(&server);
        std::thread::spawn(move || sweep_dps(&server));
    }
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    let mut next_round = Instant::now() + PATIENCE;
    let mut last_error = None;
    loop {
        tokio::time::sleep(PULSE).await;
        let is_round = Instant::now() >= next_round;
        if !is_round
            && !server
                .engine
                .read(|ledger, now| ledger.has_unfinished_ending(PATIENCE, now))
                .await
                .unwrap_or(false)
        {
            continue;
        }
        if is_round {
            next_round = Instant::now() + server.config.server.reconcile_interval.0;
        }
        let error = check(&server, slurm.clone(), is_round)
            .await
            .unwrap_or_else(|fault| Some(fault.to_string()));
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            log(format_args!(
                "cannot check against Slurm, so nothing is released: {error}"
            ));
        }
        last_error = error;
        tokio::time::sleep(PATIENCE - PULSE).await;
    }
}

/// The controller hooks do the same whenever a job starts or ends. This covers a quiet cluster.
fn sweep_dps(server: &Server) {
    /// A bad password that is tried every few seconds would lock the account.
    const AFTER_BAD_LOGIN: Duration = Duration::from_secs(900);
    let (config, mut client, mut last_error) = (&server.config, None, None);
    let mut pause = PATIENCE;
    while let Some(section) = &config.dps {
        std::thread::sleep(pause);
        let opened = client.take().map_or_else(|| Dps::open(config, section), Ok);
        let error = opened.map_or_else(Some, |mut dps| {
            let sweep = dps.sweep(None);
            for group in sweep.deleted {
                log(format_args!("deleted DPS group {group}, whose job is gone"));
            }
            // After an error, the credentials are read again.
            client = sweep.error.is_none().then_some(dps);
            sweep.error
        });
        pause = match error {
            Some(DpsError::Login(_)) => AFTER_BAD_LOGIN,
            _ => config.server.reconcile_interval.0,
        };
        let error = error.map(|error| error.to_string());
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            log(format_args!(
                "only the hooks can delete DPS's leftover groups for now: {error}"
            ));
        }
        last_error = error;
    }
}

/// Gives Slurm's error, if a question failed.
async fn check(server: &Server, slurm: Slurm, nodes_too: bool) -> Result<Option<String>, Fault> {
    let suspects = server.engine.read(|ledger, _| ledger.suspects()).await?;
    let (ask_jobs, ask_nodes) = (
        suspects.has_jobs(),
        nodes_too && suspects.has_silent_nodes(),
    );
    let (queue, powered_down) = blocking(move || {
        (
            ask_jobs.then(|| slurm.queue()),
            ask_nodes.then(|| slurm.powered_down_nodes()),
        )
    })
    .await;
    let apply = move |state: &mut State, now| {
        let jobs =
            queue.map(|queue| queue.map(|queue| state.ledger.reconcile(&suspects, &queue, now)));
        let nodes = powered_down
            .map(|nodes| nodes.map(|nodes| state.ledger.note_powered_down(&suspects, &nodes, now)));
        Ok([jobs, nodes]
            .into_iter()
            .flatten()
            .find_map(Result::err)
            .map(|error| error.to_string()))
    };
    server.engine.change(apply).await
}
