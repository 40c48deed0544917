//! The controller against GPUs that draw the lower of their demand and their limit, and the model around it.

use cli::simulation::{Arrivals, BusyPattern, Scenario, SimCluster, Strategy, TraceJob, replay};
use libpower::fit::{Demand, fit, ration_floors};
use libpower::gpu::LimitRange;
use libpower::steering::{Batch, DemandEstimate, DrawSample, steer};
use libpower::topology::{Loads, NodeId, Topology};
use libpower::units::{Amount, Watts};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

const RANGE: LimitRange = LimitRange {
    min: Watts(100),
    max: Watts(400),
};

/// The limit after each demand, for a job that is given just what it wants.
fn limits_after(demands_w: impl IntoIterator<Item = f32>) -> Vec<u32> {
    let mut estimate = DemandEstimate::default();
    let step = |demand_w: f32| {
        let (limit, mut look) = (estimate.want(RANGE.min, RANGE.max), DrawSample::default());
        look.add(demand_w.min(limit.0 as f32), limit, RANGE.max);
        estimate.step(look);
        estimate.want(RANGE.min, RANGE.max).0
    };
    demands_w.into_iter().map(step).collect()
}

fn changes(limits: &[u32]) -> usize {
    limits.windows(2).filter(|pair| pair[0] != pair[1]).count()
}

#[test]
fn watts_are_given_up_slowly_and_taken_back_at_once() {
    let limits = limits_after([[390.0; 2].as_slice(), &[60.0; 6], &[390.0]].concat());
    assert_eq!(limits, [400, 400, 400, 400, 150, 100, 100, 100, 400]);
}

#[test]
fn a_noisy_but_steady_draw_moves_no_limit() {
    for level_w in (60..400).step_by(7) {
        let noisy = (0..200).map(|step| level_w as f32 * [1.0, 0.98, 1.02, 1.01, 0.99][step % 5]);
        let limits = limits_after(noisy);
        assert_eq!(changes(&limits[15..]), 0, "at {level_w} W: {limits:?}");
        assert!(limits[199] > level_w && limits[199] <= (level_w * 13 / 10).max(100));
    }
}

#[test]
fn a_job_with_short_regular_pauses_soon_keeps_its_watts() {
    for period in 2..=7 {
        let bursts = (0..120).map(|step| if step % period == 0 { 390.0 } else { 60.0 });
        assert_eq!(
            limits_after(bursts)[30..],
            [400; 90],
            "every {period} steps"
        );
    }
}

fn racks(limits_w: [u32; 3]) -> Topology {
    let [row, a, b] = limits_w;
    serde_json::from_value(json!({
        "domains": [
            {"name": "row", "limit_w": row},
            {"name": "a", "limit_w": a, "efficiency": 0.93, "parents": ["row"]},
            {"name": "b", "limit_w": b, "parents": ["row"]},
        ],
        "nodes": [
            {"name": "n0", "base_w": 50, "parents": ["a"]},
            {"name": "n1", "parents": ["a", "b"]},
            {"name": "n2", "parents": ["b"]},
        ],
    }))
    .expect("a valid topology")
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn steering_keeps_every_limit_and_takes_only_what_is_unused(
        limits_w in [2800..9000u32, 2600..6000u32, 2600..6000u32],
        parts in prop::collection::vec((0..3u32, 0..4u32, 1..4u32, 100..=400u32), 1..9),
    ) {
        let topology = racks(limits_w);
        let (limits, fixed) = (topology.limits(), topology.base_loads());
        let fit = |demands: &[Demand]| fit(&topology, &limits, &fixed, demands);
        let (mut demands, mut wants) = (Vec::new(), Vec::new());
        for (node, group, gpus, want) in parts {
            let (node, rank) = (NodeId(node), u64::from(group % 2));
            let demand = Demand { node, group, rank, floor: Watts(200), target: RANGE.max };
            demands.extend((0..gpus).map(|_| demand));
            wants.resize(demands.len(), Watts(want));
        }
        let mut rationed = demands.clone();
        ration_floors(&mut rationed, |_, demand| (RANGE.min, demand.rank), fit);
        let mut batches: Vec<Batch> = Vec::new();
        for ((demand, fitted), want) in demands.into_iter().zip(fit(&rationed).caps).zip(wants) {
            let may_join = batches.last().is_some_and(|last| last.want == want);
            Batch::add(&mut batches, demand, fitted, may_join);
            batches.last_mut().expect("just added").want = want;
        }

        steer(&mut batches, fit);
        let mut loads = Loads::new(&topology, &limits, &fixed);
        let is_anyone_short = batches.iter().any(|batch| batch.want > batch.fitted);
        for batch in &batches {
            let watts = f64::from(batch.cap.0 * batch.gpus);
            prop_assert_eq!(loads.try_add(batch.demand.node, watts), Ok(()));
            prop_assert!(batch.cap >= batch.want.min(batch.fitted));
            prop_assert!(batch.cap <= batch.want.max(batch.fitted));
            prop_assert!(is_anyone_short || batch.cap == batch.fitted);
        }
    }
}

#[test]
fn phases_reproduce_the_acme_distribution() {
    let mut draws_w = Vec::new();
    for seed in 0..200 {
        let mut phases = BusyPattern::default().phases(seed);
        for _ in 0..200 {
            draws_w.push(phases.level * 400.0);
            phases.advance(120.0);
        }
    }
    // From the published quantiles of both clusters.
    for (watts, share_beneath) in [(70.0, 0.29), (100.0, 0.51), (200.0, 0.66), (380.0, 0.81)] {
        let beneath = draws_w.iter().filter(|draw| **draw < watts).count();
        let share = beneath as f64 / draws_w.len() as f64;
        assert!(
            (share - share_beneath).abs() < 0.02,
            "{share} lie beneath {watts} W"
        );
    }
}

#[test]
fn on_a_full_cluster_steering_comes_between_a_fixed_share_and_foresight() {
    let job = |gpus| TraceJob {
        submitted_s: 0.0,
        duration_s: 7000.0 / gpus as f64,
        gpus,
    };
    let jobs = [1, 1, 2, 4].map(job);
    let site = racks([9000, 3600, 4000]);
    for site in [None, Some(&site)] {
        let cluster = SimCluster::new(site, 24, RANGE, Amount::percent(70)).unwrap();
        let scenario = Scenario {
            jobs: &jobs,
            cluster: &cluster,
            workload: BusyPattern::default(),
            arrivals: Arrivals::Saturated { window_s: 14_400.0 },
        };
        let results = Strategy::ALL.map(|strategy| replay(scenario, strategy, |_| {}));
        let work = results.each_ref().map(|result| result.work_gpu_h);
        let [uncapped, fewer, equal, fitted, steered, foresight] = work;
        assert!(uncapped <= 96.0 && uncapped > 95.8, "{work:?}");
        assert!(fewer < equal && equal.max(fitted) < steered, "{work:?}");
        assert!(
            steered < foresight && steered > 0.99 * foresight,
            "{work:?}"
        );
        for capped in &results[1..] {
            assert!(capped.peak_w <= capped.peak_charge_w);
            assert!(capped.peak_charge_w <= cluster.budget_w + 1e-6);
        }
    }
}
