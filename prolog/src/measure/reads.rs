//! What can be learned of a GPU without writing to it.

use std::time::{Duration, Instant};

use libpower::converge::LoadDetail;
use libpower::gpu::Gpu;
use libpower::units::Megahertz;
use serde::Serialize;

use super::{POLL, milliseconds, watts};
use crate::nvml::{Driver, DriverError};

/// NVML's draw is a mean over one second, so this holds a few of them.
const WATCHING_TIME: Duration = Duration::from_secs(3);

#[derive(Serialize)]
pub struct ReadTime {
    pub call: &'static str,
    /// Absent if the GPU does not answer the call.
    pub median_ms: Option<f64>,
    pub longest_ms: Option<f64>,
}

#[derive(Serialize)]
pub struct Load {
    pub limit_w: Option<f64>,
    pub enforced_limit_w: Option<f64>,
    pub module_limit_w: Option<f64>,
    pub persistence: Option<bool>,
    pub mean_draw_w: Option<f64>,
    pub module_draw_w: Option<f64>,
    /// The rate of NVML's own counter, before a module's is divided among its GPUs.
    pub counter_w: Option<f64>,
    /// `gpu` or `module`: the one whose draw is nearer to the counter's rate.
    pub counter_scope: Option<&'static str>,
    pub counter_step_ms: Option<f64>,
    /// The share of the time for which the driver's counter of throttling ran.
    pub throttled_share: Option<f64>,
    pub utilization_pct: Option<u8>,
    pub clock_mhz: Option<Megahertz>,
    pub top_clock_mhz: Option<Megahertz>,
    pub has_gpm: bool,
}

pub fn time_reads(driver: &Driver, gpu: &Gpu) -> Result<Vec<ReadTime>, DriverError> {
    let calls = driver.time_reads(gpu)?.into_iter().map(|call| ReadTime {
        call: call.name,
        median_ms: call
            .times
            .get(call.times.len() / 2)
            .copied()
            .map(milliseconds),
        longest_ms: call.times.last().copied().map(milliseconds),
    });
    Ok(calls.collect())
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// How much a counter rose in a second, between its first and its last sample.
fn rate(samples: &[(Instant, u64)]) -> Option<f64> {
    let [(from, first), .., (until, last)] = samples else {
        return None;
    };
    Some(last.checked_sub(*first)? as f64 / (*until - *from).as_secs_f64())
}

pub fn watch_load(driver: &Driver, gpu: &Gpu) -> Result<Load, DriverError> {
    let undivided = Gpu {
        module: None,
        ..gpu.clone()
    };
    // GPM tells of the time between two looks.
    driver.load(gpu, LoadDetail::All);
    let (mut draws, mut module_draws) = (Vec::new(), Vec::new());
    let (mut energy, mut throttled) = (Vec::new(), Vec::new());
    let from = Instant::now();
    while from.elapsed() < WATCHING_TIME {
        let (counters, now) = (driver.counters(&undivided), Instant::now());
        energy.extend(counters.energy_mj.map(|value| (now, value)));
        throttled.extend(counters.throttled_ns.map(|value| (now, value)));
        draws.extend(driver.read(gpu)?.draw.map(watts));
        module_draws.extend(driver.module_draw(gpu).map(watts));
        std::thread::sleep(POLL);
    }
    // The counter moves in steps, so only the moments at which it has just moved give its rate.
    energy.dedup_by_key(|(_, value)| *value);
    let steps = energy.get(1..).unwrap_or_default();
    let gaps = Vec::from_iter(
        steps
            .windows(2)
            .map(|pair| milliseconds(pair[1].0 - pair[0].0)),
    );
    let counter_w = rate(steps).map(|milliwatts| milliwatts / 1e3);
    let (mean_draw_w, module_draw_w) = (mean(&draws), mean(&module_draws));
    let counter_scope = match (counter_w, mean_draw_w, module_draw_w) {
        (Some(counted), Some(own), Some(module)) if counted > (own + module) / 2.0 => {
            Some("module")
        }
        (Some(_), Some(_), _) => Some("gpu"),
        _ => None,
    };
    let (reading, load) = (driver.read(gpu)?, driver.load(gpu, LoadDetail::All));
    Ok(Load {
        limit_w: reading.settings.limit.map(watts),
        enforced_limit_w: reading.enforced_limit.map(watts),
        module_limit_w: reading.module_limit.map(watts),
        persistence: reading.settings.persistence,
        mean_draw_w,
        module_draw_w,
        counter_w,
        counter_scope,
        counter_step_ms: mean(&gaps),
        throttled_share: rate(&throttled).map(|nanoseconds| nanoseconds / 1e9),
        utilization_pct: load.utilization_pct,
        clock_mhz: load.clock,
        top_clock_mhz: load.top_clock,
        has_gpm: load.pipes.is_some(),
    })
}
