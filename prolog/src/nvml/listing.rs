//! Finds out which GPUs there are. Only a GPU's handle and UUID are needed; any other call costs only its own fact.

use libpower::gpu::{DetectedSlice, Gpu, Inventory, LimitRange};
use libpower::units::{GpuIndex, Milliwatts, MinorNumber};
use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;

use super::{Driver, DriverError, ask, if_supported, module, raw, to};

/// Notes whether any of a GPU's optional calls has failed.
#[derive(Default)]
struct OptionalCalls {
    has_failed: bool,
}

impl OptionalCalls {
    fn ask<T>(&mut self, call: impl FnOnce() -> Result<T, NvmlError>) -> Option<T> {
        let answer = if_supported(ask(call));
        self.has_failed |= answer.is_err();
        answer.ok().flatten()
    }
}

impl Driver {
    /// The fixed facts of the GPUs in `known` are not asked for again.
    pub fn list(&self, known: &Inventory) -> Result<Inventory, DriverError> {
        let mut inventory = Inventory {
            driver: ask(|| self.nvml.sys_driver_version()).unwrap_or_default(),
            ..Inventory::default()
        };
        let known: &[Gpu] = if known.driver == inventory.driver {
            &known.gpus
        } else {
            &[]
        };
        let count = ask(|| self.nvml.device_count()).map_err(to("count the GPUs"))?;
        self.handles.borrow_mut().clear();
        for index in (0..count).map(GpuIndex) {
            match self.describe(index, known) {
                Ok(gpu) => inventory.gpus.push(gpu),
                Err(_) => inventory.unreadable.push(index),
            }
        }
        Ok(inventory)
    }

    fn describe(&self, index: GpuIndex, known: &[Gpu]) -> Result<Gpu, NvmlError> {
        let device = ask(|| self.nvml.device_by_index(index.0))?;
        let uuid = ask(|| device.uuid())?;
        self.keep_handle(&uuid, &device);
        let mut complete = known.iter().filter(|gpu| has_all_facts(gpu));
        let mut gpu = match complete.find(|gpu| gpu.uuid == uuid) {
            Some(gpu) => gpu.clone(),
            None => fixed_facts(&device, uuid),
        };
        gpu.index = index;
        match slices_of(&device, &gpu.slices) {
            Ok(slices) => gpu.slices = slices,
            Err(_) => gpu.is_incomplete = true,
        }
        Ok(gpu)
    }

    /// Whether the GPU is still there, with the same MIG slices.
    pub fn is_as_listed(&self, gpu: &Gpu) -> bool {
        let Ok(device) = self.device(gpu) else {
            return false;
        };
        ask(|| device.uuid()).is_ok_and(|uuid| uuid == gpu.uuid)
            && slices_of(&device, &gpu.slices).is_ok_and(|slices| slices == gpu.slices)
    }

    pub fn count(&self) -> Option<usize> {
        Some(ask(|| self.nvml.device_count()).ok()? as usize)
    }
}

fn has_all_facts(gpu: &Gpu) -> bool {
    !gpu.is_incomplete && gpu.range.is_some() == gpu.default_limit.is_some()
}

fn fixed_facts(device: &Device, uuid: String) -> Gpu {
    let mut optional = OptionalCalls::default();
    let range = optional
        .ask(|| device.power_management_limit_constraints())
        .map(|range| LimitRange {
            min: Milliwatts(range.min_limit).round_up(),
            max: Milliwatts(range.max_limit).round_down(),
        })
        .filter(|range| range.min <= range.max && range.max.0 > 0);
    let default_limit = optional.ask(|| device.power_management_limit_default());
    let offered = optional.ask(|| raw::offered_profiles(device));
    let mut profiles = offered.unwrap_or_default();
    // Profiles that can never be read back cannot be used.
    if !profiles.is_empty()
        && let Ok(None) = if_supported(ask(|| raw::current_profiles(device)))
    {
        profiles.clear();
    }
    let model = optional.ask(|| device.name()).unwrap_or_default();
    Gpu {
        uuid,
        minor: optional.ask(|| device.minor_number()).map(MinorNumber),
        pci_bus_id: ask(|| device.pci_info()).ok().map(|pci| pci.bus_id),
        range,
        default_limit: range.and(default_limit.map(|limit| Milliwatts(limit).round_down())),
        profiles,
        module: range.and_then(|range| module::describe(device, &model, range)),
        model,
        is_incomplete: optional.has_failed,
        ..Gpu::default()
    }
}

pub(super) fn slices_of(
    device: &Device,
    known: &[DetectedSlice],
) -> Result<Vec<DetectedSlice>, NvmlError> {
    if if_supported(ask(|| device.mig_mode()))?.is_none_or(|mode| mode.current == 0) {
        return Ok(Vec::new());
    }
    let mut slices = Vec::new();
    for index in 0..ask(|| device.mig_device_count())? {
        let slice = match ask(|| device.mig_device_by_index(index)) {
            // Drivers give either for an index that is empty.
            Err(NvmlError::NotFound | NvmlError::InvalidArg) => continue,
            slice => slice?,
        };
        let uuid = ask(|| slice.uuid())?;
        if let Some(known) = known.iter().find(|known| known.uuid == uuid) {
            slices.push(known.clone());
            continue;
        }
        let (gpu_instance, compute_instance) =
            if_supported(ask(|| raw::instance_ids(&slice)))?.unwrap_or((index, 0));
        slices.push(DetectedSlice {
            uuid,
            name: ask(|| slice.name()).unwrap_or_default(),
            gpu_instance,
            compute_instance,
        });
    }
    Ok(slices)
}
