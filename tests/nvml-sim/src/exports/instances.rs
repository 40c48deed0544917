//! Making and destroying GPU instances and compute instances.

use crate::abi::{
    ComputeProfileInfo, Error, Handle, InstanceHandle, InstanceProfileInfo, NamedProfileInfo, Out,
    Result, copy_text, put, version_2,
};
use crate::client::{on_gpu, require_root};
use crate::gpu::Gpu;
use crate::mig::{
    ComputeProfile, PROFILES, Profile, Sizes, Slice, free_instance_id, profile_with_id,
};

const PROFILE_KINDS: u32 = 18;
const COMPUTE_PROFILE_KINDS: u32 = 9;

export! {
    fn nvmlDeviceGetGpuInstanceProfileInfo(device: Handle, kind: u32, out: Out<InstanceProfileInfo>) = |call|
        on_gpu(call, device, |gpu| put(out, profile_info(gpu, kind)?.0));

    fn nvmlDeviceGetGpuInstanceProfileInfoV(device: Handle, kind: u32, out: Out<NamedProfileInfo>) = |call|
        on_gpu(call, device, |gpu| {
            let out = out.ok_or(Error::INVALID_ARGUMENT)?;
            if out.version != version_2::<NamedProfileInfo>() {
                return Err(Error::VERSION_MISMATCH);
            }
            let (info, name) = profile_info(gpu, kind)?;
            (out.counts, out.memory_mib) = (info.counts, info.memory_mib);
            copy_text(&mut out.name, &format!("MIG {name}"))
        });

    fn nvmlDeviceCreateGpuInstance(device: Handle, profile_id: u32, out: Out<InstanceHandle>) = |call|
        on_gpu(call, device, |gpu| {
            require_root()?;
            let (sizes, profile) = (sizes_in_mig_mode(gpu)?, profile_with_id(profile_id)?);
            let id = free_instance_id(sizes, gpu.instances(), profile)?;
            put(out, InstanceHandle::new(device.gpu()?, id, false))?;
            gpu.add_instance(sizes.of(profile).0, id);
            Ok(())
        });

    fn nvmlDeviceGetGpuInstances(device: Handle, profile_id: u32, list: *mut InstanceHandle, count: Out<u32>) = |call|
        on_gpu(call, device, |gpu| {
            require_root()?;
            let (name, _) = sizes_in_mig_mode(gpu)?.of(profile_with_id(profile_id)?);
            let index = device.gpu()?;
            let alike = gpu.instances().filter(|slice| slice.profile == name);
            put_list(list, count, alike.map(|slice| InstanceHandle::new(index, slice.gpu_instance, false)))
        });

    fn nvmlGpuInstanceDestroy(instance: InstanceHandle) = |call|
        on_instance(call, instance, false, |gpu, slice| {
            if gpu.has_compute_instance(slice.gpu_instance) {
                return Err(Error::IN_USE);
            }
            gpu.remove_instance(slice.gpu_instance);
            Ok(())
        });

    fn nvmlGpuInstanceGetComputeInstanceProfileInfo(instance: InstanceHandle, kind: u32, engines: u32, out: Out<ComputeProfileInfo>) = |call|
        on_instance(call, instance, false, |gpu, slice| {
            if kind >= COMPUTE_PROFILE_KINDS || engines != 0 {
                return Err(Error::INVALID_ARGUMENT);
            }
            let (profile, compute) = compute_profile(gpu, &slice, kind)?;
            let [slices, decoders] = [profile.compute_slices, profile.decoders];
            put(out, ComputeProfileInfo([kind, slices, 1, compute.sms, slices, decoders, 0, 0, 0]))
        });

    fn nvmlGpuInstanceCreateComputeInstance(instance: InstanceHandle, profile_id: u32, out: Out<InstanceHandle>) = |call|
        on_instance(call, instance, false, |gpu, slice| {
            compute_profile(gpu, &slice, profile_id)?;
            if gpu.has_compute_instance(slice.gpu_instance) {
                return Err(Error::INSUFFICIENT_RESOURCES);
            }
            put(out, instance.compute_instance())?;
            gpu.set_compute_instance(slice.gpu_instance, Some(profile_id));
            Ok(())
        });

    fn nvmlGpuInstanceGetComputeInstances(instance: InstanceHandle, profile_id: u32, list: *mut InstanceHandle, count: Out<u32>) = |call|
        on_instance(call, instance, false, |gpu, slice| {
            compute_profile(gpu, &slice, profile_id)?;
            let is_of_kind = sizes_in_mig_mode(gpu)?.compute_profile_of(&slice)?.kind == profile_id;
            let only = (is_of_kind && gpu.has_compute_instance(slice.gpu_instance)).then(|| instance.compute_instance());
            put_list(list, count, only.into_iter())
        });

    fn nvmlComputeInstanceDestroy(instance: InstanceHandle) = |call|
        on_instance(call, instance, true, |gpu, slice| {
            if !gpu.has_compute_instance(slice.gpu_instance) {
                return Err(Error::INVALID_ARGUMENT);
            }
            if gpu.processes > 0 {
                return Err(Error::IN_USE);
            }
            gpu.set_compute_instance(slice.gpu_instance, None);
            Ok(())
        });
}

pub fn sizes_in_mig_mode(gpu: &Gpu) -> Result<&'static Sizes> {
    gpu.board()
        .mig
        .as_ref()
        .filter(|_| gpu.mig.is_on)
        .ok_or(Error::NOT_SUPPORTED)
}

fn profile_info(gpu: &Gpu, kind: u32) -> Result<(InstanceProfileInfo, &'static str)> {
    if kind >= PROFILE_KINDS {
        return Err(Error::INVALID_ARGUMENT);
    }
    let profile = PROFILES
        .iter()
        .find(|profile| profile.kind == kind)
        .ok_or(Error::NOT_SUPPORTED)?;
    let sizes = sizes_in_mig_mode(gpu)?;
    let (name, memory_mib) = sizes.of(profile);
    let (slices, most) = (profile.compute_slices, profile.instance_ids.len() as u32);
    let counts = [
        profile.id,
        0,
        slices,
        most,
        sizes.largest_compute_profile(profile).sms,
        slices,
        profile.decoders,
        0,
        0,
        0,
    ];
    Ok((InstanceProfileInfo { counts, memory_mib }, name))
}

/// With the profile of the GPU instance that offers it.
fn compute_profile(
    gpu: &Gpu,
    slice: &Slice,
    kind: u32,
) -> Result<(&'static Profile, ComputeProfile)> {
    let sizes = sizes_in_mig_mode(gpu)?;
    let profile = sizes.named(&slice.profile)?;
    Ok((profile, sizes.compute_profile(profile, kind)?))
}

fn on_instance(
    call: &str,
    handle: InstanceHandle,
    is_compute: bool,
    body: impl FnOnce(&mut Gpu, Slice) -> Result,
) -> u32 {
    let Some((device, id)) = handle.parts(is_compute) else {
        return Error::INVALID_ARGUMENT.0;
    };
    on_gpu(call, device, |gpu| {
        require_root()?;
        let slice = gpu
            .instances()
            .find(|slice| slice.gpu_instance == id)
            .cloned();
        body(gpu, slice.ok_or(Error::INVALID_ARGUMENT)?)
    })
}

fn put_list(
    list: *mut InstanceHandle,
    count: Out<u32>,
    handles: impl Iterator<Item = InstanceHandle>,
) -> Result {
    let handles = Vec::from_iter(handles);
    if list.is_null() {
        return Err(Error::INVALID_ARGUMENT);
    }
    put(count, handles.len() as u32)?;
    // SAFETY: NVML's contract is that the list has room for the profile's count of instances.
    unsafe { list.copy_from_nonoverlapping(handles.as_ptr(), handles.len()) };
    Ok(())
}
