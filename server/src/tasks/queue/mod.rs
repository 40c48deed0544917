//! Keeps Slurm's licence in step with the budget, so that jobs wait for power in Slurm's own queue.
//!
//! | Module | Keeps |
//! |---|---|
//! | `table` | The watts that the Lua module asks for at submission |
//! | `counts` | What each running job holds, now that its GPUs are known |
//! | `reservations` | What the budget does not have, now or later |
//! | `first_in_line` | The watts for the job that has waited for them longest |
//!
//! All of that lasts without gpupowerd, so jobs still start while it is down.

mod counts;
mod first_in_line;
mod reservations;
mod round;
mod table;

use std::sync::Mutex;
use std::time::{Duration, Instant};

use host::log::LastError;
use libpower::protocol::status::NodeTrouble;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};

use crate::Server;
use crate::blocking::lock;
use round::Keeper;

/// Nothing tells gpupowerd of a submission, or of a reservation that someone has deleted.
const POLL: Duration = Duration::from_secs(2);
/// While jobs start without the licence, or one is about to get it.
const URGENT_POLL: Duration = Duration::from_millis(500);
/// The least pause after a round, as a multiple of its length. It spares a slurmctld with a long queue.
const REST_PER_ROUND: u32 = 3;
const LONGEST_REST: Duration = Duration::from_secs(15);
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// Fewer are no fault: a job may end while it is being changed, and slurmctld may restart.
const FAILURES_FOR_A_FAULT: u32 = 3;

#[derive(Default)]
pub struct QueueTask {
    /// Starts a round after the rest.
    changed: Notify,
    /// Starts one at once, for those in `waiting`.
    awaited: Notify,
    waiting: Mutex<Vec<oneshot::Sender<()>>>,
    faults: Mutex<Vec<String>>,
}

impl QueueTask {
    /// A job has started or ended.
    pub fn notice_change(&self) {
        self.changed.notify_one();
    }

    /// Lets a job that is submitted right after an admin's change meet that change in Slurm.
    pub async fn catch_up(&self) {
        let (sender, receiver) = oneshot::channel();
        lock(&self.waiting).push(sender);
        self.awaited.notify_one();
        timeout(LONGEST_WAIT, receiver).await.ok();
    }

    /// A fault is looked at again first, since it may have been mended a moment ago.
    pub async fn faults(&self) -> Vec<NodeTrouble> {
        if !lock(&self.faults).is_empty() {
            self.catch_up().await;
        }
        let messages = lock(&self.faults).clone();
        let faults = messages.into_iter().map(|message| NodeTrouble {
            nodes: "gpupowerd".to_owned(),
            message,
        });
        faults.collect()
    }

    async fn pause(&self, rest: Duration, poll: Duration) {
        let due = async {
            sleep(rest).await;
            let left = poll.saturating_sub(rest);
            timeout(left, self.changed.notified()).await.ok();
        };
        tokio::select! {
            () = due => {}
            () = self.awaited.notified() => {}
        }
    }
}

pub async fn run(server: &'static Server) {
    let task = &server.queue;
    let mut keeper = Keeper::default();
    let mut last_error = LastError::default();
    let mut failures = 0;
    let mut stored_table = None;
    loop {
        // Dropping a sender wakes whoever waits for it.
        let waiting = std::mem::take(&mut *lock(&task.waiting));
        let began = Instant::now();
        let result;
        (keeper, result) = keeper.round(server).await;
        if result.is_ok() && stored_table.as_ref() != Some(&keeper.table) {
            let text = keeper.table.clone();
            let stored = server.engine.change(move |state, _| {
                state.store.put_queue_table(text.as_deref())?;
                Ok(text)
            });
            stored_table = stored.await.ok();
        }
        let mut faults = keeper.faults();
        failures = if result.is_ok() { 0 } else { failures + 1 };
        if let Err(error) = result
            && failures >= FAILURES_FOR_A_FAULT
        {
            faults.push(format!(
                "Slurm's queue does not follow the power budget: {error}"
            ));
        }
        if faults.is_empty() {
            last_error.clear();
        } else {
            last_error.warn(faults.join("\n"));
        }
        *lock(&task.faults) = faults;
        drop(waiting);
        let rest = (began.elapsed() * REST_PER_ROUND).min(LONGEST_REST);
        let poll = if keeper.is_urgent() {
            URGENT_POLL
        } else {
            POLL
        };
        task.pause(rest, poll).await;
    }
}
