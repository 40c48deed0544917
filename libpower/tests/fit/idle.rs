//! What idle GPUs of 200 to 1000 W get under one rack.

use libpower::fit::idle::{IdleGpu, Resting, rest};
use libpower::topology::{NodeId, Topology};
use libpower::units::Watts;
use serde_json::json;

fn idle(levels: &[u32]) -> Vec<IdleGpu> {
    let gpus = levels.iter().map(|level| IdleGpu {
        node: NodeId(0),
        minimum: Watts(200),
        ceiling: Watts(1000),
        level: Watts(*level),
        is_out_of_reach: false,
        is_beside_raise: false,
    });
    gpus.collect()
}

fn rest_in(spare_w: u32, gpus: &[IdleGpu], evens_out: bool) -> (Vec<u32>, bool) {
    let rack = json!({
        "domains": [{"name": "rack", "limit_w": spare_w}],
        "nodes": [{"name": "n1", "base_w": 0, "parents": ["rack"]}],
    });
    let topology: Topology = serde_json::from_value(rack).expect("the rack is valid");
    let Resting { limits, is_uneven } =
        rest(&topology, &topology.limits(), &[0.0], gpus, evens_out);
    (limits.iter().map(|limit| limit.0).collect(), is_uneven)
}

#[test]
fn with_room_they_have_their_ceilings_at_once() {
    assert_eq!(
        rest_in(5000, &idle(&[200, 1000]), false),
        (vec![1000, 1000], false)
    );
}

#[test]
fn they_rise_and_give_up_a_finished_job_s_watts_only_when_evened_out() {
    let gpus = idle(&[1000, 1000, 600, 600]);
    assert_eq!(
        rest_in(3200, &gpus, false),
        (vec![1000, 1000, 600, 600], true)
    );
    assert_eq!(rest_in(3200, &gpus, true), (vec![800; 4], false));
}

#[test]
fn a_job_s_start_rewrites_few_of_them_and_those_on_its_own_node_first() {
    let mut gpus = idle(&[800; 100]);
    gpus[7].is_beside_raise = true;
    let (limits, _) = rest_in(100 * 800 - 500, &gpus, false);
    let moved = Vec::from_iter(limits.into_iter().enumerate().filter(|(_, it)| *it != 800));
    assert_eq!(moved, [(7, 397), (99, 703)]);
}

#[test]
fn evening_out_many_moves_only_enough_to_bring_all_near_their_share() {
    let mut gpus = idle(&[800; 100]);
    gpus[7].level = Watts(400);
    let (limits, is_uneven) = rest_in(100 * 800 - 400, &gpus, true);
    assert!(
        !is_uneven && limits.iter().all(|it| (756..=800).contains(it)),
        "{limits:?}"
    );
    assert_eq!(limits.iter().filter(|it| **it != 800).count(), 11);
}

#[test]
fn one_that_is_out_of_reach_leaves_its_share_to_the_others() {
    let mut gpus = idle(&[600, 600]);
    gpus[0].is_out_of_reach = true;
    assert_eq!(rest_in(1100, &gpus, true).0, [200, 900]);
    assert_eq!(rest_in(2000, &gpus, true).0, [1000, 1000]);
}

#[test]
fn whatever_they_have_they_never_take_more_than_is_spare() {
    let mut seed = 1_u32;
    for spare_w in (2400..13_000).step_by(37) {
        let levels = Vec::from_iter((0..12).map(|_| {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            200 + (seed >> 8) % 801
        }));
        for evens_out in [false, true] {
            let (limits, is_uneven) = rest_in(spare_w, &idle(&levels), evens_out);
            assert!(
                limits.iter().sum::<u32>() <= spare_w,
                "{levels:?} in {spare_w}"
            );
            assert!(!(evens_out && is_uneven), "{levels:?} in {spare_w}");
            let again = rest_in(spare_w, &idle(&limits), evens_out).0;
            assert_eq!(again, limits, "{levels:?} in {spare_w} never come to rest");
        }
    }
}
