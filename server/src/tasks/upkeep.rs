//! Stores idle energy, labels the runs of release 0.1.0, and deletes the history that is older than `history.retention`.
//!
//! The engine logs any failure, and the next round tries again.

use std::time::Duration;

use ledger::views;
use libpower::span::Span;

use crate::Server;

/// The cluster's idle energy is stored as one row per interval. A crash loses at most one row.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// One step of pruning holds the ledger for a few milliseconds, and then leaves it to the jobs.
const PRUNE_ROWS: u32 = 200;
const LABELLED_RUNS: u32 = 100;
const PRUNE_PAUSE: Duration = Duration::from_millis(20);

pub async fn store_idle_energy(server: &'static Server) {
    loop {
        tokio::time::sleep(IDLE_INTERVAL).await;
        let stored = server.engine.change(|state, now| {
            let stretch = state.idle.take(views::installed_gpus(&state.ledger), now);
            Ok(state.store.record_idle(&stretch)?)
        });
        stored.await.ok();
        server.backups.drop_abandoned();
    }
}

pub async fn prune(server: &'static Server) {
    let engine = &server.engine;
    loop {
        let Some(Span(retention)) = server.config.history.retention else {
            tokio::time::sleep(PRUNE_INTERVAL).await;
            continue;
        };
        let has_more =
            engine.change(move |state, now| Ok(state.store.prune(now - retention, PRUNE_ROWS)?));
        let pause = match has_more.await {
            Ok(true) => PRUNE_PAUSE,
            _ => PRUNE_INTERVAL,
        };
        tokio::time::sleep(pause).await;
    }
}

pub async fn label_old_runs(server: &'static Server) {
    loop {
        let has_more = server
            .engine
            .change(|state, _| Ok(state.store.label_old_runs(LABELLED_RUNS)?));
        let pause = match has_more.await {
            Ok(false) => return,
            Ok(true) => PRUNE_PAUSE,
            Err(_) => PRUNE_INTERVAL,
        };
        tokio::time::sleep(pause).await;
    }
}
