//! A GPU's load, and the ceiling on its SM clock.

use libpower::converge::LoadDetail;
use libpower::gpu::Gpu;
use libpower::saving::GpuLoad;
use libpower::units::Megahertz;
use nvml_wrapper::Device;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::enums::device::GpuLockedClocksSetting;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};
use nvml_wrapper_sys::bindings::nvmlGpmSample_t;
use tracing::debug;

use super::{Driver, DriverError, ask, to};

/// The memory comes first. The integer pipe is left out, because a GPU that only waits for others keeps it busy.
const METRICS: [GpmMetricId; 5] = [
    GpmMetricId::DramBwUtil,
    GpmMetricId::AnyTensorUtil,
    GpmMetricId::Fp64Util,
    GpmMetricId::Fp32Util,
    GpmMetricId::Fp16Util,
];

/// What is kept of one GPU between two looks.
#[derive(Default)]
pub(super) struct ClockFacts {
    top: Option<Megahertz>,
    has_gpm: Option<bool>,
    gpm_sample: Option<nvmlGpmSample_t>,
}

impl Driver {
    pub fn load(&self, gpu: &Gpu, detail: LoadDetail) -> GpuLoad {
        let mut load = GpuLoad::default();
        let Ok(device) = self.device(gpu) else {
            return load;
        };
        if let Ok(rates) = ask(|| device.utilization_rates()) {
            load.utilization_pct = rates.gpu.try_into().ok();
            load.memory_pct = rates.memory.try_into().ok();
        }
        if detail == LoadDetail::Utilization {
            return load;
        }
        let mut all_facts = self.clock_facts.borrow_mut();
        let facts = all_facts.entry(gpu.uuid.clone()).or_default();
        if facts.top.is_none() {
            facts.top = ask(|| device.max_clock_info(Clock::SM)).ok().map(Megahertz);
        }
        load.top_clock = facts.top;
        load.clock = ask(|| device.clock_info(Clock::SM)).ok().map(Megahertz);
        if (load.clock < load.top_clock || detail == LoadDetail::All)
            && let Ok(reasons) = ask(|| device.current_throttle_reasons())
        {
            load.is_power_capped = Some(reasons.contains(ThrottleReasons::SW_POWER_CAP));
            load.has_clock_setting = reasons.contains(ThrottleReasons::APPLICATIONS_CLOCKS_SETTING);
        }
        if detail == LoadDetail::All {
            (load.dram, load.pipes) = self.gpm_activity(&device, facts).unzip();
        }
        load
    }

    /// The activity of the memory and of the pipes since the last look, in thousandths. It takes Hopper or newer.
    fn gpm_activity(&self, device: &Device, facts: &mut ClockFacts) -> Option<(u32, u32)> {
        if !*facts
            .has_gpm
            .get_or_insert_with(|| ask(|| device.gpm_support()).unwrap_or(false))
        {
            return None;
        }
        let new = ask(|| device.gpm_sample()).ok()?;
        // SAFETY: `self.nvml` made this sample, and nothing else has its handle.
        let last = facts
            .gpm_sample
            .take()
            .map(|it| unsafe { GpmSample::from_handle(&self.nvml, it) });
        let metrics = last.map(|last| ask(|| gpm_metrics_get(&self.nvml, &last, &new, &METRICS)));
        facts.gpm_sample = Some(new.into_handle());
        let percents = Vec::from_iter(
            metrics?
                .ok()?
                .into_iter()
                .map(|it| it.map_or(0.0, |it| it.value)),
        );
        let (dram, pipes) = percents.split_first()?;
        Some((
            (dram * 10.0).round() as u32,
            (pipes.iter().sum::<f64>() * 10.0).round() as u32,
        ))
    }

    pub(super) fn free_gpm_samples(&self) {
        for sample in self
            .clock_facts
            .take()
            .into_values()
            .filter_map(|facts| facts.gpm_sample)
        {
            // SAFETY: as above.
            drop(unsafe { GpmSample::from_handle(&self.nvml, sample) });
        }
    }

    pub fn set_clock_ceiling(
        &self,
        gpu: &Gpu,
        ceiling: Option<Megahertz>,
    ) -> Result<(), DriverError> {
        let mut device = self.device(gpu)?;
        debug!(
            "GPU {}: set the ceiling on its clock to {ceiling:?}",
            gpu.index
        );
        let Some(Megahertz(max_clock_mhz)) = ceiling else {
            return ask(|| device.reset_gpu_locked_clocks())
                .map_err(to("lift the ceiling on the clock"));
        };
        // With no floor, an idle GPU still drops its clock.
        let range = GpuLockedClocksSetting::Numeric {
            min_clock_mhz: 0,
            max_clock_mhz,
        };
        ask(|| device.set_gpu_locked_clocks(range)).map_err(to("set a ceiling on the clock"))
    }
}
