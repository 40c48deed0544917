//! Reads and writes GPUs through NVML.

mod instances;
mod mig;
mod raw;

use std::path::{Path, PathBuf};

use libpower::gres::DetectedSlice;
use libpower::inventory::{Gpu, Inventory, LimitRange, Reading, Settings};
use libpower::meter::Counters;
use libpower::units::{GpuIndex, Milliwatts, MinorNumber};
use nvml_wrapper::enum_wrappers::device::PerformancePolicy;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::{Device, Nvml};

pub use mig::{Others, Reached};

/// Nanoseconds spent under the software power cap.
const POWER_CAP_TIME: FieldId = FieldId(74);

#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error("cannot start {}: {source}; check the NVIDIA driver, and nvml.library in gpupower.toml", library.display())]
    Start { library: PathBuf, source: NvmlError },
    #[error("cannot {action}: {source}")]
    Call {
        action: &'static str,
        source: NvmlError,
    },
    #[error("the GPU took the {0} but reads back another")]
    NotKept(&'static str),
}

fn to(action: &'static str) -> impl Fn(NvmlError) -> DriverError {
    move |source| DriverError::Call { action, source }
}

/// Turns "this GPU or driver has no such thing" into `None`.
fn if_supported<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(
            NvmlError::NotSupported
            | NvmlError::FunctionNotFound
            | NvmlError::FailedToLoadSymbol(_),
        ) => Ok(None),
        result => result.map(Some),
    }
}

pub struct Driver {
    /// Boxed, since it holds hundreds of functions, and every move would copy them.
    nvml: Box<Nvml>,
}

impl Driver {
    pub fn open(library: &Path) -> Result<Driver, DriverError> {
        let nvml = Nvml::builder().lib_path(library.as_os_str()).init();
        Ok(Driver {
            nvml: nvml.map(Box::new).map_err(|source| DriverError::Start {
                library: library.to_owned(),
                source,
            })?,
        })
    }

    pub fn inventory(&self) -> Result<Inventory, DriverError> {
        let mut inventory = Inventory {
            driver: self.nvml.sys_driver_version().unwrap_or_default(),
            ..Inventory::default()
        };
        for index in (0..self.nvml.device_count().map_err(to("count the GPUs"))?).map(GpuIndex) {
            match self.describe(index) {
                Ok(gpu) => inventory.gpus.push(gpu),
                Err(_) => inventory.unreadable.push(index),
            }
        }
        Ok(inventory)
    }

    fn describe(&self, index: GpuIndex) -> Result<Gpu, NvmlError> {
        let device = self.nvml.device_by_index(index.0)?;
        let range =
            if_supported(device.power_management_limit_constraints())?.map(|range| LimitRange {
                min: Milliwatts(range.min_limit).round_up(),
                max: Milliwatts(range.max_limit).round_down(),
            });
        Ok(Gpu {
            index,
            uuid: device.uuid()?,
            model: device.name()?,
            minor: if_supported(device.minor_number())?.map(MinorNumber),
            pci_bus_id: device.pci_info().ok().map(|pci| pci.bus_id),
            range: range.filter(|range| range.min <= range.max && range.max.0 > 0),
            // Limits work without profiles, so no failure here costs the whole GPU.
            profiles: raw::offered_profiles(&device).unwrap_or_default(),
            slices: slices_of(&device)?,
        })
    }

    /// Handles are not kept: turning persistence mode off can void them.
    fn device(&self, gpu: &Gpu) -> Result<Device<'_>, DriverError> {
        let device = self
            .nvml
            .device_by_index(gpu.index.0)
            .map_err(to("open the GPU"))?;
        let is_same = device.uuid().map_err(to("open the GPU"))? == gpu.uuid;
        if is_same {
            Ok(device)
        } else {
            Err(to("open the GPU")(NvmlError::NotFound))
        }
    }

    pub fn read(&self, gpu: &Gpu) -> Result<Reading, DriverError> {
        read(&self.device(gpu)?, gpu)
    }

    pub fn counters(&self, gpu: &Gpu) -> Counters {
        let Ok(device) = self.device(gpu) else {
            return Counters::default();
        };
        let by_field = || match device
            .field_values_for(&[POWER_CAP_TIME])
            .ok()?
            .pop()?
            .ok()?
            .value
            .ok()?
        {
            SampleValue::U64(nanoseconds) => Some(nanoseconds),
            _ => None,
        };
        let by_older_call = || {
            device
                .violation_status(PerformancePolicy::Power)
                .ok()
                .map(|status| status.violation_time)
        };
        Counters {
            energy_mj: device.total_energy_consumption().ok(),
            throttled_ns: by_field().or_else(by_older_call),
        }
    }

    /// Takes a GPU from `from` to `wanted`. Every part is tried, and the first failure is returned with the read-back.
    pub fn write(
        &self,
        gpu: &Gpu,
        from: Settings,
        wanted: Settings,
    ) -> Result<(Reading, Option<DriverError>), DriverError> {
        let mut device = self.device(gpu)?;
        let mut results = Vec::new();
        if (from.persistence, wanted.persistence) == (Some(false), Some(true)) {
            results.push(set_persistence(&mut device, true));
        }
        results.push(set_limit(&mut device, from.limit, wanted.limit));
        if let Some((from, profiles)) = from
            .profiles
            .zip(wanted.profiles)
            .filter(|(from, wanted)| from != wanted)
        {
            results.push(
                raw::replace_profiles(&device, from, profiles).map_err(to("set the profiles")),
            );
            // A profile may move the limit.
            results.push(
                configured_limit(&device)
                    .and_then(|moved| set_limit(&mut device, moved, wanted.limit)),
            );
        }
        let mut reading = read(&device, gpu)?;
        // Last, and only once the rest is verified: without it the driver may drop what was just written.
        if wanted.persistence == Some(false)
            && reading.settings
                == (Settings {
                    persistence: Some(true),
                    ..wanted
                })
        {
            results.push(set_persistence(&mut device, false));
            reading = self.read(gpu)?;
        }
        let got = reading.settings;
        let parts = [
            ("limit", got.limit == wanted.limit),
            ("profiles", got.profiles == wanted.profiles),
            ("persistence mode", got.persistence == wanted.persistence),
        ];
        let not_kept = parts
            .into_iter()
            .find(|(_, kept)| !kept)
            .map(|(part, _)| DriverError::NotKept(part));
        Ok((
            reading,
            not_kept.map(|not_kept| {
                results
                    .into_iter()
                    .find_map(Result::err)
                    .unwrap_or(not_kept)
            }),
        ))
    }
}

fn set_persistence(device: &mut Device, on: bool) -> Result<(), DriverError> {
    device
        .set_persistent(on)
        .map_err(to("set persistence mode"))
}

fn set_limit(
    device: &mut Device,
    now: Option<Milliwatts>,
    wanted: Option<Milliwatts>,
) -> Result<(), DriverError> {
    match wanted.filter(|_| wanted != now) {
        Some(limit) => device
            .set_power_management_limit(limit.0)
            .map_err(to("set the limit")),
        None => Ok(()),
    }
}

fn configured_limit(device: &Device) -> Result<Option<Milliwatts>, DriverError> {
    let limit = if_supported(device.power_management_limit()).map_err(to("read the limit"))?;
    Ok(limit.map(Milliwatts))
}

fn read(device: &Device, gpu: &Gpu) -> Result<Reading, DriverError> {
    let enforced_limit = if_supported(device.enforced_power_limit())
        .map_err(to("read the limit"))?
        .map(Milliwatts);
    let configured = configured_limit(device)?;
    let profiles = (!gpu.profiles.is_empty())
        .then(|| raw::current_profiles(device))
        .transpose()
        .map_err(to("read the profiles"))?;
    Ok(Reading {
        settings: Settings {
            limit: configured.or(enforced_limit),
            profiles: profiles.map(|profiles| profiles.requested),
            persistence: if_supported(device.is_in_persistent_mode())
                .map_err(to("read persistence mode"))?,
        },
        enforced_limit,
        enforced_profiles: profiles
            .map(|profiles| profiles.enforced)
            .unwrap_or_default(),
        draw: device.power_usage().ok().map(Milliwatts),
    })
}

fn slices_of(device: &Device) -> Result<Vec<DetectedSlice>, NvmlError> {
    if if_supported(device.mig_mode())?.is_none_or(|mode| mode.current == 0) {
        return Ok(Vec::new());
    }
    let mut slices = Vec::new();
    for place in 0..device.mig_device_count()? {
        let slice = match device.mig_device_by_index(place) {
            Err(NvmlError::NotFound) => continue,
            slice => slice?,
        };
        let (gpu_instance, compute_instance) =
            if_supported(raw::instance_ids(&slice))?.unwrap_or((place, 0));
        slices.push(DetectedSlice {
            uuid: slice.uuid()?,
            name: slice.name().unwrap_or_default(),
            gpu_instance,
            compute_instance,
        });
    }
    Ok(slices)
}
