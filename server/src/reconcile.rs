//! Asks Slurm about jobs whose hooks may have been lost, about nodes that have gone silent, and about DPS's groups.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dps::{Dps, DpsError};
use ledger::Ledger;
use slurm::commands::{Slurm, UnknownJobs};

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
    let mut unknown_jobs = UnknownJobs::default();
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
        let error = check(
            &server,
            slurm.clone(),
            is_round.then_some(&mut unknown_jobs),
        )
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

/// Gives Slurm's error, if a question failed. A whole round has `unknown_jobs`, and looks at the nodes too.
async fn check(
    server: &Server,
    slurm: Slurm,
    unknown_jobs: Option<&mut UnknownJobs>,
) -> Result<Option<String>, Fault> {
    let look = |ledger: &Ledger, _| (ledger.suspects(), ledger.installed_gpus() > 0);
    let (suspects, has_gpus) = server.engine.read(look).await?;
    let is_round = unknown_jobs.is_some();
    let ask_states = is_round && has_gpus;
    let ask_jobs = ask_states || suspects.has_jobs();
    let ask_powered_down = is_round && suspects.has_silent_nodes();
    let asker = slurm.clone();
    let (queue, powered_down, states) = blocking(move || {
        (
            ask_jobs.then(|| asker.queue()),
            ask_powered_down.then(|| asker.powered_down_nodes()),
            ask_states.then(|| asker.node_states(None)),
        )
    })
    .await;
    let errors = [
        queue.as_ref().and_then(|answer| answer.as_ref().err()),
        powered_down
            .as_ref()
            .and_then(|answer| answer.as_ref().err()),
    ];
    let error = errors.into_iter().flatten().next().map(ToString::to_string);

    let apply = move |State { ledger, .. }: &mut State, now| {
        if let Some(Ok(nodes)) = powered_down {
            ledger.note_powered_down(&suspects, &nodes, now);
        }
        if let Some(Ok(states)) = states {
            let closed = states.into_iter().filter(|(_, state)| state.is_closed());
            ledger.note_drained(&closed.map(|(node, _)| node).collect(), now);
        }
        let Some(Ok(queue)) = queue else {
            return Ok(None);
        };
        ledger.reconcile(&suspects, &queue, now);
        Ok(is_round.then(|| ledger.jobs_without_allocations(&queue)))
    };
    if let (Some(jobs), Some(unknown_jobs)) = (server.engine.change(apply).await?, unknown_jobs) {
        let mut sifter = std::mem::take(unknown_jobs);
        let by_node;
        (by_node, *unknown_jobs) = blocking(move || (sifter.sift(&slurm, &jobs), sifter)).await;
        let note = move |state: &mut State, now| {
            state.ledger.note_unknown_jobs(by_node, now);
            Ok(())
        };
        server.engine.change(note).await?;
    }
    Ok(error)
}
