//! What the server must notice in time, by the true clock: a node's silence or reboot, and an operation's deadline.

use ledger::{Ledger, views};
use libpower::protocol::operation::{Operation, OperationId};
use libpower::units::Timestamp;

use crate::clock::Clock;
use crate::server::TIMING;
use crate::site::{BASE_W, GPUS, NODES, RANGE};

/// The time to lower, and then to raise.
const OPERATION_MS: u64 = 10_000;
const REBOOT_MS: u64 = 10_000;

#[derive(Default)]
pub struct Liveness {
    /// By node, since the server started: its last report, or the last admission of a job there.
    heard: [Option<Timestamp>; NODES.len()],
    /// Those that are yet to end, each with the time from which its deadline counts.
    operations: Vec<(OperationId, Timestamp)>,
}

impl Liveness {
    pub fn note_heard(&mut self, node: usize, now: Timestamp) {
        self.heard[node] = Some(now);
    }

    fn is_silent(&self, node: usize, now: Timestamp) -> bool {
        self.heard[node].is_none_or(|heard| now.since(heard) >= TIMING.silent_after)
    }

    /// Whether this boot time tells that a silent node has rebooted since it was last heard.
    pub fn shows_reboot(&self, node: usize, at: Timestamp, clock: &Clock, now: Timestamp) -> bool {
        // A reboot takes its time, and the server compares slurmctld's clock with its own.
        let is_later = self.heard[node].is_some_and(|heard| at.0 > heard.0 + REBOOT_MS);
        is_later && self.is_silent(node, now) && clock.steps == 0
    }

    pub fn note_operation(&mut self, operation: &Operation, now: Timestamp) {
        self.operations.push((operation.operation_id.clone(), now));
    }

    /// An operation that has outlasted a restart gets its whole time again.
    pub fn note_restart(&mut self, ledger: &Ledger, now: Timestamp) {
        self.heard = Default::default();
        self.operations.retain_mut(|(id, since)| {
            *since = now;
            views::operation(ledger, id).is_ok()
        });
    }

    /// After a fit.
    pub fn check_operations(&mut self, ledger: &Ledger, now: Timestamp) {
        self.operations.retain(|(id, since)| {
            let is_open = views::operation(ledger, id).is_ok_and(|it| !it.completed);
            assert!(
                !is_open || now.0 < since.0 + OPERATION_MS,
                "an operation has outlasted its deadline: {id:?}"
            );
            is_open
        });
    }

    /// After a tick.
    pub fn check_silences(&self, ledger: &Ledger, now: Timestamp, wall: Timestamp) {
        for (node, name) in NODES.iter().enumerate() {
            if self.heard[node].is_some() && self.is_silent(node, now) {
                let shown = views::nodes(ledger, Some(&[(*name).to_owned()]), wall);
                assert!(
                    !shown.is_ok_and(|shown| shown[0].agent_alive),
                    "rule 9: a silent node is shown as alive: {name}"
                );
            }
        }
    }
}

/// Slurm has shown that a silent node has rebooted. False if the server knows none of its GPUs.
pub fn check_charged_for_reboot(ledger: &Ledger, node: usize, wall: Timestamp) -> bool {
    let view = views::topology_view(ledger, wall);
    if !view.gpu_floors_w.contains_key(NODES[node]) {
        return false;
    }
    let charge = view.nodes.iter().find(|it| it.name == NODES[node]).unwrap();
    assert!(
        charge.charge_w >= BASE_W + GPUS as f64 * RANGE.max.as_f64(),
        "rule 1: a rebooted node is not charged its default limits: {charge:?}"
    );
    true
}
