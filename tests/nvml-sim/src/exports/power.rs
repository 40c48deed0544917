//! Limits, persistence mode, draw and counters.

use crate::abi::{Error, Handle, Out, Result, Utilization, ViolationTime, put};
use crate::client::{on_device, on_gpu, require_root};
use crate::events::{Cause, now_us};
use crate::gpu::Gpu;
use crate::sensor::clock_us;
use crate::session::has_other_clients;

const POLICY_POWER: u32 = 0;
const REASON_IDLE: u64 = 0x1;
const REASON_CLOCK_SETTING: u64 = 0x2;
const REASON_POWER_CAP: u64 = 0x4;

export! {
    fn nvmlDeviceGetPowerManagementLimit(device: Handle, out: Out<u32>) = |call|
        on_managed_gpu(call, device, |gpu| put(out, gpu.limit_mw()));

    fn nvmlDeviceGetPowerManagementDefaultLimit(device: Handle, out: Out<u32>) = |call|
        on_managed_gpu(call, device, |gpu| put(out, gpu.board().default_mw));

    fn nvmlDeviceGetPowerManagementLimitConstraints(device: Handle, min: Out<u32>, max: Out<u32>) = |call|
        on_managed_gpu(call, device, |gpu| put(min, gpu.board().min_mw).and(put(max, gpu.board().max_mw)));

    fn nvmlDeviceGetEnforcedPowerLimit(device: Handle, out: Out<u32>) = |call|
        on_managed_gpu(call, device, |gpu| put(out, gpu.enforced_limit_mw()));

    fn nvmlDeviceSetPowerManagementLimit(device: Handle, limit_mw: u32) = |call|
        on_managed_gpu(call, device, |gpu| {
            require_root()?;
            if !(gpu.board().min_mw..=gpu.board().max_mw).contains(&limit_mw) {
                return Err(Error::INVALID_ARGUMENT);
            }
            gpu.set_limit(limit_mw, Cause::Nvml);
            Ok(())
        });

    fn nvmlDeviceGetPersistenceMode(device: Handle, out: Out<u32>) = |call|
        on_gpu(call, device, |gpu| put(out, gpu.persistence().into()));

    fn nvmlDeviceSetPersistenceMode(device: Handle, mode: u32) = |call|
        on_gpu(call, device, |gpu| {
            require_root()?;
            if mode > 1 {
                return Err(Error::INVALID_ARGUMENT);
            }
            // On Grace this takes the GPU's memory offline.
            if mode == 0 && gpu.persistence() && gpu.module.is_some() && has_other_clients()? {
                return Err(Error::IN_USE);
            }
            gpu.set_persistence(mode == 1, Cause::Nvml);
            Ok(())
        });

    // A MIG slice reports its whole GPU's draw.
    fn nvmlDeviceGetPowerUsage(device: Handle, out: Out<u32>) = |call|
        on_device(call, device, |gpu| {
            require_power_management(gpu)?;
            let is_mean = gpu.board().reads_mean_draw() && !gpu.instant_draw;
            put(out, if is_mean { gpu.sensor.mean_mw() } else { gpu.sensor.draw_mw() })
        });

    fn nvmlDeviceGetTotalEnergyConsumption(device: Handle, out: Out<u64>) = |call|
        on_gpu(call, device, |gpu| put(out, energy_mj(gpu)?));

    fn nvmlDeviceGetUtilizationRates(device: Handle, out: Out<Utilization>) = |call|
        on_gpu(call, device, |gpu| {
            if gpu.mig.is_on {
                return Err(Error::NOT_SUPPORTED);
            }
            let percent = |share: f64| (100.0 * share).round() as u32;
            put(out, Utilization { gpu: percent(gpu.pace.busy), memory: percent(gpu.pace.memory) })
        });

    fn nvmlDeviceGetCurrentClocksEventReasons(device: Handle, out: Out<u64>) = |call|
        on_gpu(call, device, |gpu| put(out, clock_reasons(gpu)));

    fn nvmlDeviceGetCurrentClocksThrottleReasons(device: Handle, out: Out<u64>) = |call|
        on_gpu(call, device, |gpu| put(out, clock_reasons(gpu)));

    fn nvmlDeviceGetViolationStatus(device: Handle, policy: u32, out: Out<ViolationTime>) = |call|
        on_managed_gpu(call, device, |gpu| {
            let violation_ns = if policy == POLICY_POWER { gpu.violation_ns() } else { 0 };
            put(out, ViolationTime { reference_us: now_us(), violation_ns })
        });
}

pub fn require_power_management(gpu: &Gpu) -> Result {
    if !gpu.board().has_power_management {
        return Err(Error::NOT_SUPPORTED);
    }
    Ok(())
}

pub fn energy_mj(gpu: &Gpu) -> Result<u64> {
    if !gpu.board().has_energy_counter() {
        return Err(Error::NOT_SUPPORTED);
    }
    Ok(gpu.energy_mj(clock_us()))
}

fn on_managed_gpu(call: &str, device: Handle, body: impl FnOnce(&mut Gpu) -> Result) -> u32 {
    on_gpu(call, device, |gpu| {
        require_power_management(gpu)?;
        body(gpu)
    })
}

fn clock_reasons(gpu: &Gpu) -> u64 {
    match (gpu.is_capped(), gpu.is_busy()) {
        (true, _) => REASON_POWER_CAP,
        (false, true) if gpu.ceiling_mhz().is_some() => REASON_CLOCK_SETTING,
        (false, true) => 0,
        (false, false) => REASON_IDLE,
    }
}
