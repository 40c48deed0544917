//! `gpupower-hook measure`: how a real GPU and its driver behave, where the simulated one can only assume.

mod reads;
mod text;
mod writes;

use std::time::{Duration, Instant};

use host::config::Config;
use libpower::gpu::{Gpu, Inventory};
use libpower::units::{GpuIndex, Milliwatts};
use serde::Serialize;

use crate::node::NodeContext;
use crate::outcome::{HookError, Status, print};

/// The pause between two looks at a GPU.
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default, clap::Args)]
pub struct MeasureOptions {
    /// The GPU that measure looks at, by its index in nvidia-smi
    #[arg(long, value_name = "INDEX", default_value_t = 0)]
    gpu: u32,
    /// Have measure also lower the limit and try each profile, and then put the GPU back
    #[arg(long)]
    write: bool,
}

#[derive(Serialize)]
struct Measurement<'a> {
    node: &'a str,
    driver: &'a str,
    gpu: &'a Gpu,
    /// Starting NVML, and listing all of the node's GPUs.
    start_ms: f64,
    reads: Vec<reads::ReadTime>,
    load: reads::Load,
    writes: Option<writes::Writes>,
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

fn watts(power: Milliwatts) -> f64 {
    f64::from(power.0) / 1e3
}

pub fn run(
    config: Config,
    name: Option<String>,
    options: MeasureOptions,
    as_json: bool,
) -> Result<Status, HookError> {
    let mut node = NodeContext::for_command(config, name)?;
    let from = Instant::now();
    // Any threads that NVML starts inherit this, so that the trial can hold an interrupt back.
    writes::interrupts().thread_block().ok();
    node.attach_knowing(&Inventory::default());
    writes::interrupts().thread_unblock().ok();
    let start_ms = milliseconds(from.elapsed());
    let (driver, inventory) = node
        .gpus()
        .map_err(|why| HookError::Incomplete(why.to_owned()))?;
    let index = GpuIndex(options.gpu);
    let Some(gpu) = inventory.gpus.iter().find(|gpu| gpu.index == index) else {
        return Err(HookError::Incomplete(format!(
            "NVML shows no GPU {index} here; `gpupower-hook probe` lists the GPUs"
        )));
    };
    let mut measurement = Measurement {
        node: &node.files.node,
        driver: &inventory.driver,
        gpu,
        start_ms,
        reads: reads::time_reads(driver, gpu)?,
        load: reads::watch_load(driver, gpu)?,
        writes: None,
    };
    if options.write {
        measurement.writes = Some(writes::try_writes(&node, driver, gpu)?);
    }
    if as_json {
        print(&format!("{:#}", serde_json::json!(measurement)));
    } else {
        print(text::describe(&measurement).trim_end());
    }
    let has_faults = measurement.writes.is_some_and(|it| it.has_faults());
    Ok(Status::faulted_if(has_faults))
}
