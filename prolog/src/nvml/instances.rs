//! NVML's calls on GPU instances and compute instances, which nvml-wrapper lacks.

use std::ptr::null_mut;

use libpower::gpu::mig::{MigProfile, profile_name};
use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    NvmlLib, nvmlComputeInstance_t, nvmlComputeInstanceProfileInfo_t,
    nvmlComputeInstanceProfileInfo_v2_t, nvmlGpuInstance_t, nvmlGpuInstanceProfileInfo_t,
    nvmlGpuInstanceProfileInfo_v2_t, nvmlReturn_t,
};

use super::if_supported;
use super::raw::version;

/// `NVML_GPU_INSTANCE_PROFILE_COUNT` and `NVML_COMPUTE_INSTANCE_PROFILE_COUNT` of driver 620.
const GPU_PROFILE_KINDS: u32 = 18;
const COMPUTE_PROFILE_KINDS: u32 = 9;
const SHARED_ENGINES: u32 = 0;
/// NVML takes no length with a list, and fills in at most the profile's count.
const LEAST_ROOM: u32 = 64;

type List<Parent, Child> =
    unsafe extern "C" fn(Parent, u32, *mut *mut Child, *mut u32) -> nvmlReturn_t;

/// An older driver takes a kind of profile that it does not know for a bad argument.
fn if_offered(status: nvmlReturn_t) -> Result<Option<()>, NvmlError> {
    match nvml_try(status) {
        Err(NvmlError::InvalidArg | NvmlError::NotFound) => Ok(None),
        result => if_supported(result),
    }
}

/// The list is empty where the driver does not support the profile.
///
/// # Safety
///
/// `parent` must be a live handle, and `most` the count of the profile `id`.
unsafe fn list<Parent, Child>(
    function: &List<Parent, Child>,
    parent: Parent,
    id: u32,
    most: u32,
) -> Result<Vec<*mut Child>, NvmlError> {
    let mut count = most.max(LEAST_ROOM);
    let mut handles = vec![null_mut(); count as usize];
    // SAFETY: `handles` has room for all of the profile's instances, and the caller vouches for the rest.
    let status = unsafe { function(parent, id, handles.as_mut_ptr(), &mut count) };
    let listed = if_supported(nvml_try(status))?;
    handles.truncate(listed.map_or(0, |()| count as usize));
    Ok(handles)
}

fn profile(device: &Device, kind: u32) -> Result<Option<MigProfile>, NvmlError> {
    let library = device.nvml().lib();
    if let Ok(get) = &library.nvmlDeviceGetGpuInstanceProfileInfoV {
        // SAFETY: the struct holds only integers, for which zero is valid.
        let mut info: nvmlGpuInstanceProfileInfo_v2_t = unsafe { std::mem::zeroed() };
        info.version = version::<nvmlGpuInstanceProfileInfo_v2_t>(2);
        // SAFETY: `device` keeps the library and its handle alive, and `info` is of the version that it names.
        if if_offered(unsafe { get(device.handle(), kind, &mut info) })?.is_some() {
            let name = info.name.map(|byte| char::from(byte.to_ne_bytes()[0]));
            let name = String::from_iter(name.into_iter().take_while(|letter| *letter != '\0'));
            return Ok(Some(MigProfile {
                id: info.id,
                name: profile_name(&name).to_owned(),
                compute_slices: info.sliceCount,
                memory_mib: info.memorySizeMB,
                most: info.instanceCount,
            }));
        }
    }
    let Ok(get) = &library.nvmlDeviceGetGpuInstanceProfileInfo else {
        return Ok(None);
    };
    // SAFETY: the struct holds only integers, for which zero is valid.
    let mut info: nvmlGpuInstanceProfileInfo_t = unsafe { std::mem::zeroed() };
    // SAFETY: `device` keeps the library and its handle alive.
    let status = unsafe { get(device.handle(), kind, &mut info) };
    let gigabytes = info.memorySizeMB.div_ceil(1024);
    Ok(if_offered(status)?.map(|()| MigProfile {
        id: info.id,
        name: format!("{}g.{gigabytes}gb", info.sliceCount),
        compute_slices: info.sliceCount,
        memory_mib: info.memorySizeMB,
        most: info.instanceCount,
    }))
}

pub fn profiles(device: &Device) -> Result<Vec<MigProfile>, NvmlError> {
    (0..GPU_PROFILE_KINDS)
        .filter_map(|kind| profile(device, kind).transpose())
        .collect()
}

type ComputeProfile = nvmlComputeInstanceProfileInfo_t;

/// A GPU instance. Only `destroy` ends its handle, and takes the value with it.
pub struct Instance<'a> {
    library: &'a NvmlLib,
    handle: nvmlGpuInstance_t,
    pub profile: MigProfile,
}

impl<'a> Instance<'a> {
    pub fn all(device: &Device<'a>) -> Result<Vec<Instance<'a>>, NvmlError> {
        let library = device.nvml().lib();
        let get = nvml_sym(library.nvmlDeviceGetGpuInstances.as_ref())?;
        let mut instances = Vec::new();
        for profile in profiles(device)? {
            // SAFETY: `device` keeps its handle alive, and the count is the profile's own.
            for handle in unsafe { list(get, device.handle(), profile.id, profile.most) }? {
                instances.push(Instance {
                    library,
                    handle,
                    profile: profile.clone(),
                });
            }
        }
        Ok(instances)
    }

    pub fn create(device: &Device<'a>, profile: &MigProfile) -> Result<Instance<'a>, NvmlError> {
        let library = device.nvml().lib();
        let create = nvml_sym(library.nvmlDeviceCreateGpuInstance.as_ref())?;
        let mut handle = null_mut();
        // SAFETY: `device` keeps the library and its handle alive.
        nvml_try(unsafe { create(device.handle(), profile.id, &mut handle) })?;
        Ok(Instance {
            library,
            handle,
            profile: profile.clone(),
        })
    }

    fn compute_profile(&self, kind: u32) -> Result<Option<ComputeProfile>, NvmlError> {
        // SAFETY: the struct holds only integers, for which zero is valid.
        let mut profile: ComputeProfile = unsafe { std::mem::zeroed() };
        if let Ok(get) = &self.library.nvmlGpuInstanceGetComputeInstanceProfileInfo {
            // SAFETY: the handle is alive.
            let status = unsafe { get(self.handle, kind, SHARED_ENGINES, &mut profile) };
            return Ok(if_offered(status)?.map(|()| profile));
        }
        let get = &self.library.nvmlGpuInstanceGetComputeInstanceProfileInfoV;
        let get = nvml_sym(get.as_ref())?;
        // SAFETY: the struct holds only integers, for which zero is valid.
        let mut info: nvmlComputeInstanceProfileInfo_v2_t = unsafe { std::mem::zeroed() };
        info.version = version::<nvmlComputeInstanceProfileInfo_v2_t>(2);
        // SAFETY: the handle is alive, and `info` is of the version that it names.
        let status = unsafe { get(self.handle, kind, SHARED_ENGINES, &mut info) };
        profile.id = info.id;
        profile.sliceCount = info.sliceCount;
        profile.multiprocessorCount = info.multiprocessorCount;
        profile.instanceCount = info.instanceCount;
        Ok(if_offered(status)?.map(|()| profile))
    }

    fn compute_profiles(&self) -> Result<Vec<ComputeProfile>, NvmlError> {
        (0..COMPUTE_PROFILE_KINDS)
            .filter_map(|kind| self.compute_profile(kind).transpose())
            .collect()
    }

    /// Each with its number of slices.
    fn compute_instances(&self) -> Result<Vec<(nvmlComputeInstance_t, u32)>, NvmlError> {
        let get = nvml_sym(self.library.nvmlGpuInstanceGetComputeInstances.as_ref())?;
        let mut found = Vec::new();
        for profile in self.compute_profiles()? {
            // SAFETY: the handle is alive, and the count is the profile's own.
            for handle in unsafe { list(get, self.handle, profile.id, profile.instanceCount) }? {
                found.push((handle, profile.sliceCount));
            }
        }
        Ok(found)
    }

    /// Whether it has a compute instance that is smaller than itself.
    pub fn is_subdivided(&self) -> Result<bool, NvmlError> {
        let parts = self.compute_instances()?;
        let whole = self.profile.compute_slices;
        Ok(parts.iter().any(|(_, slices)| *slices < whole))
    }

    /// Gives it one compute instance of its whole size, unless it has any. Only that makes it a device.
    pub fn fill(&self) -> Result<(), NvmlError> {
        if !self.compute_instances()?.is_empty() {
            return Ok(());
        }
        let fitting = self.compute_profiles()?.into_iter().rev();
        let fitting = fitting.filter(|it| it.sliceCount <= self.profile.compute_slices);
        // A one-slice instance with double memory offers two, of which the first leaves many SMs unused.
        let whole = fitting
            .max_by_key(|it| (it.sliceCount, it.multiprocessorCount))
            .ok_or(NvmlError::NotSupported)?;
        let create = nvml_sym(self.library.nvmlGpuInstanceCreateComputeInstance.as_ref())?;
        // SAFETY: the handle is alive.
        nvml_try(unsafe { create(self.handle, whole.id, &mut null_mut()) })
    }

    pub fn destroy(self) -> Result<(), NvmlError> {
        let destroy_part = nvml_sym(self.library.nvmlComputeInstanceDestroy.as_ref())?;
        let destroy = nvml_sym(self.library.nvmlGpuInstanceDestroy.as_ref())?;
        for (part, _) in self.compute_instances()? {
            // SAFETY: NVML has just listed this handle, and it is not used again.
            nvml_try(unsafe { destroy_part(part) })?;
        }
        // SAFETY: the handle is alive, and ends with `self`.
        nvml_try(unsafe { destroy(self.handle) })
    }
}
