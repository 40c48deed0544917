use super::*;
use crate::testing::*;

const N1: NodeIndex = NodeIndex(0);

fn one_node() -> Nodes {
    let mut nodes = Nodes::default();
    let mut report = report("n1", [200, 200]);
    nodes.enrol("n1");
    nodes.hear(N1, &report, NOW, later(20));
    nodes.take_inventory(N1, inventory(&["n1/0", "n1/1"]));
    nodes.take_states(N1, &mut report);
    nodes.take_changes();
    nodes
}

#[test]
fn nodes_are_listed_in_natural_order_whichever_came_first() {
    let mut nodes = Nodes::default();
    let indices = ["n10", "n2", "n10", "n1"].map(|name| nodes.enrol(name).0);
    assert_eq!(indices, [0, 1, 0, 2]);
    assert_eq!(
        Vec::from_iter(nodes.in_natural_order().map(|node| &node.name)),
        ["n1", "n2", "n10"]
    );
}

#[test]
fn a_report_with_no_news_but_the_draw_changes_nothing() {
    let mut nodes = one_node();
    let mut report = report("n1", [200, 200]);
    report.gpus[0].reading.as_mut().unwrap().draw = Some(libpower::units::Milliwatts(90_000));
    nodes.hear(N1, &report, later(1), later(21));
    nodes.take_inventory(N1, report.inventory.take().unwrap());
    nodes.take_states(N1, &mut report);
    assert_eq!(nodes.take_changes(), []);

    nodes.take_states(N1, &mut crate::testing::report("n1", [300, 200]));
    assert_eq!(nodes.take_changes(), [Change::Reading(N1)]);
}

#[test]
fn a_gpu_that_cannot_be_opened_stays_and_one_that_was_swapped_goes() {
    let mut nodes = one_node();
    nodes.take_inventory(
        N1,
        Inventory {
            unreadable: vec![GpuIndex(1)],
            ..inventory(&["new"])
        },
    );
    assert_eq!(
        Vec::from_iter(nodes[N1].gpus.iter().map(|gpu| &gpu.info.uuid)),
        ["new", "n1/1"]
    );
    assert_eq!(
        nodes.take_changes(),
        [Change::Gpus(N1, vec![None, Some(GpuSlot(N1, 1))])]
    );
}

#[test]
fn a_uuid_that_is_listed_twice_takes_over_only_one_old_gpu() {
    let mut nodes = one_node();
    nodes.take_inventory(N1, inventory(&["n1/0", "n1/0"]));
    assert_eq!(
        nodes.take_changes(),
        [Change::Gpus(N1, vec![Some(GpuSlot(N1, 0)), None])]
    );
}

#[test]
fn a_node_that_falls_silent_becomes_fixed_load_once() {
    let mut nodes = one_node();
    for (seconds, changes) in [
        (19, vec![]),
        (20, vec![Change::FixedLoad(N1)]),
        (21, vec![]),
    ] {
        nodes.notice_silence(later(seconds));
        assert_eq!(nodes.take_changes(), changes);
    }
}
