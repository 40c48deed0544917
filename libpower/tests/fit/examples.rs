//! Cases whose answers can be worked out by hand.

use libpower::fit::fit;
use libpower::topology::{DomainId, Excess};

use crate::case::Case;

const NONE: f64 = f64::INFINITY;

/// A row over a tight rack and a roomy one. Group 0 spans both.
fn two_racks(row_w: f64, gap_in_tight_rack: u32) -> Case {
    let mut case = Case::default();
    case.domain("row", row_w, &[]);
    case.domain("tight", 400.0, &["row"]);
    case.domain("roomy", NONE, &["row"]);
    let (tight, roomy) = (case.node(0.0, &["tight"]), case.node(0.0, &["roomy"]));
    case.gpu(tight, 0, 0, 300, 300 + gap_in_tight_rack);
    case.gpu(roomy, 0, 0, 300, 700);
    case.gpu(roomy, 1, 1, 300, 700);
    case
}

#[test]
fn watts_that_cannot_speed_a_group_up_go_to_other_groups_first() {
    assert_eq!(two_racks(1400.0, 400).caps(), [400, 400, 600]);
    let case = two_racks(1600.0, 400);
    assert_eq!(case.caps(), [400, 500, 700]);
    assert_eq!(
        case.fit().limited_by,
        [Some(DomainId(1)), Some(DomainId(0)), None]
    );
}

#[test]
fn a_gpu_at_its_target_beneath_a_full_domain_stops_its_group() {
    let mut case = two_racks(1400.0, 0);
    assert_eq!(case.caps(), [300, 700, 400]);
    case.description.nodes[0].base_w = 100.0;
    assert_eq!(case.caps(), [300, 300, 700]);
}

#[test]
fn the_rest_is_fitted_where_some_floors_do_not_fit() {
    let mut case = two_racks(1500.0, 400);
    case.description.nodes[0].base_w = 150.0;
    assert_eq!(case.caps(), [300, 350, 700]);
    let (domain, watts) = (DomainId(1), 50.0);
    assert_eq!(case.fit().overloaded, [Excess { domain, watts }]);
}

#[test]
fn a_node_of_unknown_load_holds_its_domains_at_their_floors() {
    let case = two_racks(NONE, 400);
    let topology = case.topology();
    let fit = fit(
        &topology,
        &topology.limits(),
        &[f64::INFINITY, 0.0],
        &case.gpus,
    );
    assert_eq!(
        Vec::from_iter(fit.caps.iter().map(|cap| cap.0)),
        [300, 700, 700]
    );
    assert_eq!(fit.overloaded.len(), 1);
}

#[test]
fn one_group_number_at_two_ranks_is_two_groups() {
    let mut case = two_racks(1400.0, 400);
    case.gpus[2].group = 0;
    assert_eq!(case.caps(), [400, 400, 600]);
}

/// 20,000 GPUs on three shelves at 95%, beneath a limit that gives each exactly `each_w`.
fn hall(each_w: f64) -> Case {
    let mut case = Case::default();
    case.domain("hall", 20_000.0 * each_w / 0.95, &[]);
    for shelf in ["a", "b", "c"] {
        case.domain(shelf, NONE, &["hall"]).efficiency = 0.95;
    }
    for group in 0..2500 {
        let node = case.node(0.0, &["a", "b", "c"]);
        (0..8).for_each(|_| case.gpu(node, group, 0, 200, 900));
    }
    case
}

#[test]
fn a_whole_answer_loses_no_watt_and_passes_the_gate() {
    for each_w in [209, 380, 513, 893] {
        let case = hall(f64::from(each_w));
        assert!(case.caps().iter().all(|cap| *cap == each_w), "{each_w}");
        let mut loads = case.loads_at_floors();
        for gpu in &case.gpus {
            assert_eq!(loads.try_add(gpu.node, f64::from(each_w - 200)), Ok(()));
        }
        assert_eq!(loads.headroom(DomainId(0)), 0.0);
        assert!(loads.try_add(case.gpus[0].node, 0.001).is_err());
    }
}

#[test]
fn an_answer_just_short_of_whole_rounds_down() {
    assert!(hall(512.999_999_9).caps().iter().all(|cap| *cap == 512));
}

#[test]
fn a_very_deep_chain_and_a_ladder_of_many_paths_are_fitted() {
    let mut chain = Case::default();
    chain.domain("0", 650.0, &[]);
    for level in 1..=30_000 {
        chain.domain(&level.to_string(), NONE, &[&(level - 1).to_string()]);
    }
    let node = chain.node(100.0, &["30000"]);
    chain.gpu(node, 0, 0, 300, 700);
    assert_eq!(chain.caps(), [550]);

    let mut ladder = Case::default();
    ladder.domain("l0", 250.0, &[]);
    ladder.domain("r0", 300.0, &[]);
    for level in 1..=200 {
        let above = [format!("l{}", level - 1), format!("r{}", level - 1)];
        for side in ["l", "r"] {
            ladder.domain(&format!("{side}{level}"), NONE, &[&above[0], &above[1]]);
        }
    }
    let node = ladder.node(0.0, &["l200"]);
    ladder.gpu(node, 0, 0, 300, 700);
    assert_eq!(ladder.caps(), [500]);
}

/// Two sides, each a UPS over two PDUs, and a dual-corded node on each pair of PDUs.
fn two_sides() -> Case {
    let mut case = Case::default();
    for side in ["A", "B"] {
        case.domain(side, 1000.0, &[]);
        case.domain(&format!("{side}1"), 450.0, &[side]);
        case.domain(&format!("{side}2"), 600.0, &[side]);
    }
    for (group, parents) in [(0, ["A1", "B1"]), (1, ["A2", "B2"])] {
        let node = case.node(0.0, &parents);
        case.gpu(node, group, 0, 300, 700);
    }
    case
}

#[test]
fn a_redundant_domain_keeps_room_for_the_other_side() {
    let mut case = two_sides();
    assert_eq!(case.caps(), [700, 700]);
    case.description.domains[0].redundant = true;
    assert_eq!(case.caps(), [500, 500]);
    let loads = case.loads_at_floors();
    assert_eq!(
        (loads.load(DomainId(0)), loads.headroom(DomainId(0))),
        (300.0, 400.0)
    );
}

#[test]
fn every_limit_holds_when_a_feed_is_lost() {
    let mut case = two_sides();
    case.description.domains[3].feed = Some("B".to_owned());
    assert_eq!(case.caps(), [450, 550]);
}
