//! How tests build nodes, look at them and disturb them. Faults do not apply here, and the caller
//! is no client. tests/rig/gpus.py is the other end.

use std::io;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::abi::{TextIn, TextOut, status};
use crate::events::Cause;
use crate::fault::Fault;
use crate::gpu::{Gpu, Identity, watts};
use crate::model::profile_ids;
use crate::node::Address;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Command {
    Install { driver: String, gpus: Vec<Identity> },
    Read,
    Change { gpu: usize, changes: Vec<Change> },
    Inject(Fault),
    ClearFaults,
    Reboot,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Change {
    LimitMw(u32),
    OutOfBandLimitMw(Option<u32>),
    DemandMw(u32),
    Profiles(u32),
    Persistence(bool),
    ResetCounters,
    Processes(u32),
    MigNeedsReset(bool),
    Reset,
}

/// Takes `[address, command]`, and answers `{"gpus": [...]}` or `{"error": "..."}`, all as JSON.
#[unsafe(no_mangle)]
extern "C" fn nvmlSimControl(request: TextIn, reply: TextOut, length: u32) -> u32 {
    status(request.get().and_then(|request| {
        let answer = match run(request) {
            Ok(gpus) => json!({ "gpus": gpus }),
            Err(error) => json!({ "error": error.to_string() }),
        };
        reply.put(length, &answer.to_string())
    }))
}

fn run(request: &str) -> io::Result<Vec<Value>> {
    let (address, command): (Address, Command) = serde_json::from_str(request)?;
    if matches!(command, Command::Install { .. }) {
        address.create()?;
    }
    let mut node = address.lock()?;
    node.unload_if_unused()?;
    match command {
        Command::Install { driver, gpus } => {
            node.driver.version = driver;
            node.install(gpus)?;
        }
        Command::Read => {}
        Command::Change {
            gpu: index,
            changes,
        } => {
            let mut gpu = node.gpu(index)?;
            changes
                .into_iter()
                .for_each(|change| apply(change, &mut gpu));
            node.save_gpu(index, &mut gpu)?;
        }
        Command::Inject(fault) => node.driver.faults.push(fault),
        Command::ClearFaults => node.driver.faults.clear(),
        Command::Reboot => node.change_gpus(|gpu| {
            gpu.lose_settings(Cause::Reboot);
            gpu.reset_mig(Cause::Reboot);
            gpu.reset_counters();
        })?,
    }
    node.save_driver()?;
    node.unload_if_unused()?;
    (0..node.driver.gpu_count)
        .map(|index| Ok(describe(index, &node.gpu(index)?)))
        .collect()
}

fn apply(change: Change, gpu: &mut Gpu) {
    match change {
        Change::LimitMw(limit) => gpu.set_limit(limit, Cause::Test),
        Change::OutOfBandLimitMw(limit) => gpu.set_out_of_band_limit(limit),
        Change::DemandMw(demand) => gpu.set_demand(demand),
        Change::Profiles(mask) => gpu.set_profiles(mask, Cause::Test),
        Change::Persistence(on) => gpu.set_persistence(on, Cause::Test),
        Change::ResetCounters => gpu.reset_counters(),
        Change::Processes(count) => gpu.processes = count,
        Change::MigNeedsReset(needs) => gpu.mig.needs_reset = needs,
        Change::Reset => gpu.reset_mig(Cause::Test),
    }
}

fn describe(index: usize, gpu: &Gpu) -> Value {
    let slices = gpu.identity.slices.iter();
    json!({
        "index": index,
        "uuid": gpu.identity.uuid,
        "minor": gpu.identity.minor,
        "name": gpu.board().name,
        "slice_uuids": slices.clone().map(|slice| &slice.uuid).collect::<Vec<_>>(),
        "slices": slices.map(|slice| &slice.profile).collect::<Vec<_>>(),
        "mig": gpu.mig.is_on,
        "min_w": watts(gpu.board().min_mw),
        "max_w": watts(gpu.board().max_mw),
        "limit_w": watts(gpu.limit_mw()),
        "enforced_limit_w": watts(gpu.enforced_limit_mw()),
        "draw_w": watts(gpu.draw_mw()),
        "energy_j": gpu.energy_mj() as f64 / 1e3,
        "throttled_s": gpu.throttled_ns() as f64 / 1e9,
        "persistence": gpu.persistence(),
        "requested_profiles": profile_ids(gpu.requested_profiles()),
        "enforced_profiles": profile_ids(gpu.enforced_profiles()),
    })
}
