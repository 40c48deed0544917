//! The work that the server does by itself, in the background.

pub mod charts;
mod config_watch;
mod dps_sweep;
pub mod mig;
mod reconcile;
mod upkeep;

use std::sync::Arc;

use crate::Server;

pub fn start(server: &Arc<Server>) {
    tokio::spawn(reconcile::run(Arc::clone(server)));
    tokio::spawn(config_watch::run(Arc::clone(server)));
    tokio::spawn(mig::run(Arc::clone(server)));
    tokio::spawn(charts::run(Arc::clone(server)));
    tokio::spawn(upkeep::store_idle_energy(Arc::clone(server)));
    if let Some(retention) = server.config.history.retention {
        tokio::spawn(upkeep::prune(Arc::clone(server), retention.0));
    }
    if let Some(section) = server.config.dps.clone() {
        let server = Arc::clone(server);
        std::thread::spawn(move || dps_sweep::run(&server.config, &section));
    }
}
