//! Follows what can change behind the server's back: Slurm's settings, and the accounts of admins.

use std::time::{Duration, Instant};

use host::log::LastError;
use slurm::commands::Slurm;

use crate::Server;
use crate::blocking::blocking;

const POLL: Duration = Duration::from_secs(1);
/// How often what is in order is asked for again.
const INTERVAL: Duration = Duration::from_secs(15);
const SLURM_TIME_LIMIT: Duration = Duration::from_secs(6);

fn slurm(server: &Server) -> Slurm {
    Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT)
}

/// Reads slurm.conf before the first request. Each source then has its own task, since any may hang.
pub fn start(server: &'static Server) {
    server
        .auth
        .cluster
        .set_configured(slurm(server).configured_settings());
    tokio::spawn(follow_file(server));
    tokio::spawn(follow_controller(server));
    tokio::spawn(follow_admins(server));
}

async fn follow_file(server: &'static Server) {
    loop {
        let began = Instant::now();
        let settings = blocking(|| slurm(server).configured_settings()).await;
        server.auth.cluster.set_configured(settings);
        // A very large slurm.conf is read less often.
        tokio::time::sleep((began.elapsed() * 20).clamp(POLL / 2, INTERVAL)).await;
    }
}

async fn follow_controller(server: &'static Server) {
    loop {
        let settings = blocking(|| slurm(server).running_settings()).await;
        server.auth.cluster.set_running(settings.ok());
        pause(|| server.auth.cluster.is_unsettled()).await;
    }
}

async fn follow_admins(server: &'static Server) {
    let admins = &server.auth.admins;
    let mut last_error = LastError::default();
    loop {
        let troubles = admins.troubles();
        if !troubles.is_empty() {
            last_error.warn(troubles.join("\n"));
        } else if last_error.clear() {
            tracing::info!("every admin's account has been found");
        }
        pause(|| !admins.troubles().is_empty()).await;
        blocking(|| admins.look_up()).await;
    }
}

async fn pause(is_urgent: impl Fn() -> bool) {
    let began = Instant::now();
    tokio::time::sleep(POLL).await;
    while began.elapsed() < INTERVAL && !is_urgent() {
        tokio::time::sleep(POLL).await;
    }
}
