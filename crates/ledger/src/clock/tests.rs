use libpower::clock::{ClockStep, Uptime};
use libpower::protocol::groups::{GroupChange, Terms};
use libpower::units::Timestamp;

use super::*;
use crate::node_index::NodeIndex;
use crate::testing::*;

const STEPS: [ClockStep; 2] = [ClockStep(600_000), ClockStep(-600_000)];

/// Lets these seconds have passed since `NOW`, on a clock that has stepped meanwhile.
fn pass(ledger: &mut Ledger, seconds: u64, step: ClockStep) -> Timestamp {
    let wall = later(seconds) + step;
    let uptime = Uptime {
        uptime_ns: seconds * 1_000_000_000,
        ..Uptime::default()
    };
    ledger.follow_clock(&NodeTime { wall, uptime });
    ledger.tick(wall);
    ledger.settle(wall);
    wall
}

#[test]
fn a_node_falls_silent_after_the_same_time() {
    for step in STEPS {
        let mut ledger = idle_site(1800);
        pass(&mut ledger, 0, ClockStep(0));
        for (seconds, is_silent) in [(19, false), (20, true)] {
            let now = pass(&mut ledger, seconds, step);
            let node = &ledger.cluster.nodes[NodeIndex(0)];
            assert_eq!(node.is_silent(), is_silent);
            assert_eq!(ledger.cluster.agent_is_alive(node, now), !is_silent);
        }
    }
}

#[test]
fn a_lowering_misses_its_deadline_after_the_same_time() {
    for step in STEPS {
        let mut ledger = idle_site(1800);
        read_back(&mut ledger, "n1", [700, 700]);
        pass(&mut ledger, 0, ClockStep(0));
        for (seconds, is_overdue) in [(4, false), (5, true)] {
            pass(&mut ledger, seconds, step);
            assert_eq!(ledger.gate.on(NodeIndex(0))[0].is_overdue, is_overdue);
        }
    }
}

#[test]
fn an_operation_waits_for_its_nodes_for_the_same_time() {
    for step in STEPS {
        let mut ledger = idle_site(1800);
        pass(&mut ledger, 0, ClockStep(0));
        create_group(&mut ledger, "n1");
        let operation = change_group(&mut ledger, GroupChange::Activate, Terms::default());
        let id = operation.unwrap().operation_id;
        for (seconds, is_over) in [(4, false), (19, true)] {
            pass(&mut ledger, seconds, step);
            assert_eq!(ledger.operations.known(&id).unwrap().completed, is_over);
        }
    }
}
