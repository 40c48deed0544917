use std::time::Duration;

use libpower::protocol::sync::NodeReport;

use super::*;
use crate::Ledger;
use crate::testing::*;

/// Asks for the same limit on every GPU of each node, whatever the budget says.
struct Greedy([u32; 2]);

impl Planner for Greedy {
    fn pool(&self, _: GpuSlot) -> Option<PoolId> {
        None
    }

    fn wanted(&self, _: &Cluster, GpuSlot(node, _): GpuSlot, _: Watts, _: Reason) -> WantedGrant {
        WantedGrant {
            limit: Some(Watts(self.0[node.0])),
            rank: 1 - node.0 as u32,
            has_deadline: true,
            ..WantedGrant::default()
        }
    }
}

fn issue(ledger: &mut Ledger, limits: [u32; 2]) -> [[u32; 2]; 2] {
    ledger.gate.reconsider_all();
    ledger
        .gate
        .issue_grants(&ledger.cluster, &Greedy(limits), NOW);
    NODES.map(|node| grants(ledger, node))
}

fn charges(ledger: &Ledger) -> Vec<f64> {
    ledger.gate.node_charges(&ledger.cluster).watts
}

/// n1 has 700 W on both GPUs, which fills the rack.
fn full_rack() -> Ledger {
    let mut ledger = idle_site(1800);
    assert_eq!(issue(&mut ledger, [700, 200]), [[700, 700], [200, 200]]);
    read_back(&mut ledger, "n1", [700, 700]);
    ledger
}

#[test]
fn no_plan_gets_a_raise_past_the_limit_and_the_most_important_goes_first() {
    let mut ledger = idle_site(2300);
    assert_eq!(issue(&mut ledger, [700, 700]), [[700, 200], [700, 700]]);
    assert_eq!(charges(&ledger), [900.0, 1400.0]);
    assert_eq!(
        ledger.gate.of(GpuSlot(NodeIndex(0), 1)).reason,
        Reason::Blocked
    );
    assert!(ledger.gate.take_changes().contains(&Change::NeedsFsync));
}

#[test]
fn a_lowering_frees_its_watts_only_once_it_is_acknowledged_and_read_back() {
    let mut ledger = full_rack();
    let before = ledger.gate.generation(NodeIndex(0));
    let still_waiting = [[200, 200], [200, 200]];
    assert_eq!(issue(&mut ledger, [200, 700]), still_waiting);
    assert_eq!(
        ledger.gate.of(GpuSlot(NodeIndex(1), 0)).reason,
        Reason::Waiting
    );

    take(
        &mut ledger,
        NodeReport {
            generation: before,
            ..report("n1", [200, 200])
        },
    );
    assert_eq!(issue(&mut ledger, [200, 700]), still_waiting);
    read_back(&mut ledger, "n1", [700, 700]);
    assert_eq!(issue(&mut ledger, [200, 700]), still_waiting);
    read_back(&mut ledger, "n1", [200, 200]);
    assert_eq!(issue(&mut ledger, [200, 700]), [[200, 200], [700, 700]]);
}

#[test]
fn a_gpu_that_misses_its_deadline_is_overdue_until_it_has_come_down() {
    let mut ledger = full_rack();
    issue(&mut ledger, [200, 200]);
    assert!(ledger.gate.tick(&ledger.cluster.nodes, later(4)).is_empty());
    assert_eq!(
        ledger.gate.tick(&ledger.cluster.nodes, later(5)),
        ["n1", "n1"]
    );
    read_back(&mut ledger, "n1", [200, 700]);
    let overdue = ledger
        .gate
        .on(NodeIndex(0))
        .iter()
        .map(|gated| gated.is_overdue);
    assert_eq!(Vec::from_iter(overdue), [false, true]);
}

#[test]
fn beneath_an_excess_a_grant_that_was_not_taken_up_is_taken_back() {
    let mut ledger = idle_site(1800);
    issue(&mut ledger, [700, 200]);
    read_back(&mut ledger, "n2", [700, 700]);
    assert_eq!(issue(&mut ledger, [700, 200]), [[200, 200], [200, 200]]);
}

#[test]
fn a_restore_is_charged_before_the_node_hears_of_it() {
    let mut ledger = idle_site(1800);
    ledger
        .gate
        .charge_for_restore(&ledger.cluster.nodes[NodeIndex(0)], NOW);
    assert_eq!(charges(&ledger), [1400.0, 400.0]);
}

#[test]
fn a_generation_newer_than_the_database_shows_a_backup() {
    let node = NodeIndex(0);
    for (reported, is_backup) in [(50, false), (51, true)] {
        let mut gate = Gate::new(Generation(50), Term::default(), NOW);
        gate.load_node(node, Generation(40), Vec::new());
        assert_eq!(gate.acknowledge(node, Generation(reported), NOW), is_backup);
        assert!(gate.generation(node) > Generation(reported));
    }
}

#[test]
fn a_backlog_at_the_server_puts_a_deadline_off_but_not_for_ever() {
    let seconds = |count| NOW + Duration::from_secs(count);
    for (backlog_s, missed_at_s) in [(0, 5), (7, 8), (60, 15)] {
        let mut ledger = full_rack();
        issue(&mut ledger, [200, 200]);
        let missed = (1..60).find(|second| {
            if *second <= backlog_s {
                ledger
                    .gate
                    .note_backlog(&ledger.cluster.timing, seconds(*second));
            }
            let nodes = &ledger.cluster.nodes;
            !ledger.gate.tick(nodes, seconds(*second)).is_empty()
        });
        assert_eq!(missed, Some(missed_at_s));
    }
}
