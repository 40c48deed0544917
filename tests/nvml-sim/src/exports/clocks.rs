//! The SM clock, its ceiling, and GPM's counters of activity.

use std::ffi::c_char;

use crate::abi::{Error, Handle, Out, Result, put, status};
use crate::client::{on_gpu, require_root};
use crate::events::Cause;
use crate::gpu::Gpu;
use crate::work::Pace;

const VOLTA: u32 = 5;
const HOPPER: u32 = 9;
/// The graphics clock and the SM clock are one.
const SM_CLOCKS: [u32; 2] = [0, 1];
const DRAM_METRIC: u32 = 10;
const FP32_METRIC: u32 = 12;

#[repr(C)]
pub struct GpmSupport {
    version: u32,
    is_supported: u32,
}

#[repr(C)]
struct GpmMetric {
    id: u32,
    status: u32,
    value: f64,
    names: [*const c_char; 3],
}

/// A sample holds the pace at its time, so the metrics are those of the later one.
#[repr(C)]
pub struct GpmMetrics<'a> {
    version: u32,
    count: u32,
    samples: [Option<&'a Pace>; 2],
    metrics: [GpmMetric; 210],
}

export! {
    fn nvmlDeviceGetClockInfo(device: Handle, kind: u32, out: Out<u32>) = |call|
        on_gpu(call, device, |gpu| put_sm_clock(kind, out, gpu.pace.clock_mhz));
    fn nvmlDeviceGetMaxClockInfo(device: Handle, kind: u32, out: Out<u32>) = |call|
        on_gpu(call, device, |gpu| put_sm_clock(kind, out, gpu.top_mhz()));
    fn nvmlDeviceSetGpuLockedClocks(device: Handle, least_mhz: u32, most_mhz: u32) = |call|
        on_gpu(call, device, |gpu| {
            if least_mhz > most_mhz {
                return Err(Error::INVALID_ARGUMENT);
            }
            set_ceiling(gpu, Some(most_mhz))
        });
    fn nvmlDeviceResetGpuLockedClocks(device: Handle) = |call|
        on_gpu(call, device, |gpu| set_ceiling(gpu, None));

    fn nvmlGpmQueryDeviceSupport(device: Handle, out: Out<GpmSupport>) = |call|
        on_gpu(call, device, |gpu| {
            put(out, GpmSupport { version: 1, is_supported: has_gpm(gpu).into() })
        });
    fn nvmlGpmSampleAlloc(out: Out<*mut Pace>) = |_|
        status(put(out, Box::into_raw(Box::default())));
    fn nvmlGpmSampleFree(sample: Option<Box<Pace>>) = |_|
        status(sample.map(drop).ok_or(Error::INVALID_ARGUMENT));
    fn nvmlGpmSampleGet(device: Handle, sample: Out<Pace>) = |call|
        on_gpu(call, device, |gpu| {
            if !has_gpm(gpu) {
                return Err(Error::NOT_SUPPORTED);
            }
            put(sample, gpu.pace)
        });
    fn nvmlGpmMetricsGet(request: Out<GpmMetrics>) = |_| status(fill_metrics(request));
}

fn has_gpm(gpu: &Gpu) -> bool {
    gpu.board().architecture >= HOPPER
}

fn put_sm_clock(kind: u32, out: Out<u32>, mhz: u32) -> Result {
    if !SM_CLOCKS.contains(&kind) {
        return Err(Error::NOT_SUPPORTED);
    }
    put(out, mhz)
}

fn set_ceiling(gpu: &mut Gpu, ceiling_mhz: Option<u32>) -> Result {
    if gpu.board().architecture < VOLTA {
        return Err(Error::NOT_SUPPORTED);
    }
    require_root()?;
    gpu.set_ceiling(ceiling_mhz, Cause::Nvml);
    Ok(())
}

fn fill_metrics(request: Out<GpmMetrics>) -> Result {
    let Some(GpmMetrics {
        count,
        samples: [Some(_), Some(pace)],
        metrics,
        ..
    }) = request
    else {
        return Err(Error::INVALID_ARGUMENT);
    };
    for metric in metrics.iter_mut().take(*count as usize) {
        metric.value = match metric.id {
            DRAM_METRIC => 100.0 * pace.memory,
            FP32_METRIC => 100.0 * pace.pipes,
            _ => 0.0,
        };
        (metric.status, metric.names) = (0, [c"".as_ptr(); 3]);
    }
    Ok(())
}
