//! When a hook applies an answer, waits for a raise, or leaves the rest to the agent.

use std::time::Duration;

use super::OUTBOX_BATCH;
use crate::allocation::NodeAllocation;
use crate::protocol::sync::{DesiredState, NodeReport};
use crate::units::JobId;

/// Bounds a hook's exchanges on a node whose desired state keeps changing.
const MOST_ROUNDS: usize = 3;

/// One hook's rounds of report and answer.
#[derive(Debug)]
pub struct Exchange {
    /// A job whose settings are yet to be applied.
    starting: Option<JobId>,
    is_first_round: bool,
    rounds_left: usize,
    /// How long the server may hold its next answer.
    pub wait: Duration,
}

impl Exchange {
    pub fn new(starting: Option<JobId>) -> Exchange {
        Exchange {
            starting,
            is_first_round: true,
            rounds_left: MOST_ROUNDS,
            wait: Duration::ZERO,
        }
    }

    /// Whether the answer has to be applied. The starting job may wait for a raise for `time_left`.
    pub fn must_apply(
        &mut self,
        desired: &DesiredState,
        sent: &NodeReport,
        time_left: Duration,
    ) -> bool {
        let is_waiting = |allocation: &NodeAllocation| {
            Some(allocation.job.id) == self.starting && desired.is_waiting(&allocation.id)
        };
        self.wait = if sent.allocations.iter().any(is_waiting) {
            time_left
        } else {
            Duration::ZERO
        };
        // The rounds spent waiting do not count.
        self.rounds_left = self.rounds_left.saturating_sub(self.wait.is_zero().into());
        let is_starting = std::mem::take(&mut self.is_first_round) && self.starting.is_some();
        is_starting || desired.generation > sent.generation || is_full(sent) || !self.wait.is_zero()
    }

    pub fn is_over(&self) -> bool {
        self.rounds_left == 0
    }
}

/// Whether a report may have left more in the outbox.
fn is_full(report: &NodeReport) -> bool {
    report
        .allocations
        .iter()
        .filter(|allocation| !allocation.is_open())
        .count()
        >= OUTBOX_BATCH
}
