//! How an agent spares the server: it repeats no inventory, waits out a backlog, and backs off.

use std::time::Duration;

use crate::gpu::Inventory;
use crate::gpu::mig::MigInventory;
use crate::protocol::sync::{DesiredState, NodeReport};

/// How long an agent waits beyond its long poll. Giving up sooner would only lengthen the server's queue.
pub const PATIENCE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MOST_DOUBLINGS: u32 = 2;

#[derive(Debug, Default)]
pub struct Pace {
    /// The inventory that the server has, or is being sent.
    sent: Option<Inventory>,
    mig_inventory: Option<MigInventory>,
    failures: u32,
}

impl Pace {
    /// Leaves the inventory and the survey out of a report if the server has them.
    pub fn shorten(&mut self, mut report: NodeReport) -> NodeReport {
        if report.inventory == self.sent {
            report.inventory = None;
        } else {
            self.sent.clone_from(&report.inventory);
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
        (self.sent, self.mig_inventory) = (None, None);
    }

    pub fn answered(&mut self, desired: &DesiredState) {
        self.failures = 0;
        if !desired.has_inventory {
            self.sent = None;
        }
        if desired.mig.wants_inventory {
            self.mig_inventory = None;
        }
    }

    /// The pause before the next try. `jitter` is any number that differs between nodes.
    pub fn failed(&mut self, jitter: u64) -> Duration {
        let pause = FIRST_PAUSE * (1 << self.failures.min(MOST_DOUBLINGS));
        *self = Pace {
            sent: None,
            mig_inventory: None,
            failures: self.failures.saturating_add(1),
        };
        pause + pause * (jitter % 100) as u32 / 100
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_inventory_is_sent_whenever_the_server_may_lack_it() {
        let mut pace = Pace::default();
        let sends = |pace: &mut Pace, driver: &str| {
            let inventory = Some(Inventory {
                driver: driver.into(),
                ..Inventory::default()
            });
            pace.shorten(NodeReport {
                inventory,
                ..NodeReport::default()
            })
            .inventory
            .is_some()
        };
        assert_eq!(
            [
                sends(&mut pace, "a"),
                sends(&mut pace, "a"),
                sends(&mut pace, "b")
            ],
            [true, false, true]
        );
        pace.failed(0);
        assert!(sends(&mut pace, "b"));
        pace.answered(&DesiredState::default());
        assert!(sends(&mut pace, "b"));
    }
}
