//! Fills a new database with made-up jobs through the server's own store, for tests/bench/history.py.

#[allow(dead_code, unused_imports)]
#[path = "../src/store/mod.rs"]
mod store;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use ledger::{Effects, HistoryEntry};
use libpower::allocation::{AllocatedGpu, AllocationId, EndedBy, Ending, NodeAllocation, Period};
use libpower::counters::{CounterTotals, Counters};
use libpower::run::{GroupId, Run};
use libpower::units::{GpuIndex, JobId, Timestamp};
use libpower::usage::{IdleStretch, Interval};
use serde_json::json;

use store::Store;

const NODES: u64 = 12_500;
const GPUS_PER_NODE: u32 = 4;
const USERS: u64 = 1000;
const PROFILES: [&str; 3] = ["max-q", "max-q,llm-training", "max-p,llm-inference"];
const LONGEST_JOB_MS: u64 = 2 * 3_600_000;
const IDLE_STRETCH_MS: u64 = 15_000;
const BUSY_W: u64 = 600;
const JOBS_PER_COMMIT: u32 = 2000;

#[derive(Parser)]
struct Arguments {
    state_dir: PathBuf,
    jobs: u32,
    from_ms: u64,
    until_ms: u64,
}

/// Most jobs have one GPU. One in 5 has a node, one in 50 has four nodes, and one in 20 shares its GPU.
fn allocations_of(run: &Run, ended: Timestamp, period: &Period) -> Vec<NodeAllocation> {
    let number = run.id.0;
    let nodes = if number.is_multiple_of(50) { 4 } else { 1 };
    let gpus = if number.is_multiple_of(5) {
        GPUS_PER_NODE
    } else {
        1
    };
    let counters = |time: Timestamp| Counters {
        energy_mj: Some(time.0 * BUSY_W),
        throttled_ns: Some(time.0 * 100_000),
    };
    let mut totals = CounterTotals::start(counters(run.started), run.started);
    totals.advance(counters(ended), ended);
    let allocation = |position: u64| {
        let node = (number * 7 + position) % NODES;
        let gpu = |index| AllocatedGpu {
            uuid: format!("GPU-{node:08x}-0000-0000-0000-{index:012x}"),
            index: GpuIndex(index),
            model: "NVIDIA B200".into(),
            shared: number % 20 == 1,
            totals,
            timeline: vec![Period {
                from: run.started,
                ..period.clone()
            }],
            ..AllocatedGpu::default()
        };
        NodeAllocation {
            id: AllocationId(format!(
                "{:012x}-{:016x}",
                run.started.0,
                number * 4 + position
            )),
            node: format!("n{node}"),
            job: run.job.clone(),
            request: run.request,
            started: run.started,
            ending: Some(Ending {
                at: ended,
                by: EndedBy::Epilog,
            }),
            gpus: (0..gpus).map(gpu).collect(),
            ..NodeAllocation::default()
        }
    };
    (0..nodes).map(allocation).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Arguments {
        state_dir,
        jobs,
        from_ms,
        until_ms,
    } = Arguments::parse();
    let mut store = Store::open(&state_dir)?;
    let period = json!({"from": 0, "limit": 850, "profiles": [1], "cause": {"kind": "target"}});
    let period: Period = serde_json::from_value(period)?;
    let starts_ms = until_ms.saturating_sub(from_ms + LONGEST_JOB_MS);
    let began = Instant::now();
    for id in 1..=jobs {
        let number = u64::from(id);
        let user = number * 7919 % USERS;
        let started = Timestamp(from_ms + starts_ms * number / u64::from(jobs));
        let ended =
            started + Duration::from_millis(1000 + number * 104_729 % (LONGEST_JOB_MS - 1000));
        let mut run = Run {
            id: GroupId(number),
            pool: Some(format!("pool{}", user % 8)),
            started,
            ended: Some(ended),
            ..Run::default()
        };
        (run.job.id, run.job.uid) = (JobId(id), 20_000 + user as u32);
        run.job.user = format!("user{user}");
        run.job.account = Some(format!("account{}", user % 100));
        run.request.profiles = PROFILES[id as usize % PROFILES.len()].parse()?;
        let allocations = allocations_of(&run, ended, &period);
        store.record(HistoryEntry::Run(run))?;
        for allocation in allocations {
            store.record(HistoryEntry::Allocation(GroupId(number), allocation))?;
        }
        if id.is_multiple_of(JOBS_PER_COMMIT) || id == jobs {
            store.commit(&Effects {
                last_group_id: GroupId(number),
                ..Effects::default()
            })?;
        }
    }
    let each_us = began.elapsed().as_secs_f64() * 1e6 / f64::from(jobs);
    println!("Stored {jobs} jobs, at {each_us:.0} µs each");
    for from in (from_ms..until_ms).step_by(IDLE_STRETCH_MS as usize) {
        store.record_idle(&IdleStretch {
            time: Interval {
                from: Timestamp(from),
                until: Timestamp(from + IDLE_STRETCH_MS),
            },
            gpus: NODES as u32 * GPUS_PER_NODE,
            measured_s: 600_000.0,
            joules: 6e7,
        })?;
    }
    store.commit(&Effects {
        last_group_id: GroupId(jobs.into()),
        ..Effects::default()
    })?;
    Ok(())
}
