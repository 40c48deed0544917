//! A GPU's limit, profiles and persistence mode, and its counters.

use libpower::counters::Counters;
use libpower::gpu::{Gpu, GpuSettings, Reading};
use libpower::units::Milliwatts;
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::PerformancePolicy;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::structs::device::FieldId;
use tracing::debug;

use super::{Driver, DriverError, ask, if_supported, module, raw, to};

/// Nanoseconds spent under the software power cap.
const POWER_CAP_TIME: FieldId = FieldId(74);

impl Driver {
    fn on_device<T>(
        &self,
        gpu: &Gpu,
        work: impl FnOnce(Device) -> Result<T, DriverError>,
    ) -> Result<T, DriverError> {
        work(self.device(gpu)?).inspect_err(|_| self.drop_handle(gpu))
    }

    pub fn read(&self, gpu: &Gpu) -> Result<Reading, DriverError> {
        self.on_device(gpu, |device| {
            let mut reading = Reading {
                draw: ask(|| device.power_usage()).ok().map(Milliwatts),
                module_limit: gpu.module.and_then(|_| module::limit(&device)),
                ..Reading::default()
            };
            read_limits(&device, &mut reading)?;
            read_profiles(&device, gpu, &mut reading);
            reading.settings.persistence = persistence(&device);
            Ok(reading)
        })
    }

    /// Reads the settings, and the rest only if they differ from `last`.
    pub fn read_again(
        &self,
        gpu: &Gpu,
        last: &Reading,
        with_persistence: bool,
    ) -> Result<Reading, DriverError> {
        let mut reading = *last;
        self.on_device(gpu, |device| {
            reading.settings.limit = configured_limit(&device)?;
            read_profiles(&device, gpu, &mut reading);
            if with_persistence {
                reading.settings.persistence = persistence(&device);
            }
            Ok(())
        })?;
        if reading == *last {
            Ok(reading)
        } else {
            self.read(gpu)
        }
    }

    /// A module's energy is divided among its GPUs, so that sums count it once.
    pub fn counters(&self, gpu: &Gpu) -> Counters {
        let Ok(device) = self.device(gpu) else {
            return Counters::default();
        };
        let sharers = match gpu.module {
            Some(module) if module.has_the_counter => u64::from(module.gpus.max(1)),
            _ => 1,
        };
        let energy_mj = ask(|| device.total_energy_consumption()).ok();
        Counters {
            energy_mj: energy_mj.map(|energy| energy / sharers),
            throttled_ns: capped_time(&device),
        }
    }

    /// Takes a GPU from `from` to `wanted`. Every part is tried, and the first failure is returned with the read-back.
    /// A driver that refuses to change persistence mode has not failed: the settings hold while it has a client.
    pub fn write(
        &self,
        gpu: &Gpu,
        from: &Reading,
        wanted: GpuSettings,
    ) -> Result<(Reading, Option<DriverError>), DriverError> {
        let mut reading = *from;
        let mut failures = Vec::new();
        let mut is_persistence_refused = false;
        self.on_device(gpu, |mut device| {
            if (from.settings.persistence, wanted.persistence) == (Some(false), Some(true)) {
                is_persistence_refused = !set_persistence(&mut device, gpu, true);
                reading.settings.persistence = persistence(&device);
            }
            if wanted.limit != from.settings.limit
                && let Some(limit) = wanted.limit
            {
                let result = ask(|| device.set_power_management_limit(limit.0));
                let watts = limit.round_up();
                debug!("GPU {}: set the limit to {watts}: {result:?}", gpu.index);
                failures.extend(result.map_err(to("set the limit")).err());
            }
            if let (Some(old), Some(new)) = (from.settings.profiles, wanted.profiles)
                && old != new
            {
                let result = ask(|| raw::replace_profiles(&device, old, new));
                debug!("GPU {}: set the profiles to [{new}]: {result:?}", gpu.index);
                failures.extend(result.map_err(to("set the profiles")).err());
                read_profiles(&device, gpu, &mut reading);
            }
            // Always, because a profile may move the limit.
            read_limits(&device, &mut reading)
        })?;
        // Last, and only once the rest is verified: without it the driver may drop what was just written.
        let all_but_persistence = GpuSettings {
            persistence: Some(true),
            ..wanted
        };
        if wanted.persistence == Some(false) && reading.settings == all_but_persistence {
            is_persistence_refused = !set_persistence(&mut self.device(gpu)?, gpu, false);
            self.drop_handle(gpu);
            reading.settings.persistence = persistence(&self.device(gpu)?);
        }
        let got = reading.settings;
        let not_kept = if got.limit != wanted.limit {
            "limit"
        } else if got.profiles != wanted.profiles {
            "profiles"
        } else if got.persistence != wanted.persistence && !is_persistence_refused {
            "persistence mode"
        } else {
            return Ok((reading, None));
        };
        let failure = failures.into_iter().next();
        Ok((reading, failure.or(Some(DriverError::NotKept(not_kept)))))
    }
}

fn configured_limit(device: &Device) -> Result<Option<Milliwatts>, DriverError> {
    let limit = if_supported(ask(|| device.power_management_limit()));
    Ok(limit.map_err(to("read the limit"))?.map(Milliwatts))
}

/// Some GPUs tell only one of the two.
fn read_limits(device: &Device, reading: &mut Reading) -> Result<(), DriverError> {
    let configured = configured_limit(device)?;
    reading.enforced_limit = match if_supported(ask(|| device.enforced_power_limit())) {
        Err(error) if configured.is_none() => return Err(to("read the limit")(error)),
        enforced => enforced.ok().flatten().map(Milliwatts),
    };
    reading.settings.limit = configured.or(reading.enforced_limit);
    Ok(())
}

/// Profiles that cannot be read are not written either, and the limit works without them.
fn read_profiles(device: &Device, gpu: &Gpu, reading: &mut Reading) {
    if gpu.profiles.is_empty() {
        return;
    }
    let current = ask(|| raw::current_profiles(device)).ok();
    reading.settings.profiles = current.map(|profiles| profiles.requested);
    reading.enforced_profiles = current.map(|it| it.enforced).unwrap_or_default();
}

fn persistence(device: &Device) -> Option<bool> {
    ask(|| device.is_in_persistent_mode()).ok()
}

/// Returns whether the driver took it.
fn set_persistence(device: &mut Device, gpu: &Gpu, on: bool) -> bool {
    let result = ask(|| device.set_persistent(on));
    debug!("GPU {}: set persistence mode {on}: {result:?}", gpu.index);
    result.is_ok()
}

pub(super) fn capped_time(device: &Device) -> Option<u64> {
    let mut fields = ask(|| device.field_values_for(&[POWER_CAP_TIME])).unwrap_or_default();
    if let Some(Ok(field)) = fields.pop()
        && let Ok(SampleValue::U64(nanoseconds)) = field.value
    {
        return Some(nanoseconds);
    }
    let by_older_call = ask(|| device.violation_status(PerformancePolicy::Power));
    Some(by_older_call.ok()?.violation_time)
}
