//! Times the ledger's steering steps on a large site, for tests/bench/steering.py.
//!
//! Prints one line a step: the seconds from the telemetry to the caps and to the grants, and the GPUs that lend.

use std::convert::Infallible;
use std::error::Error;
use std::time::{Duration, Instant};

use cli::simulation::{Phases, STEP_S, Workload};
use ledger::{Actor, HistoryLookup, Ledger, Stored, Timing, views};
use libpower::allocation::{AllocatedGpu, AllocationId, NodeAllocation};
use libpower::gpu::{Gpu, GpuSettings, Inventory, LimitRange, Reading};
use libpower::job::Job;
use libpower::policy::{Policy, Priorities};
use libpower::protocol::sync::{GpuState, NodeReport};
use libpower::units::{GpuIndex, JobId, Timestamp, Watts};
use serde_json::json;

const STEPS: usize = 40;
const GPUS_PER_NODE: usize = 8;
const NODES_PER_RACK: usize = 4;
const RACKS_PER_ROW: usize = 16;
const NODE_BUDGET_W: usize = 3400;
const JOB_SIZES: [usize; 10] = [1, 1, 2, 4, 8, 8, 16, 32, 64, 256];
const RANGE: LimitRange = LimitRange {
    min: Watts(200),
    max: Watts(700),
};

fn topology(node_count: usize) -> serde_json::Value {
    let racks = node_count.div_ceil(NODES_PER_RACK);
    let rack_w = NODES_PER_RACK * NODE_BUDGET_W;
    let rows = (0..racks.div_ceil(RACKS_PER_ROW))
        .map(|row| json!({"name": format!("row{row}"), "limit_w": rack_w * RACKS_PER_ROW}));
    let racks = (0..racks).map(|rack| {
        json!({"name": format!("rack{rack}"), "limit_w": rack_w * 5 / 4, "parents": [format!("row{}", rack / RACKS_PER_ROW)]})
    });
    let nodes = (0..node_count).map(|node| {
        json!({"name": format!("n{node}"), "parents": [format!("rack{}", node / NODES_PER_RACK)]})
    });
    json!({"domains": Vec::from_iter(rows.chain(racks)), "nodes": Vec::from_iter(nodes)})
}

/// A node's first report. `jobs` has the job of each of its GPUs.
fn first_report(node: usize, jobs: &[usize], now: Timestamp) -> NodeReport {
    let gpu = |index: usize| Gpu {
        index: GpuIndex(index as u32),
        uuid: format!("{node}/{index}"),
        range: Some(RANGE),
        ..Gpu::default()
    };
    let gpus = Vec::from_iter((0..jobs.len()).map(gpu));
    let mut used = gpus.iter().map(|gpu| AllocatedGpu {
        uuid: gpu.uuid.clone(),
        ..AllocatedGpu::default()
    });
    let allocation = |its: &[usize]| NodeAllocation {
        id: AllocationId(format!("{node}/{}", its[0])),
        job: Job {
            id: JobId(its[0] as u32),
            ..Job::default()
        },
        started: now,
        gpus: used.by_ref().take(its.len()).collect(),
        ..NodeAllocation::default()
    };
    NodeReport {
        node: format!("n{node}"),
        from_agent: true,
        allocations: jobs.chunk_by(|a, b| a == b).map(allocation).collect(),
        inventory: Some(Inventory {
            gpus,
            ..Inventory::default()
        }),
        ..NodeReport::default()
    }
}

/// Has a node take up its grants and report its draw.
fn report(ledger: &mut Ledger, first: &NodeReport, demands: &[&Phases], now: Timestamp) {
    let desired = views::desired_state(ledger, &first.node);
    let state = |(gpu, phases): (&Gpu, &&Phases)| {
        let limit = desired.grant(&gpu.uuid).map_or(RANGE.min, |it| it.limit);
        let demand = Watts((phases.peak * RANGE.max.0 as f32) as u32);
        let settings = GpuSettings {
            limit: Some(limit.into()),
            ..GpuSettings::default()
        };
        GpuState {
            uuid: gpu.uuid.clone(),
            reading: Some(Reading {
                settings,
                draw: Some(demand.min(limit).into()),
                ..Reading::default()
            }),
            found_limit: Some(RANGE.max),
            max_pending_limit: limit,
            ..GpuState::default()
        }
    };
    let gpus = first.inventory.iter().flat_map(|inventory| &inventory.gpus);
    let report = NodeReport {
        generation: desired.generation,
        gpus: gpus.zip(demands).map(state).collect(),
        ..first.clone()
    };
    let Ok(()) = ledger.take_report(report, now, |_| {
        Ok::<_, Infallible>(HistoryLookup::New(Vec::new()))
    });
}

fn main() -> Result<(), Box<dyn Error>> {
    let gpu_count: usize = std::env::args()
        .nth(1)
        .ok_or("name a number of GPUs")?
        .parse()?;
    let sizes = JOB_SIZES.into_iter().cycle().enumerate();
    let jobs = sizes.flat_map(|(job, size)| std::iter::repeat_n(job, size));
    let job_of_gpu = Vec::from_iter(jobs.take(gpu_count));
    let seeds = 0..=job_of_gpu.last().copied().unwrap_or_default() as u64;
    let mut phases = Vec::from_iter(seeds.map(|seed| Workload::quiet().phases(seed)));

    let (step, mut now) = (Duration::from_secs_f64(STEP_S), Timestamp(1_000_000));
    let timing = Timing {
        lower_deadline: step,
        silent_after: 4 * step,
        steering_step: Some(step),
    };
    let policy = Policy::new(
        Default::default(),
        Some("MaxLPS"),
        None,
        Priorities::default(),
    )?;
    let mut ledger = Ledger::new(Stored::default(), policy, timing, now);
    let nodes = || job_of_gpu.chunks(GPUS_PER_NODE);
    let topology = serde_json::from_value(topology(nodes().len()))?;
    ledger.set_topology(topology, Actor { name: "root", now });
    let firsts = Vec::from_iter(
        nodes()
            .enumerate()
            .map(|(n, jobs)| first_report(n, jobs, now)),
    );

    for _ in 0..STEPS {
        // The first round confirms the lowerings, and the second the raises that waited for them.
        for _ in 0..2 {
            for (first, jobs) in firsts.iter().zip(nodes()) {
                let demands = Vec::from_iter(jobs.iter().map(|job| &phases[*job]));
                report(&mut ledger, first, &demands, now);
            }
            ledger.settle(now);
        }
        now = now + step;
        let started = Instant::now();
        ledger.tick(now);
        ledger.replan(now);
        let planned = started.elapsed().as_secs_f64();
        ledger.settle(now);
        let granted = started.elapsed().as_secs_f64();
        println!(
            "{planned} {granted} {}",
            views::steering(&ledger).lowered_gpus
        );
        for job in &mut phases {
            job.advance(STEP_S);
        }
    }
    Ok(())
}
