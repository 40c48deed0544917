//! Ends the agent on SIGTERM or SIGINT. Limits stay, but no ceiling on a clock does, since nothing would watch its cost.

use std::sync::mpsc::Sender;
use std::time::Duration;

use libpower::converge::{ReadScope, SyncStage};
use nix::sys::signal::{SigSet, Signal};

use super::AgentEvent;
use crate::node::NodeContext;
use crate::outcome::log_error;

/// The main thread may be stuck in NVML. The job's Epilog then lifts the ceiling.
const PATIENCE: Duration = Duration::from_secs(3);

/// Call it before any other thread starts, so that none of them takes the signal.
pub fn watch(events: Sender<AgentEvent>) {
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    signals.thread_block().ok();
    let watcher = std::thread::Builder::new().spawn(move || {
        signals.wait().ok();
        events.send(AgentEvent::Stop).ok();
        std::thread::sleep(PATIENCE);
        // `exit` would run the driver's own clean-up, which may be stuck too.
        nix::sys::signal::raise(Signal::SIGKILL).ok();
    });
    if watcher.is_err() {
        signals.thread_unblock().ok();
    }
}

pub fn leave(node: &mut NodeContext) -> ! {
    let locked = node.record().gpus_with_ceilings();
    if !locked.is_empty() {
        node.is_agent = false;
        node.apply(&[], SyncStage::Pending, ReadScope::Telemetry(&locked))
            .map_err(log_error)
            .ok();
    }
    std::process::exit(0)
}
