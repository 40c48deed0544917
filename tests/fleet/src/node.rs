//! One node: the product's own record over eight B200 in memory, with its agent and its Prolog.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use host::system::now;
use libpower::allocation::{AllocatedGpu, AllocationId, NodeAllocation};
use libpower::clock::{NodeTime, Uptime};
use libpower::converge::AgentSyncState;
use libpower::counters::CounterTotals;
use libpower::gpu::{Gpu, Inventory, LimitRange, SlurmDevice};
use libpower::job::Job;
use libpower::node::{GrantFreshness, Record};
use libpower::policy::Policy;
use libpower::profile::{OfferedProfile, ProfileSet};
use libpower::protocol::sync::{DesiredState, NodeReport};
use libpower::request::Request;
use libpower::units::{GpuIndex, Milliwatts, MinorNumber, Watts};
use tokio::sync::Notify;

use crate::Failure;
use crate::board::Board;
use crate::link::{Link, Server};

pub const GPUS: u32 = 8;
const RANGE: LimitRange = LimitRange {
    min: Watts(200),
    max: Watts(1000),
};
const PROFILES: &str = "MAX_P,MAX_Q,NETWORK,BALANCED,LLM_INFERENCE,LLM_TRAINING,HPC";

pub static WRITES: AtomicU64 = AtomicU64::new(0);
pub static SYNCS: AtomicU64 = AtomicU64::new(0);
pub static FAILED_SYNCS: AtomicU64 = AtomicU64::new(0);

pub struct Node {
    pub name: String,
    policy: Arc<Policy>,
    state: Mutex<State>,
    /// Tells the agent that a Prolog has opened an allocation.
    prolog: Notify,
}

struct State {
    record: Record,
    boards: [Board; GPUS as usize],
    reports: u64,
}

fn inventory(number: usize) -> Result<Inventory, Failure> {
    let offered: ProfileSet = PROFILES.parse()?;
    let profile = |(id, priority)| OfferedProfile {
        id,
        priority,
        conflicts: offered,
    };
    let gpu = |index| Gpu {
        index: GpuIndex(index),
        uuid: format!("GPU-{number:08x}-0000-0000-0000-{index:012x}"),
        model: "NVIDIA B200".to_owned(),
        minor: Some(MinorNumber(index)),
        pci_bus_id: Some(format!("00000000:{index:02X}:00.0")),
        range: Some(RANGE),
        profiles: offered.iter().zip(0..).map(profile).collect(),
        ..Gpu::default()
    };
    let gpus: Vec<Gpu> = (0..GPUS).map(gpu).collect();
    let device = |gpu: &Gpu| SlurmDevice {
        gpu_uuid: gpu.uuid.clone(),
        slice_uuid: None,
    };
    Ok(Inventory {
        driver: "595.71.05".to_owned(),
        slurm_order: gpus.iter().map(device).map(Some).collect(),
        gpus,
        ..Inventory::default()
    })
}

fn time() -> NodeTime {
    NodeTime {
        wall: now(),
        ..NodeTime::default()
    }
}

impl Node {
    pub fn new(number: usize, name: &str, policy: &Arc<Policy>) -> Result<Node, Failure> {
        let state = State {
            record: Record {
                inventory: inventory(number)?,
                ..Record::default()
            },
            boards: [Board::new(RANGE.max); GPUS as usize],
            reports: 0,
        };
        Ok(Node {
            name: name.to_owned(),
            policy: Arc::clone(policy),
            state: Mutex::new(state),
            prolog: Notify::new(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The sum of its GPUs' limits.
    pub fn watts(&self) -> f64 {
        let limits = self.state().boards.map(|board| board.settings.limit);
        let watts = limits.into_iter().flatten().map(Milliwatts::round_up);
        watts.sum::<Watts>().as_f64()
    }

    /// Gives a job all of its GPUs.
    pub fn open_allocation(&self, job: Job, request: Request) {
        let State { record, boards, .. } = &mut *self.state();
        let used = |(gpu, board): (&Gpu, &Board)| AllocatedGpu {
            uuid: gpu.uuid.clone(),
            index: gpu.index,
            model: gpu.model.clone(),
            totals: CounterTotals::start(board.counters(), now()),
            ..AllocatedGpu::default()
        };
        let allocation = NodeAllocation {
            id: AllocationId(format!("{:012x}-{}", now().0, self.name)),
            job,
            request,
            started: now(),
            gpus: record
                .inventory
                .gpus
                .iter()
                .zip(&*boards)
                .map(used)
                .collect(),
            ..NodeAllocation::default()
        };
        record.open(allocation, &time());
    }

    fn converge(&self, answer: Option<DesiredState>) -> NodeReport {
        let State {
            record,
            boards,
            reports,
        } = &mut *self.state();
        let is_fresh = answer.is_some_and(|desired| record.accept(desired, &time()));
        let contact = if is_fresh {
            GrantFreshness::Fresh
        } else {
            GrantFreshness::Pending
        };
        for gpu in record
            .allocations
            .iter_mut()
            .flat_map(|allocation| &mut allocation.gpus)
        {
            gpu.totals
                .advance(boards[gpu.index.0 as usize].counters(), now());
            if is_fresh {
                gpu.timeline.drain(..gpu.timeline.len().saturating_sub(1));
            }
        }
        let (inventory, mut gpus) = (record.inventory.clone(), Vec::new());
        let is_busy = !record.allocations.is_empty();
        for (gpu, board) in inventory.gpus.iter().zip(boards) {
            let signals = board.sample(is_busy);
            let target_settings = record.target_settings(gpu, &board.read(), &self.policy, contact);
            if target_settings.settings != board.settings {
                record
                    .found
                    .entry(gpu.uuid.clone())
                    .or_insert(board.settings);
                board.settings = target_settings.settings;
                WRITES.fetch_add(1, Relaxed);
            }
            record.audit(gpu, &target_settings, &board.read(), None, &time());
            let mut state = record.gpu_state(&gpu.uuid, Some(board.read()), None);
            state.energy_mj = board.counters().energy_mj;
            state.utilization_pct = Some(if is_busy { 95 } else { 0 });
            state.signals = signals;
            gpus.push(state);
        }
        *reports += 1;
        NodeReport {
            node: self.name.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            from_agent: true,
            uptime: Uptime {
                uptime_ns: *reports,
                ..Uptime::default()
            },
            generation: record.desired.generation,
            inventory: Some(inventory),
            gpus,
            allocations: record.allocations.clone(),
            ..NodeReport::default()
        }
    }

    pub async fn run_agent(&self, server: &Arc<Server>, interval: Duration) {
        let mut pace = AgentSyncState::default();
        loop {
            self.stay_connected(server, &mut pace, interval).await.ok();
            FAILED_SYNCS.fetch_add(1, Relaxed);
            tokio::time::sleep(pace.failed(now().0)).await;
        }
    }

    async fn stay_connected(
        &self,
        server: &Arc<Server>,
        pace: &mut AgentSyncState,
        interval: Duration,
    ) -> Result<(), Failure> {
        let mut link = Link::open(server).await?;
        let mut answer = None;
        loop {
            let id = link
                .send(pace.shorten(self.converge(answer)), interval)
                .await?;
            let desired = loop {
                tokio::select! {
                    desired = link.answer(id) => break desired?,
                    () = self.prolog.notified() => self.report_prolog(&mut link, pace).await?,
                }
            };
            SYNCS.fetch_add(1, Relaxed);
            pace.answered(&desired);
            answer = Some(desired);
        }
    }

    pub fn run_prolog(&self, job: Job, request: Request) {
        self.open_allocation(job, request);
        self.prolog.notify_one();
    }

    /// Reports the new allocation, applies the answer, and reports that, as the real agent does for a Prolog.
    async fn report_prolog(
        &self,
        link: &mut Link,
        pace: &mut AgentSyncState,
    ) -> Result<(), Failure> {
        pace.forget();
        let id = link.send(self.converge(None), Duration::ZERO).await?;
        let mut report = self.converge(Some(link.answer(id).await?));
        report.inventory = None;
        let id = link.send(report, Duration::ZERO).await?;
        link.answer(id).await?;
        SYNCS.fetch_add(2, Relaxed);
        Ok(())
    }
}
