use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::allocation::{AllocatedGpu, EndedBy, Ending};
use crate::clock::Uptime;
use crate::counters::{CounterTotals, Counters};
use crate::protocol::sync::{GpuState, NodeReport};

const UUID: &str = "GPU-0";

fn at(second: u64) -> Timestamp {
    Timestamp(second * 1000)
}

fn new_usage(by: Grouping, window: Interval, owner: Option<u32>) -> Usage {
    let query = UsageQuery {
        by,
        window,
        ..UsageQuery::default()
    };
    Usage::new(query, owner, AccountTree::new(), &Tariffs::default())
}

fn seconds(from: u64, until: u64) -> Interval {
    Interval {
        from: at(from),
        until: at(until),
    }
}

/// Of one GPU, from the second and the counter's joules at its start and its last reading.
fn open_allocation(first: (u64, u64), last: (u64, u64)) -> NodeAllocation {
    let counters = |joules| Counters {
        energy_mj: Some(joules * 1000),
        throttled_ns: Some(joules * 1_000_000),
    };
    let mut totals = CounterTotals::start(counters(first.1), at(first.0));
    if last != first {
        totals.advance(counters(last.1), at(last.0));
    }
    NodeAllocation {
        node: "n1".into(),
        started: at(first.0),
        gpus: vec![AllocatedGpu {
            uuid: UUID.into(),
            totals,
            ..AllocatedGpu::default()
        }],
        ..NodeAllocation::default()
    }
}

fn allocation(first: (u64, u64), last: (u64, u64)) -> NodeAllocation {
    NodeAllocation {
        ending: Some(Ending {
            at: at(last.0),
            by: EndedBy::Epilog,
        }),
        ..open_allocation(first, last)
    }
}

fn shared(mut allocation: NodeAllocation) -> NodeAllocation {
    allocation.gpus[0].shared = true;
    allocation
}

/// Each allocation is one run of its own user, whose uid is its place. It is second 1000.
fn report(allocations: &[NodeAllocation], window: Interval, owner: Option<u32>) -> UsageReport {
    let mut usage = new_usage(Grouping::User, window, owner);
    for (uid, allocation) in (0..).zip(allocations) {
        let mut run = Run::default();
        (run.id, run.job.uid, run.job.user) = (GroupId(uid.into()), uid, format!("u{uid}"));
        usage.add_run(&run, [allocation], at(1000));
    }
    usage.finish()
}

/// GPU-seconds, joules and unmeasured GPU-seconds.
fn figures(row: &Row) -> (f64, Option<f64>, f64) {
    (
        (row.gpu_hours * 3600.0).round(),
        row.energy_kwh.map(|kwh| (kwh * 3.6e6).round()),
        (row.unmeasured_gpu_hours * 3600.0).round(),
    )
}

#[test]
fn a_run_across_the_edge_is_split_by_time() {
    let allocations = [allocation((100, 0), (200, 40_000))];
    let early = report(&allocations, seconds(0, 125), None).total;
    assert_eq!(figures(&early), (25.0, Some(10_000.0), 0.0));
    assert_eq!((early.jobs, early.mean_power_w), (1, Some(400.0)));
    assert_eq!(early.throttled_hours, Some(10.0 / 3600.0));
    for window in [seconds(0, 100), seconds(200, 300)] {
        assert_eq!(report(&allocations, window, None).rows, []);
    }
}

#[test]
fn what_was_not_measured_is_missing() {
    let mut unread = allocation((0, 0), (50, 1));
    unread.gpus[0].totals = CounterTotals::start(Counters::default(), at(0));
    let mut unmapped = allocation((0, 0), (50, 1));
    unmapped.gpus.clear();
    let reset = allocation((0, 9000), (10, 700));
    let allocations = [allocation((0, 0), (100, 30_000)), unread, unmapped, reset];
    let UsageReport { rows, total, .. } = report(&allocations, seconds(0, 100), None);
    assert_eq!(figures(&rows[1]), (50.0, None, 50.0));
    assert_eq!(
        (rows[1].mean_power_w, rows[1].throttled_hours),
        (None, None)
    );
    assert_eq!((rows[2].jobs, figures(&rows[2])), (1, (0.0, None, 0.0)));
    assert_eq!(figures(&rows[3]), (10.0, Some(700.0), 10.0));
    assert_eq!(figures(&total), (160.0, Some(30_700.0), 60.0));
    assert_eq!(total.mean_power_w, Some(300.0));
    assert!(rows[0].energy_complete && !total.energy_complete && !total.throttled_complete);
}

#[test]
fn a_running_job_counts_as_far_as_it_has_been_read() {
    let allocations = [
        open_allocation((900, 0), (995, 9500)),
        open_allocation((500, 0), (600, 9000)),
        open_allocation((900, 7), (900, 7)),
    ];
    let rows = report(&allocations, seconds(0, 2000), None).rows;
    assert_eq!(figures(&rows[0]), (95.0, Some(9500.0), 0.0));
    assert_eq!(figures(&rows[1]), (500.0, Some(9000.0), 400.0));
    assert_eq!(figures(&rows[2]), (100.0, None, 100.0));
    assert!(rows[0].energy_complete && rows.iter().all(|row| row.jobs == 1));
}

#[test]
fn a_shared_gpu_goes_to_those_who_held_it_at_the_time() {
    // 100 W for the first alone, 600 W for both, and 200 W for the second alone.
    let allocations = [
        allocation((0, 0), (20, 7000)),
        allocation((10, 1000), (30, 9000)),
    ]
    .map(shared);
    let all = report(&allocations, seconds(0, 100), None);
    assert_eq!(figures(&all.rows[0]), (15.0, Some(4000.0), 0.0));
    assert_eq!(figures(&all.rows[1]), (15.0, Some(5000.0), 0.0));
    let own = report(&allocations, seconds(0, 100), Some(1));
    assert_eq!((&own.rows[..], own.idle), (&all.rows[1..], None));
}

#[test]
fn a_run_counts_once_whatever_its_nodes_and_profiles() {
    let mut run = Run::default();
    run.request.profiles = "max-q,llm-training".parse().unwrap();
    let allocations = ["n10", "n9"].map(|node| NodeAllocation {
        node: node.into(),
        ..allocation((0, 0), (10, 1000))
    });
    for (by, names) in [
        (Grouping::Profile, &[Some("MAX_Q,LLM_TRAINING")][..]),
        (Grouping::Node, &[Some("n9"), Some("n10")]),
        (Grouping::Account, &[None]),
    ] {
        let mut usage = new_usage(by, seconds(0, 100), None);
        usage.add_run(&run, &allocations, at(1000));
        let UsageReport { rows, total, .. } = usage.finish();
        assert!(
            rows.iter()
                .map(|row| row.name.as_deref())
                .eq(names.iter().copied())
        );
        assert_eq!(
            (total.jobs, figures(&total)),
            (1, (20.0, Some(2000.0), 0.0))
        );
    }
}

#[test]
fn a_window_that_a_running_job_crosses_is_not_final() {
    let notices = |allocation, until| report(&[allocation], seconds(0, until), None).notices;
    let running = open_allocation((0, 0), (990, 9900));
    assert!(notices(running.clone(), 100)[0].contains("not final"));
    assert!(notices(running, 1000).is_empty());
    assert!(notices(allocation((0, 0), (990, 9900)), 100).is_empty());
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

    #[test]
    fn shares_add_up_to_the_counter_across_any_edge(
        watts in prop::collection::vec(0..1000u64, 40),
        spans in prop::collection::vec((0..20u64, 1..20u64), 1..6),
        edge in 1..40u64,
    ) {
        let reading = |second: u64| (second, watts[..second as usize].iter().sum());
        let allocations: Vec<NodeAllocation> = spans.iter().map(|(from, length)| shared(allocation(reading(*from), reading(from + length)))).collect();
        let is_held = |second: &u64| spans.iter().any(|(from, length)| (*from..from + length).contains(second));
        let joules: u64 = (0..40).filter(is_held).map(|second| watts[second as usize]).sum();
        let halves = [seconds(0, edge), seconds(edge, 40)].map(|window| report(&allocations, window, None).total);
        let kwh: f64 = halves.iter().filter_map(|half| half.energy_kwh).sum();
        let hours: f64 = halves.iter().map(|half| half.gpu_hours).sum();
        prop_assert!((kwh * 3.6e6 - joules as f64).abs() < 1e-6);
        prop_assert!((hours * 3600.0 - (0..40).filter(is_held).count() as f64).abs() < 1e-6);
    }
}

/// The idle seconds and joules after these reports: a second, the agent's joules, and the allocations.
fn idle_after(reports: &[(u64, Option<u64>, &[&NodeAllocation])]) -> (f64, f64) {
    let mut idle = IdleEnergy::new(at(0));
    for (second, joules, allocations) in reports {
        let report = NodeReport {
            node: "n1".into(),
            from_agent: joules.is_some(),
            uptime: Uptime {
                boot_id: "boot".into(),
                uptime_ns: *second,
            },
            gpus: vec![GpuState {
                uuid: UUID.into(),
                energy_mj: joules.map(|joules| joules * 1000),
                ..GpuState::default()
            }],
            allocations: allocations.iter().copied().cloned().collect(),
            ..NodeReport::default()
        };
        idle.observe(&report, at(*second));
    }
    let stretch = idle.take(1, at(5000));
    assert_eq!(idle.so_far(1, at(5001)).joules, 0.0);
    (stretch.measured_s, stretch.joules)
}

#[test]
fn idle_energy_leaves_out_a_job_however_it_is_reported() {
    // 50 W while idle, and 1000 W from second 2 to 4.
    let (open, ended) = (
        open_allocation((2, 100), (2, 100)),
        allocation((2, 100), (4, 2100)),
    );
    let (first, last) = ((0, Some(0), &[][..]), (10, Some(2400), &[][..]));
    for between in [
        &[(2, None, &[&open][..]), (4, None, &[&ended])][..],
        &[(6, Some(2200), &[&ended])],
        &[
            (4, None, &[&ended]),
            (6, Some(2200), &[&ended]),
            (7, None, &[&ended]),
        ],
        &[(3, Some(1100), &[&open]), (4, None, &[&ended])],
        &[(4, None, &[&ended]), (3, Some(1100), &[&open])],
    ] {
        assert_eq!(
            idle_after(&[&[first], between, &[last]].concat()),
            (8.0, 400.0),
            "{between:?}"
        );
    }
}

#[test]
fn idle_energy_is_not_guessed() {
    let before_reset = allocation((1, 9_000_000), (2, 9_001_000));
    let mut unmapped = open_allocation((2, 0), (2, 0));
    unmapped.gpus.clear();
    for reports in [
        &[(0, Some(900), &[][..]), (5, Some(20), &[])][..],
        &[(0, Some(0), &[]), (4000, Some(900), &[])],
        &[(5, Some(0), &[]), (9, Some(200), &[&before_reset])],
        &[(0, Some(0), &[]), (5, Some(900), &[&unmapped])],
        &[
            (2, None, &[&allocation((1, 0), (2, 9))]),
            (9, None, &[&allocation((8, 50), (9, 90))]),
        ],
    ] {
        assert_eq!(idle_after(reports), (0.0, 0.0), "{reports:?}");
    }
}

#[test]
fn the_idle_row_has_the_time_that_no_job_had() {
    let idle = |measured_s, joules| {
        let mut usage = new_usage(Grouping::User, seconds(0, 50), None);
        usage.add_run(&Run::default(), [&allocation((0, 0), (100, 1))], at(1000));
        usage.add_idle(&IdleStretch {
            time: seconds(0, 100),
            gpus: 4,
            measured_s,
            joules,
        });
        let row = usage.finish().idle.unwrap();
        (figures(&row), row.energy_complete)
    };
    assert_eq!(idle(300.0, 9000.0), ((150.0, Some(4500.0), 0.0), true));
    assert_eq!(idle(100.0, 3000.0), ((150.0, Some(1500.0), 100.0), false));
    assert_eq!(idle(0.0, 0.0), ((150.0, None, 150.0), false));
}
