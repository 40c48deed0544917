//! The history's chores: storing idle energy, and deleting what is older than `history.retention`.

use std::sync::Arc;
use std::time::Duration;

use libpower::units::Timestamp;

use crate::Server;
use crate::engine::State;

/// The whole cluster's idle energy is one row for each such time, and a crash loses at most one.
const IDLE_INTERVAL: Duration = Duration::from_secs(15);
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// One step of pruning holds the ledger for a few milliseconds, and then leaves it to the jobs.
const PRUNE_ROWS: u32 = 200;
const PRUNE_PAUSE: Duration = Duration::from_millis(20);

/// The engine logs a chore's failure, and the next round tries again.
pub fn start(server: &Arc<Server>) {
    tokio::spawn(store_idle_energy(Arc::clone(server)));
    if let Some(retention) = server.config.history.retention {
        tokio::spawn(prune(Arc::clone(server), retention.0));
    }
}

async fn store_idle_energy(server: Arc<Server>) {
    loop {
        tokio::time::sleep(IDLE_INTERVAL).await;
        let store = |state: &mut State, now| {
            let stretch = state.idle.take(state.ledger.installed_gpus(), now);
            Ok(state.store.record_idle(&stretch)?)
        };
        server.engine.change(store).await.ok();
        server.backups.drop_abandoned();
    }
}

async fn prune(server: Arc<Server>, retention: Duration) {
    loop {
        let step = move |state: &mut State, now: Timestamp| {
            let cutoff = now - retention;
            Ok(state.store.prune(cutoff, PRUNE_ROWS)?)
        };
        let pause = match server.engine.change(step).await {
            Ok(true) => PRUNE_PAUSE,
            _ => retention.clamp(PRUNE_PAUSE, PRUNE_INTERVAL),
        };
        tokio::time::sleep(pause).await;
    }
}
