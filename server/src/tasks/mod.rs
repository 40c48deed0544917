//! The work that the server does by itself, in the background.

mod admin_comments;
pub mod charts;
pub mod config_watch;
mod dps_sweep;
pub mod endings;
mod meters;
pub mod mig;
mod pilot;
pub mod qos;
pub mod queue;
mod reconcile;
mod slurm_nodes;
mod slurm_watch;
mod upkeep;

use crate::Server;

pub fn start(server: &'static Server) {
    slurm_watch::start(server);
    tokio::spawn(reconcile::run(server));
    tokio::spawn(config_watch::run(server));
    tokio::spawn(slurm_nodes::run(server));
    tokio::spawn(queue::run(server));
    tokio::spawn(meters::run(server));
    tokio::spawn(mig::run(server));
    tokio::spawn(charts::run(server));
    tokio::spawn(upkeep::store_idle_energy(server));
    tokio::spawn(upkeep::prune(server));
    tokio::spawn(upkeep::label_old_runs(server));
    tokio::spawn(pilot::run(server));
    tokio::spawn(qos::run(server));
    tokio::spawn(endings::run(server));
    tokio::spawn(admin_comments::run(server));
    if let Some(section) = &server.config.dps {
        std::thread::spawn(move || dps_sweep::run(server.config, section));
    }
}
