//! How tests build nodes, look at them and disturb them. Faults do not apply here, and the caller
//! is no client. tests/rig/gpus.py is the other end.

use std::io;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::abi::{TextIn, TextOut, status};
use crate::cost::Timing;
use crate::events::Cause;
use crate::fault::Fault;
use crate::gpu::{Gpu, Identity, watts};
use crate::mig::Slice;
use crate::model::profile_ids;
use crate::node::{Address, Node};
use crate::sensor::clock_us;
use crate::work::Work;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Command {
    Install { driver: String, gpus: Vec<Identity> },
    Read,
    Change { gpu: usize, changes: Vec<Change> },
    Inject(Fault),
    ClearFaults,
    Timing(Timing),
    Calls,
    HasClients,
    Reset { gpu: usize },
    UpgradeDriver(String),
    Reboot,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Change {
    LimitMw(u32),
    OutOfBandLimitMw(Option<u32>),
    DemandMw(u32),
    Work(Work),
    CeilingMhz(Option<u32>),
    Profiles(u32),
    Persistence(bool),
    ResetCounters,
    Processes(u32),
    MigNeedsReset(bool),
    ModuleLimitMw(u32),
    ProfileLimitMw(u32),
    /// In thousandths, like the next.
    CapFill(u32),
    FalseThrottle(u32),
    InstantDraw(bool),
}

/// Takes `[address, command]`, and answers `{"answer": ...}` or `{"error": "...", "in_use": ...}`, all as JSON.
#[unsafe(no_mangle)]
extern "C" fn nvmlSimControl(request: TextIn, reply: TextOut, length: u32) -> u32 {
    status(request.get().and_then(|request| {
        let answer = match run(request) {
            Ok(answer) => json!({ "answer": answer }),
            Err(error) => json!({
                "error": error.to_string(),
                "in_use": error.kind() == io::ErrorKind::ResourceBusy,
            }),
        };
        reply.put(length, &answer.to_string())
    }))
}

/// Most commands are answered with the node's GPUs.
fn run(request: &str) -> io::Result<Value> {
    let (address, command): (Address, Command) = serde_json::from_str(request)?;
    if matches!(command, Command::Install { .. }) {
        address.create()?;
    }
    let mut node = address.lock()?;
    node.unload_if_unused()?;
    match command {
        Command::Install { driver, gpus } => {
            node.driver.version = driver;
            node.install(&gpus)?;
        }
        Command::Read => {}
        Command::Change {
            gpu: index,
            changes,
        } => {
            let mut gpu = node.gpu(index)?;
            for change in changes {
                apply(change, &mut gpu)?;
            }
            node.save_gpu(index, gpu)?;
        }
        Command::Inject(fault) => node.driver.faults.push(fault),
        Command::ClearFaults => node.driver.faults.clear(),
        Command::Timing(timing) => node.driver.timing = timing,
        Command::Calls => return Ok(json!(node.calls().read()?)),
        Command::HasClients => return Ok(json!(node.has_clients()?)),
        Command::Reset { gpu: index } => {
            require_no_clients(&node)?;
            let mut gpu = node.gpu(index)?;
            gpu.reset(Cause::Test);
            node.save_gpu(index, gpu)?;
        }
        Command::UpgradeDriver(version) => {
            require_no_clients(&node)?;
            node.driver.version = version;
            node.change_gpus(|gpu| gpu.reset(Cause::Test))?;
        }
        Command::Reboot => node.change_gpus(|gpu| gpu.reset(Cause::Reboot))?,
    }
    node.save_driver()?;
    node.unload_if_unused()?;
    // One moment for all, so that the GPUs of a module show the same energy.
    let now_us = clock_us();
    (0..node.driver.gpu_count)
        .map(|index| Ok(describe(index, &node.gpu(index)?, now_us)))
        .collect()
}

fn require_no_clients(node: &Node) -> io::Result<()> {
    if node.has_clients()? {
        return Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            "an NVML client is attached",
        ));
    }
    Ok(())
}

fn apply(change: Change, gpu: &mut Gpu) -> io::Result<()> {
    match change {
        Change::LimitMw(limit) => gpu.set_limit(limit, Cause::Test),
        Change::OutOfBandLimitMw(limit) => gpu.out_of_band_limit_mw = limit,
        Change::DemandMw(demand) => gpu.demand_mw = demand,
        Change::Profiles(mask) => gpu.request_profiles(mask, Cause::Test),
        Change::Persistence(on) => gpu.set_persistence(on, Cause::Test),
        Change::ResetCounters => gpu.reset_counters(),
        Change::Processes(count) => gpu.processes = count,
        Change::MigNeedsReset(needs) => gpu.mig.needs_reset = needs,
        Change::ModuleLimitMw(limit) => match &mut gpu.module {
            Some(module) => module.limit_mw = limit,
            None => return Err(io::Error::other("the GPU is on no module")),
        },
        Change::ProfileLimitMw(limit) => gpu.profile_limit_mw = Some(limit),
        Change::Work(work) => gpu.work = work,
        Change::CeilingMhz(ceiling) => gpu.set_ceiling(ceiling, Cause::Test),
        Change::CapFill(share) => gpu.cap_fill = share,
        Change::InstantDraw(is_on) => gpu.instant_draw = is_on,
        Change::FalseThrottle(share) => gpu.false_throttle = share,
    }
    Ok(())
}

/// None for a profile that the board does not have.
fn sms(gpu: &Gpu, slice: &Slice) -> Option<u32> {
    let sizes = gpu.board().mig.as_ref()?;
    Some(sizes.compute_profile_of(slice).ok()?.sms)
}

fn describe(index: usize, gpu: &Gpu, now_us: u64) -> Value {
    let slices = gpu.identity.slices.iter();
    json!({
        "index": index,
        "uuid": gpu.identity.uuid,
        "minor": gpu.identity.minor,
        "name": gpu.board().name,
        "slice_uuids": slices.clone().map(|slice| &slice.uuid).collect::<Vec<_>>(),
        "slice_sms": slices.clone().map(|slice| sms(gpu, slice)).collect::<Vec<_>>(),
        "slices": slices.map(|slice| &slice.profile).collect::<Vec<_>>(),
        "mig": gpu.mig.is_on,
        "min_w": watts(gpu.board().min_mw),
        "default_w": watts(gpu.board().default_mw),
        "max_w": watts(gpu.board().max_mw),
        "limit_w": watts(gpu.limit_mw()),
        "enforced_limit_w": watts(gpu.enforced_limit_mw()),
        "draw_w": watts(gpu.sensor.draw_mw()),
        "energy_j": gpu.energy_mj(now_us) as f64 / 1e3,
        "throttled_s": gpu.held_back_ns(now_us) as f64 / 1e9,
        "ceiling_mhz": gpu.ceiling_mhz(),
        "speed": gpu.pace.speed,
        "work_s": gpu.work_done_s(now_us),
        "persistence": gpu.persistence(),
        "requested_profiles": profile_ids(gpu.requested_profiles()),
        "enforced_profiles": profile_ids(gpu.enforced_profiles()),
    })
}
