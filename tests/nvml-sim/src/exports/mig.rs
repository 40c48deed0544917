//! Reading MIG slices. Each GPU instance holds one compute instance.

use crate::abi::{Error, Handle, Out, Result, put};
use crate::client::{on_device, on_gpu};
use crate::gpu::{Gpu, Slice};

const MAX_SLICES: u32 = 7;

export! {
    fn nvmlDeviceGetMigMode(device: Handle, current: Out<u32>, pending: Out<u32>) = |call|
        on_gpu(call, device, |gpu| {
            let mode = u32::from(!gpu.identity.slices.is_empty());
            put(current, mode).and(put(pending, mode))
        });

    fn nvmlDeviceGetMaxMigDeviceCount(device: Handle, out: Out<u32>) = |call|
        on_gpu(call, device, |_| put(out, MAX_SLICES));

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
