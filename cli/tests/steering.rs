//! The controller against GPUs that draw the lower of their demand and their limit, and the model around it.

use cli::simulation::{
    Arrivals, Hardware, Scenario, SimCluster, Strategy, TraceJob, Workload, replay,
};
use libpower::fit::{Demand, fit, ration_floors};
use libpower::gpu::LimitRange;
use libpower::steering::{Batch, DemandEstimate, DrawSample, GpuDraw, steer};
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
        // A capped GH200 draws no more than this share of its limit, so only its clock shows it.
        let is_held_back = demand_w > limit.0 as f32;
        let mean_w = if is_held_back {
            0.947 * limit.0 as f32
        } else {
            demand_w
        };
        look.add(
            GpuDraw {
                mean_w,
                busy: 1.0,
                is_held_back,
                limit,
            },
            RANGE.max,
        );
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

#[test]
fn a_job_that_woke_and_fell_back_to_its_old_draw_lends_again() {
    let limits = limits_after([[90.0; 20].as_slice(), &[500.0; 5], &[90.0; 20]].concat());
    assert_eq!((limits[19], limits[24], limits[44]), (101, 400, 101));
}

/// The share of its speed that a job loses if it has only what it wants. Its bursts are too short for any mean to show.
fn loss_of_bursts(burst_w: f32, busy: f32, utilization: f32) -> f32 {
    let (mut estimate, mut work) = (DemandEstimate::default(), 0.0);
    for step in 0..400 {
        let limit = estimate.want(RANGE.min, RANGE.max);
        let supplied = (limit.0 as f32 / burst_w).min(1.0);
        // The bursts slow down as much as their power falls, which is worse than on any real card.
        let time = busy / supplied + 1.0 - busy;
        work += 1.0 / time;
        // The clock is read at one instant, which may fall between two bursts.
        let is_in_burst = (step as f32 * 0.618).fract() < busy;
        let draw = GpuDraw {
            mean_w: (busy * burst_w + (1.0 - busy) * 60.0) / time,
            busy: utilization,
            is_held_back: is_in_burst && supplied < 0.985,
            limit,
        };
        let mut look = DrawSample::default();
        look.add(draw, RANGE.max);
        estimate.step(look);
    }
    1.0 - work / 400.0
}

#[test]
fn lending_costs_a_job_with_short_bursts_at_most_two_percent() {
    for burst_w in (150..=400).step_by(10) {
        for busy in (50..=100).step_by(5).map(|percent| percent as f32 / 100.0) {
            // A GPU that waits in a kernel between its bursts is shown as fully used.
            for utilization in [busy, 1.0] {
                let loss = loss_of_bursts(burst_w as f32, busy, utilization);
                assert!(
                    loss <= 0.02,
                    "{loss} at {burst_w} W, {busy} busy, shown as {utilization}"
                );
            }
        }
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
fn the_quiet_cluster_reproduces_the_acme_distribution() {
    let (quiet, mut draws_w) = (Workload::quiet(), Vec::new());
    assert!((quiet.busy_share() - 0.34).abs() < 0.005 && Workload::busy().busy_share() > 0.9);
    for seed in 0..4000 {
        let mut phases = quiet.phases(seed);
        for _ in 0..20 {
            draws_w.push(phases.draw_w(phases.peak * 400.0, 400.0));
            phases.advance(120.0);
        }
    }
    // From the published quantiles of both clusters.
    for (watts, share_beneath) in [(70.0, 0.29), (100.0, 0.51), (200.0, 0.66), (300.0, 0.72)] {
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
    for site in [None, Some(site)] {
        let cluster =
            SimCluster::new(&Hardware::spread(site, &[RANGE; 24]), Amount::percent(70)).unwrap();
        let scenario = Scenario {
            jobs: &jobs,
            cluster: &cluster,
            workload: &Workload::quiet(),
            arrivals: Arrivals::Saturated { window_s: 14_400.0 },
        };
        let results = Strategy::ALL.map(|strategy| replay(scenario, strategy, |_| {}));
        let work = results.each_ref().map(|result| result.work_gpu_h);
        let [uncapped, fewer, equal, fitted, steered, foresight] = work;
        assert!(uncapped <= 96.0 && uncapped > 95.8, "{work:?}");
        assert!(fewer < equal && equal.max(fitted) < steered, "{work:?}");
        assert!(
            steered < foresight && steered > 0.98 * foresight,
            "{work:?}"
        );
        for capped in &results[1..] {
            assert!(capped.peak_w <= capped.peak_charge_w);
            assert!(capped.peak_charge_w <= cluster.budget_w + 1e-6);
        }
    }
}
