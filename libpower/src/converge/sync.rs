//! A node's side of a sync, in which it sends a report and the server answers with a desired state.

use std::time::Duration;

use crate::gpu::Inventory;
use crate::gpu::mig::MigInventory;
use crate::protocol::sync::{DesiredState, NodeReport};
use crate::units::JobId;

/// Bounds a hook's exchanges on a node whose desired state keeps changing.
const MOST_ROUNDS: usize = 3;

/// The most ended allocations in one report.
pub(super) const OUTBOX_BATCH: usize = 64;

/// How far the sync has come when a step begins.
pub enum SyncStage {
    /// Only record: the server's answer comes before any write.
    AboutToAsk,
    /// Write what is safe without an answer, which is yet to be asked for.
    Pending,
    /// The server's answer to this report.
    Answered(Box<DesiredState>, Box<NodeReport>),
    Down,
}

impl SyncStage {
    pub fn answered(desired: DesiredState, sent: NodeReport) -> SyncStage {
        SyncStage::Answered(Box::new(desired), Box::new(sent))
    }
}

/// Decides when a hook applies an answer, waits for a raise, or leaves the rest to the agent.
#[derive(Debug)]
pub struct HookSyncState {
    /// A job whose settings are yet to be applied.
    starting: Option<JobId>,
    is_first_round: bool,
    rounds_left: usize,
    /// How long the server may hold its next answer.
    pub wait: Duration,
}

impl HookSyncState {
    pub fn new(starting: Option<JobId>) -> HookSyncState {
        HookSyncState {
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
        let is_waiting = sent.allocations.iter().any(|allocation| {
            Some(allocation.job.id) == self.starting && desired.is_waiting(&allocation.id)
        });
        self.wait = if is_waiting {
            time_left
        } else {
            Duration::ZERO
        };
        // The rounds spent waiting do not count.
        if self.wait.is_zero() {
            self.rounds_left = self.rounds_left.saturating_sub(1);
        }
        let is_starting = std::mem::take(&mut self.is_first_round) && self.starting.is_some();
        is_starting || desired.generation > sent.generation || is_full(sent) || !self.wait.is_zero()
    }

    pub fn is_over(&self) -> bool {
        self.rounds_left == 0
    }
}

/// Whether a report may have left more in the outbox.
fn is_full(report: &NodeReport) -> bool {
    let ended = report.allocations.iter().filter(|it| !it.is_open());
    ended.count() >= OUTBOX_BATCH
}

/// How long an agent waits beyond its long poll. Giving up sooner would only lengthen the server's queue.
pub const AGENT_PATIENCE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MOST_DOUBLINGS: u32 = 2;

/// Lets an agent spare the server: it repeats no inventory, and backs off after a failure.
#[derive(Debug, Default)]
pub struct AgentSyncState {
    /// The inventory that the server has, or is being sent.
    inventory: Option<Inventory>,
    mig_inventory: Option<MigInventory>,
    failures: u32,
}

impl AgentSyncState {
    /// Leaves the two inventories out of a report if the server has them.
    pub fn shorten(&mut self, mut report: NodeReport) -> NodeReport {
        if report.inventory == self.inventory {
            report.inventory = None;
        } else {
            self.inventory.clone_from(&report.inventory);
        }
        if report.mig_inventory == self.mig_inventory {
            report.mig_inventory = None;
        } else {
            self.mig_inventory.clone_from(&report.mig_inventory);
        }
        report
    }

    /// Another report may have overtaken the last one, so the next says everything again.
    pub fn forget(&mut self) {
        self.inventory = None;
        self.mig_inventory = None;
    }

    pub fn answered(&mut self, desired: &DesiredState) {
        self.failures = 0;
        if !desired.has_inventory {
            self.inventory = None;
        }
        if desired.mig.wants_inventory {
            self.mig_inventory = None;
        }
    }

    /// The pause before the next try. `jitter` is any number that differs between nodes.
    pub fn failed(&mut self, jitter: u64) -> Duration {
        let pause = FIRST_PAUSE * (1 << self.failures.min(MOST_DOUBLINGS));
        self.forget();
        self.failures = self.failures.saturating_add(1);
        pause + pause * (jitter % 100) as u32 / 100
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_inventory_is_sent_whenever_the_server_may_lack_it() {
        let mut sync = AgentSyncState::default();
        let sends = |sync: &mut AgentSyncState, driver: &str| {
            let inventory = Some(Inventory {
                driver: driver.into(),
                ..Inventory::default()
            });
            sync.shorten(NodeReport {
                inventory,
                ..NodeReport::default()
            })
            .inventory
            .is_some()
        };
        assert_eq!(
            [
                sends(&mut sync, "a"),
                sends(&mut sync, "a"),
                sends(&mut sync, "b")
            ],
            [true, false, true]
        );
        sync.failed(0);
        assert!(sends(&mut sync, "b"));
        sync.answered(&DesiredState::default());
        assert!(sends(&mut sync, "b"));
    }
}
