//! Workload power profiles.

use crate::abi::{
    CurrentProfiles, Error, Handle, Mask, Out, ProfileInfo, ProfilesInfo, RequestedProfiles,
    Result, UpdateProfiles, version_1,
};
use crate::client::{on_gpu, require_root};
use crate::events::Cause;
use crate::gpu::Gpu;

const CLEAR: u32 = 0;
const ADD: u32 = 1;
const OVERWRITE: u32 = 2;

export! {
    fn nvmlDeviceWorkloadPowerProfileGetProfilesInfo(device: Handle, out: Out<ProfilesInfo>) = |call|
        on_gpu(call, device, |gpu| {
            let out = versioned(out, |out| out.version)?;
            out.supported = wide(supported(gpu)?);
            for profile in gpu.board().profiles {
                out.by_id[profile.id as usize] = ProfileInfo {
                    version: version_1::<ProfileInfo>(),
                    id: profile.id,
                    priority: profile.priority,
                    conflicts: wide(profile.conflicts),
                };
            }
            Ok(())
        });

    fn nvmlDeviceWorkloadPowerProfileGetCurrentProfiles(device: Handle, out: Out<CurrentProfiles>) = |call|
        on_gpu(call, device, |gpu| {
            let out = versioned(out, |out| out.version)?;
            out.supported = wide(supported(gpu)?);
            out.requested = wide(gpu.requested_profiles());
            out.enforced = wide(gpu.enforced_profiles());
            Ok(())
        });

    fn nvmlDeviceWorkloadPowerProfileSetRequestedProfiles(device: Handle, request: Out<RequestedProfiles>) = |call|
        on_gpu(call, device, |gpu| update(gpu, ADD, versioned(request, |it| it.version)?.mask));

    fn nvmlDeviceWorkloadPowerProfileClearRequestedProfiles(device: Handle, request: Out<RequestedProfiles>) = |call|
        on_gpu(call, device, |gpu| update(gpu, CLEAR, versioned(request, |it| it.version)?.mask));

    fn nvmlDeviceWorkloadPowerProfileUpdateProfiles_v1(device: Handle, request: Out<UpdateProfiles>) = |call|
        on_gpu(call, device, |gpu| {
            let request = request.ok_or(Error::INVALID_ARGUMENT)?;
            update(gpu, request.operation, request.mask)
        });
}

fn versioned<T>(argument: Out<'_, T>, version: fn(&T) -> u32) -> Result<&mut T> {
    let argument = argument.ok_or(Error::INVALID_ARGUMENT)?;
    (version(argument) == version_1::<T>())
        .then_some(argument)
        .ok_or(Error::VERSION_MISMATCH)
}

fn supported(gpu: &Gpu) -> Result<u32> {
    match gpu.board().supported_profiles() {
        0 => Err(Error::NOT_SUPPORTED),
        mask => Ok(mask),
    }
}

fn wide(mask: u32) -> Mask {
    [mask, 0, 0, 0, 0, 0, 0, 0]
}

/// Like NVIDIA's own mock, this refuses bits that the GPU does not offer, even to clear them.
fn update(gpu: &mut Gpu, operation: u32, mask: Mask) -> Result {
    let offered = mask[0] & supported(gpu)?;
    require_root()?;
    if mask != wide(offered) {
        return Err(Error::INVALID_ARGUMENT);
    }
    match operation {
        ADD if offered != 0 => {
            gpu.request_profiles(gpu.requested_profiles() | offered, Cause::Nvml)
        }
        // Adding nothing is clearing nothing.
        CLEAR | ADD => gpu.clear_profiles(offered, Cause::Nvml),
        OVERWRITE => gpu.request_profiles(offered, Cause::Nvml),
        _ => return Err(Error::INVALID_ARGUMENT),
    }
    Ok(())
}
