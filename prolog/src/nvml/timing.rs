//! How long this driver takes to answer each read that the agent makes.

use std::time::{Duration, Instant};

use libpower::gpu::Gpu;
use nvml_wrapper::enum_wrappers::device::Clock;

use super::settings::capped_time;
use super::{Driver, DriverError, ask, raw};

const ROUNDS: usize = 11;

/// The sorted times of one call. There are none if the GPU does not answer it.
pub struct CallTimes {
    pub name: &'static str,
    pub times: Vec<Duration>,
}

fn time(name: &'static str, call: impl Fn() -> bool) -> CallTimes {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let from = Instant::now();
        if ask(&call) {
            times.push(from.elapsed());
        }
    }
    times.sort();
    CallTimes { name, times }
}

impl Driver {
    pub fn time_reads(&self, gpu: &Gpu) -> Result<Vec<CallTimes>, DriverError> {
        let device = &self.device(gpu)?;
        Ok(vec![
            time("limit", || device.power_management_limit().is_ok()),
            time("enforced limit", || device.enforced_power_limit().is_ok()),
            time("profiles", || raw::current_profiles(device).is_ok()),
            time("persistence", || device.is_in_persistent_mode().is_ok()),
            time("draw", || device.power_usage().is_ok()),
            time("energy", || device.total_energy_consumption().is_ok()),
            time("throttled time", || capped_time(device).is_some()),
            time("utilization", || device.utilization_rates().is_ok()),
            time("clock", || device.clock_info(Clock::SM).is_ok()),
            time("clock's reasons", || {
                device.current_throttle_reasons().is_ok()
            }),
        ])
    }
}
