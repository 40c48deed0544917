//! The signals that stop the server. A request holds from then on, whatever the server is busy with.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tracing::info;

static IS_REQUESTED: AtomicBool = AtomicBool::new(false);

/// Gives a task that ends at the first signal. Call it once: a signal between two such tasks would be lost.
pub fn watch() -> std::io::Result<JoinHandle<()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        IS_REQUESTED.store(true, Ordering::SeqCst);
        info!("stopping");
    }))
}

pub fn is_requested() -> bool {
    IS_REQUESTED.load(Ordering::SeqCst)
}
