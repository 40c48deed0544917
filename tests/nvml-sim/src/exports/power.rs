//! Limits, persistence mode, draw and counters.

use crate::abi::{Error, FieldValue, Handle, Out, Result, Utilization, ViolationTime, put, status};
use crate::client::{on_device, on_gpu, require_root};
use crate::events::{Cause, now_us};
use crate::gpu::Gpu;

const POLICY_POWER: u32 = 0;
const REASON_IDLE: u64 = 0x1;
const REASON_POWER_CAP: u64 = 0x4;
const TYPE_U32: u32 = 1;
const TYPE_U64: u32 = 3;

export! {
    fn nvmlDeviceGetPowerManagementLimit(device: Handle, out: Out<u32>) = |call|
        on_gpu(call, device, |gpu| put(out, gpu.limit_mw()));

    fn nvmlDeviceGetPowerManagementDefaultLimit(device: Handle, out: Out<u32>) = |call|
        on_gpu(call, device, |gpu| put(out, gpu.board().max_mw));

    fn nvmlDeviceGetPowerManagementLimitConstraints(device: Handle, min: Out<u32>, max: Out<u32>) = |call|
        on_gpu(call, device, |gpu| put(min, gpu.board().min_mw).and(put(max, gpu.board().max_mw)));

    fn nvmlDeviceGetEnforcedPowerLimit(device: Handle, out: Out<u32>) = |call|
        on_gpu(call, device, |gpu| put(out, gpu.enforced_limit_mw()));

    fn nvmlDeviceSetPowerManagementLimit(device: Handle, limit_mw: u32) = |call|
        on_gpu(call, device, |gpu| {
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
            gpu.set_persistence(mode == 1, Cause::Nvml);
            Ok(())
        });

    // A MIG slice reports its whole GPU's draw.
    fn nvmlDeviceGetPowerUsage(device: Handle, out: Out<u32>) = |call|
        on_device(call, device, |gpu| put(out, gpu.draw_mw()));

    fn nvmlDeviceGetTotalEnergyConsumption(device: Handle, out: Out<u64>) = |call|
        on_gpu(call, device, |gpu| put(out, gpu.energy_mj()));

    fn nvmlDeviceGetUtilizationRates(device: Handle, out: Out<Utilization>) = |call|
        on_gpu(call, device, |gpu| {
            if gpu.mig.is_on {
                return Err(Error::NOT_SUPPORTED);
            }
            let percent = 100 * u32::from(gpu.is_busy());
            put(out, Utilization { gpu: percent, memory: percent })
        });

    fn nvmlDeviceGetCurrentClocksEventReasons(device: Handle, out: Out<u64>) = |call|
        on_gpu(call, device, |gpu| put(out, clock_reasons(gpu)));

    fn nvmlDeviceGetCurrentClocksThrottleReasons(device: Handle, out: Out<u64>) = |call|
        on_gpu(call, device, |gpu| put(out, clock_reasons(gpu)));

    fn nvmlDeviceGetViolationStatus(device: Handle, policy: u32, out: Out<ViolationTime>) = |call|
        on_gpu(call, device, |gpu| {
            let violation_ns = if policy == POLICY_POWER { gpu.throttled_ns() } else { 0 };
            put(out, ViolationTime { reference_us: now_us(), violation_ns })
        });

    fn nvmlDeviceGetFieldValues(device: Handle, count: i32, fields: *mut FieldValue) = |call|
        on_gpu(call, device, |gpu| {
            if fields.is_null() || count < 1 {
                return Err(Error::INVALID_ARGUMENT);
            }
            // SAFETY: NVML's contract is that `fields` points at `count` entries.
            for field in unsafe { std::slice::from_raw_parts_mut(fields, count as usize) } {
                field.status = status(fill(field, gpu));
            }
            Ok(())
        });
}

fn clock_reasons(gpu: &Gpu) -> u64 {
    match (gpu.is_throttled(), gpu.is_busy()) {
        (true, _) => REASON_POWER_CAP,
        (false, true) => 0,
        (false, false) => REASON_IDLE,
    }
}

fn fill(field: &mut FieldValue, gpu: &Gpu) -> Result {
    (field.timestamp_us, field.latency_us) = (now_us(), 0);
    (field.value_type, field.value) = match (field.id, field.scope) {
        (74, 0) => (TYPE_U64, gpu.throttled_ns()),
        (83 | 191, 0) => (TYPE_U64, gpu.energy_mj()),
        (185 | 186, 0) => (TYPE_U32, gpu.draw_mw().into()),
        (187, 0) => (TYPE_U32, gpu.board().min_mw.into()),
        (188 | 189, 0) => (TYPE_U32, gpu.board().max_mw.into()),
        (190, 0) => (TYPE_U32, gpu.enforced_limit_mw().into()),
        (192, 0) => (TYPE_U32, gpu.limit_mw().into()),
        _ => return Err(Error::NOT_SUPPORTED),
    };
    Ok(())
}
