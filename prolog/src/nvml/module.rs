//! Grace modules, in which one or two GPUs share a power limit with a CPU and its memory.

use std::time::{Duration, Instant};

use libpower::gpu::{Gpu, LimitRange, Module};
use libpower::units::Milliwatts;
use nvml_wrapper::Device;

use super::{Driver, ask, raw};

/// NVML's field ids.
const MEAN_DRAW: u32 = 185;
const MAX_LIMIT: u32 = 188;
const ENFORCED_LIMIT: u32 = 190;
/// Several of the steps in which an energy counter moves.
const WATCHING_TIME: Duration = Duration::from_millis(300);

fn field(device: &Device, id: u32) -> Option<Milliwatts> {
    let value = ask(|| raw::module_field(device, id)).ok();
    value.filter(|milliwatts| *milliwatts > 0).map(Milliwatts)
}

pub fn limit(device: &Device) -> Option<Milliwatts> {
    field(device, ENFORCED_LIMIT)
}

impl Driver {
    pub fn module_draw(&self, gpu: &Gpu) -> Option<Milliwatts> {
        field(&self.device(gpu).ok()?, MEAN_DRAW)
    }
}

pub fn describe(device: &Device, model: &str, range: LimitRange) -> Option<Module> {
    let most = field(device, MAX_LIMIT).or_else(|| limit(device));
    // GH200's counter is known to be the module's, and its draw is too close to the module's to tell.
    if model.contains("GH200") {
        return Some(Module {
            gpus: 1,
            has_the_counter: true,
        });
    }
    Some(Module {
        gpus: (most?.round_up().0 / range.max.0).max(1),
        has_the_counter: counter_follows_module(device).unwrap_or(false),
    })
}

/// NVML does not say whose energy it counts, so this looks whether the counter runs at the module's draw or the GPU's.
fn counter_follows_module(device: &Device) -> Option<bool> {
    let first_mj = ask(|| device.total_energy_consumption()).ok()?;
    let from = Instant::now();
    std::thread::sleep(WATCHING_TIME);
    let last_mj = ask(|| device.total_energy_consumption()).ok()?;
    let counted_mw = last_mj.checked_sub(first_mj)? as f64 / from.elapsed().as_secs_f64();
    let of_gpu = f64::from(ask(|| device.power_usage()).ok()?);
    let of_module = f64::from(field(device, MEAN_DRAW)?.0);
    Some(counted_mw > (of_gpu + of_module) / 2.0)
}
