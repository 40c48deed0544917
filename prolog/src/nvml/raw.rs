//! The NVML calls that nvml-wrapper lacks. Symbols are taken from fields, since its methods panic without them.

use libpower::profile::{OfferedProfile, ProfileSet};
use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    nvmlDevice_t, nvmlFieldValue_t, nvmlMask255_t, nvmlReturn_t,
    nvmlWorkloadPowerProfileCurrentProfiles_t, nvmlWorkloadPowerProfileProfilesInfo_t,
    nvmlWorkloadPowerProfileRequestedProfiles_t,
};

use super::if_supported;

const CLEAR: u32 = 0;
const OVERWRITE: u32 = 2;

/// `nvmlWorkloadPowerProfileUpdateProfiles_v1_t`, which has no version field.
#[repr(C)]
struct UpdateProfiles {
    operation: u32,
    mask: nvmlMask255_t,
}

type DeviceFunction<T> = unsafe extern "C" fn(nvmlDevice_t, *mut T) -> nvmlReturn_t;

/// The value of a struct's `version` field, as nvml.h makes it.
pub const fn version<T>(number: u32) -> u32 {
    size_of::<T>() as u32 | number << 24
}

fn call<T>(
    function: &DeviceFunction<T>,
    device: &Device,
    argument: &mut T,
) -> Result<(), NvmlError> {
    // SAFETY: `device` keeps the library and its handle alive, and the function's type ties it to `T`.
    nvml_try(unsafe { function(device.handle(), argument) })
}

#[derive(Clone, Copy)]
pub struct CurrentProfiles {
    pub requested: ProfileSet,
    pub enforced: ProfileSet,
}

pub fn offered_profiles(device: &Device) -> Result<Vec<OfferedProfile>, NvmlError> {
    let library = device.nvml().lib();
    let get = &library.nvmlDeviceWorkloadPowerProfileGetProfilesInfo;
    let get = nvml_sym(get.as_ref())?;
    // SAFETY: the struct holds only integers, for which zero is valid.
    let mut info: nvmlWorkloadPowerProfileProfilesInfo_t = unsafe { std::mem::zeroed() };
    info.version = version::<nvmlWorkloadPowerProfileProfilesInfo_t>(1);
    call(get, device, &mut info)?;
    // The table is indexed by profile id, not packed.
    let ids = ProfileSet(info.perfProfilesMask.mask);
    let offered = ids.iter().filter_map(|id| {
        let entry = info.perfProfile.get(usize::from(id.0))?;
        Some(OfferedProfile {
            id,
            priority: entry.priority,
            conflicts: ProfileSet(entry.conflictingMask.mask),
        })
    });
    Ok(offered.collect())
}

pub fn current_profiles(device: &Device) -> Result<CurrentProfiles, NvmlError> {
    let library = device.nvml().lib();
    let get = &library.nvmlDeviceWorkloadPowerProfileGetCurrentProfiles;
    let get = nvml_sym(get.as_ref())?;
    let empty = nvmlMask255_t { mask: [0; 8] };
    let mut current = nvmlWorkloadPowerProfileCurrentProfiles_t {
        version: version::<nvmlWorkloadPowerProfileCurrentProfiles_t>(1),
        perfProfilesMask: empty,
        requestedProfilesMask: empty,
        enforcedProfilesMask: empty,
    };
    call(get, device, &mut current)?;
    Ok(CurrentProfiles {
        requested: ProfileSet(current.requestedProfilesMask.mask),
        enforced: ProfileSet(current.enforcedProfilesMask.mask),
    })
}

/// Makes `wanted` the requested set: in one call from driver 590, else by clearing and setting.
pub fn replace_profiles(
    device: &Device,
    current: ProfileSet,
    wanted: ProfileSet,
) -> Result<(), NvmlError> {
    let library = device.nvml().lib();
    // SAFETY: `DeviceFunction<UpdateProfiles>` is this function's type in nvml.h.
    let update = unsafe {
        library.__library.get::<DeviceFunction<UpdateProfiles>>(
            b"nvmlDeviceWorkloadPowerProfileUpdateProfiles_v1\0",
        )
    };
    if let Ok(update) = update {
        // Whether an empty mask may overwrite is not documented; clearing what is set is.
        let (operation, set) = if wanted.is_empty() {
            (CLEAR, current)
        } else {
            (OVERWRITE, wanted)
        };
        let mask = nvmlMask255_t { mask: set.0 };
        let result = call(&update, device, &mut UpdateProfiles { operation, mask });
        if if_supported(result)?.is_some() {
            return Ok(());
        }
    }
    // Only bits that were read back are cleared: a driver may refuse any that it does not offer.
    let clear = &library.nvmlDeviceWorkloadPowerProfileClearRequestedProfiles;
    let add = &library.nvmlDeviceWorkloadPowerProfileSetRequestedProfiles;
    let (old, new) = (current.without(wanted), wanted.without(current));
    let steps = [(clear, old), (add, new)];
    for (function, set) in steps.into_iter().filter(|(_, set)| !set.is_empty()) {
        let mut request = nvmlWorkloadPowerProfileRequestedProfiles_t {
            version: version::<nvmlWorkloadPowerProfileRequestedProfiles_t>(1),
            requestedProfilesMask: nvmlMask255_t { mask: set.0 },
        };
        call(nvml_sym(function.as_ref())?, device, &mut request)?;
    }
    Ok(())
}

/// A MIG slice's GPU instance and compute instance.
pub fn instance_ids(slice: &Device) -> Result<(u32, u32), NvmlError> {
    let library = slice.nvml().lib();
    let (mut gpu_instance, mut compute_instance) = (0, 0);
    let get = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    call(get, slice, &mut gpu_instance)?;
    let get = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    call(get, slice, &mut compute_instance)?;
    Ok((gpu_instance, compute_instance))
}

/// One of the power fields of a GPU's whole Grace module, in milliwatts. nvml-wrapper asks only for the GPU's.
pub fn module_field(device: &Device, id: u32) -> Result<u32, NvmlError> {
    const MODULE_SCOPE: u32 = 1;
    let get = nvml_sym(device.nvml().lib().nvmlDeviceGetFieldValues.as_ref())?;
    // SAFETY: the struct holds only numbers, for which zero is valid.
    let mut field: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
    field.fieldId = id;
    field.scopeId = MODULE_SCOPE;
    // SAFETY: `device` keeps the library and its handle alive, and there is room for the one field.
    nvml_try(unsafe { get(device.handle(), 1, &mut field) })?;
    nvml_try(field.nvmlReturn)?;
    // SAFETY: the power fields are unsigned integers, and every bit pattern is one.
    Ok(unsafe { field.value.uiVal })
}
