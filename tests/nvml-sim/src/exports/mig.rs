//! MIG mode, and reading MIG devices.

use super::instances::sizes_in_mig_mode;
use crate::abi::{Attributes, Error, Handle, Out, Result, put};
use crate::client::{on_device, on_gpu, require_root};
use crate::gpu::Gpu;
use crate::mig::{MAX_SLICES, Slice};
use crate::model::AMPERE;
use crate::session::has_other_clients;

export! {
    fn nvmlDeviceGetMigMode(device: Handle, current: Out<u32>, pending: Out<u32>) = |call|
        on_gpu(call, device, |gpu| {
            gpu.board().mig.as_ref().ok_or(Error::NOT_SUPPORTED)?;
            put(current, gpu.mig.is_on.into()).and(put(pending, gpu.mig.will_be_on.into()))
        });

    fn nvmlDeviceSetMigMode(device: Handle, mode: u32, activation: Out<u32>) = |call|
        on_gpu(call, device, |gpu| {
            gpu.board().mig.as_ref().ok_or(Error::NOT_SUPPORTED)?;
            require_root()?;
            let obstacle = match mode {
                2.. => return Err(Error::INVALID_ARGUMENT),
                0 if gpu.instances().next().is_some() => return Err(Error::IN_USE),
                _ if gpu.mig.is_on == (mode == 1) => None,
                _ if gpu.processes > 0 => Some(Error::IN_USE),
                // There the switch resets the GPU.
                _ if gpu.board().architecture == AMPERE && has_other_clients()? => Some(Error::IN_USE),
                _ => gpu.mig.needs_reset.then_some(Error::RESET_REQUIRED),
            };
            put(activation, obstacle.map_or(0, |error| error.0))?;
            gpu.set_mig_mode(mode == 1, obstacle.is_none());
            Ok(())
        });

    fn nvmlDeviceGetMaxMigDeviceCount(device: Handle, out: Out<u32>) = |call|
        on_gpu(call, device, |gpu| put(out, if gpu.mig.is_on { MAX_SLICES } else { 0 }));

    fn nvmlDeviceGetAttributes_v2(device: Handle, out: Out<Attributes>) = |call|
        on_device(call, device, |gpu| {
            device.slice().ok_or(Error::NOT_SUPPORTED)?;
            let sizes = sizes_in_mig_mode(gpu)?;
            let slice = slice_of(gpu, device)?;
            let profile = sizes.named(&slice.profile)?;
            let slices = profile.compute_slices;
            let counts = [sizes.compute_profile_of(slice)?.sms, slices, profile.decoders, 0, 0, 0, slices, slices];
            put(out, Attributes { counts, memory_mib: sizes.of(profile).1 })
        });

    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Handle, index: u32, out: Out<Handle>) = |call|
        on_gpu(call, device, |gpu| match gpu.identity.slices.get(index as usize) {
            Some(_) => put(out, Handle::new(device.gpu()?, Some(index as usize))),
            None if index < MAX_SLICES => Err(Error::NOT_FOUND),
            None => Err(Error::INVALID_ARGUMENT),
        });

    fn nvmlDeviceIsMigDeviceHandle(device: Handle, out: Out<u32>) = |call|
        on_device(call, device, |_| put(out, device.slice().is_some().into()));

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device: Handle, out: Out<Handle>) = |call|
        on_device(call, device, |gpu| {
            slice_of(gpu, device)?;
            put(out, Handle::new(device.gpu()?, None))
        });

    fn nvmlDeviceGetGpuInstanceId(device: Handle, out: Out<u32>) = |call|
        on_device(call, device, |gpu| put(out, slice_of(gpu, device)?.gpu_instance));

    fn nvmlDeviceGetComputeInstanceId(device: Handle, out: Out<u32>) = |call|
        on_device(call, device, |gpu| slice_of(gpu, device).and_then(|_| put(out, 0)));
}

pub fn slice_of(gpu: &Gpu, device: Handle) -> Result<&Slice> {
    let slice = device
        .slice()
        .and_then(|index| gpu.identity.slices.get(index));
    slice.ok_or(Error::INVALID_ARGUMENT)
}
