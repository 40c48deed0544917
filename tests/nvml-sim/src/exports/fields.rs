//! Values that are asked for by a field's id, of a GPU or of its module.

use super::power::{energy_mj, require_power_management};
use crate::abi::{Error, FieldValue, Handle, Result, status};
use crate::client::on_gpu;
use crate::events::now_us;
use crate::gpu::Gpu;

const SCOPE_GPU: u32 = 0;
const SCOPE_MODULE: u32 = 1;
const TYPE_U32: u32 = 1;
const TYPE_U64: u32 = 3;

const VIOLATION: u32 = 74;
const TOTAL_ENERGY: u32 = 83;
const MEAN_DRAW: u32 = 185;
const INSTANT_DRAW: u32 = 186;
const MIN_LIMIT: u32 = 187;
const MAX_LIMIT: u32 = 188;
const DEFAULT_LIMIT: u32 = 189;
const ENFORCED_LIMIT: u32 = 190;
const ENERGY: u32 = 191;
const REQUESTED_LIMIT: u32 = 192;

export! {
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

fn fill(field: &mut FieldValue, gpu: &Gpu) -> Result {
    (field.timestamp_us, field.latency_us) = (now_us(), 0);
    require_power_management(gpu)?;
    (field.value_type, field.value) = match (field.id, field.scope) {
        (VIOLATION, SCOPE_GPU) => (TYPE_U64, gpu.violation_ns()),
        (TOTAL_ENERGY | ENERGY, SCOPE_GPU) => (TYPE_U64, energy_mj(gpu)?),
        (id, SCOPE_GPU) => (TYPE_U32, gpu_mw(id, gpu)?.into()),
        (id, SCOPE_MODULE) => (TYPE_U32, module_mw(id, gpu)?.into()),
        _ => return Err(Error::NOT_SUPPORTED),
    };
    Ok(())
}

fn gpu_mw(id: u32, gpu: &Gpu) -> Result<u32> {
    match id {
        MEAN_DRAW => Ok(gpu.sensor.mean_mw()),
        INSTANT_DRAW => Ok(gpu.sensor.draw_mw()),
        MIN_LIMIT => Ok(gpu.board().min_mw),
        MAX_LIMIT => Ok(gpu.board().max_mw),
        DEFAULT_LIMIT => Ok(gpu.board().default_mw),
        ENFORCED_LIMIT => Ok(gpu.enforced_limit_mw()),
        REQUESTED_LIMIT => Ok(gpu.limit_mw()),
        _ => Err(Error::NOT_SUPPORTED),
    }
}

fn module_mw(id: u32, gpu: &Gpu) -> Result<u32> {
    let (Some(kind), Some(module)) = (&gpu.board().module, &gpu.module) else {
        return Err(Error::NOT_SUPPORTED);
    };
    match id {
        MEAN_DRAW => Ok(module.sensor.mean_mw()),
        INSTANT_DRAW => Ok(module.sensor.draw_mw()),
        MIN_LIMIT => Ok(kind.min_mw),
        MAX_LIMIT | DEFAULT_LIMIT => Ok(kind.max_mw),
        ENFORCED_LIMIT | REQUESTED_LIMIT => Ok(module.limit_mw),
        _ => Err(Error::NOT_SUPPORTED),
    }
}
