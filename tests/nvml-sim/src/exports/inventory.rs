//! Starting and stopping, and finding out which GPUs there are.

use std::ffi::c_char;

use super::mig::slice_of;
use crate::abi::{
    Error, Handle, Memory, Out, PciInfo, Process, Result, TextIn, TextOut, copy_text, put, status,
    version_2,
};
use crate::client::{self, on_device, on_gpu, on_node};
use crate::gpu::Gpu;
use crate::node::Node;
use crate::session::{index_of, visible};

export! {
    fn nvmlInit_v2() = |_| status(client::init());

    fn nvmlInitWithFlags(_flags: u32) = |_| status(client::init());

    fn nvmlShutdown() = |_| status(client::shutdown());

    fn nvmlSystemGetDriverVersion(out: TextOut, length: u32) = |call|
        on_node(call, None, |node| out.put(length, &node.driver.version));

    fn nvmlSystemGetNVMLVersion(out: TextOut, length: u32) = |call|
        on_node(call, None, |node| out.put(length, &format!("13.{}", node.driver.version)));

    fn nvmlDeviceGetCount_v2(out: Out<u32>) = |call|
        on_node(call, None, |node| put(out, visible(node)?.len() as u32));

    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<Handle>) = |call|
        match client::place_of(index as usize) {
            Ok(place) => on_node(call, place, |_| put(out, Handle::new(place.ok_or(Error::INVALID_ARGUMENT)?, None))),
            Err(error) => error.0,
        };

    fn nvmlDeviceGetHandleByUUID(uuid: TextIn, out: Out<Handle>) = |call| {
        // Which GPU's faults apply is known only once it is found.
        let mut found = Handle::new(0, None);
        match on_node(call, None, |node| put(Some(&mut found), find(node, uuid.get()?)?)) {
            0 => on_device(call, found, |_| put(out, found)),
            error => error,
        }
    };

    fn nvmlDeviceGetIndex(device: Handle, out: Out<u32>) = |call|
        on_device(call, device, |_| put(out, device.slice().unwrap_or(index_of(device.gpu()?)?) as u32));

    fn nvmlDeviceGetUUID(device: Handle, out: TextOut, length: u32) = |call|
        on_device(call, device, |gpu| match device.slice() {
            None => out.put(length, &gpu.identity.uuid),
            Some(_) => out.put(length, &slice_of(gpu, device)?.uuid),
        });

    fn nvmlDeviceGetName(device: Handle, out: TextOut, length: u32) = |call|
        on_device(call, device, |gpu| {
            let name = gpu.board().name;
            match device.slice() {
                None => out.put(length, name),
                Some(_) => out.put(length, &format!("{name} MIG {}", slice_of(gpu, device)?.profile)),
            }
        });

    fn nvmlDeviceGetMinorNumber(device: Handle, out: Out<u32>) = |call|
        on_gpu(call, device, |gpu| put(out, gpu.identity.minor));

    fn nvmlDeviceGetArchitecture(device: Handle, out: Out<u32>) = |call|
        on_device(call, device, |gpu| put(out, gpu.board().architecture));

    fn nvmlDeviceGetMemoryInfo_v2(device: Handle, out: Out<Memory>) = |call|
        on_gpu(call, device, |gpu| {
            let version = out.as_ref().ok_or(Error::INVALID_ARGUMENT)?.version;
            if version != version_2::<Memory>() {
                return Err(Error::VERSION_MISMATCH);
            }
            let total = gpu.board().memory_mib << 20;
            put(out, Memory { version, total, reserved: 0, free: total, used: 0 })
        });

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Handle, count: Out<u32>, list: *mut Process) = |call|
        on_device(call, device, |gpu| {
            let room = std::mem::replace(count.ok_or(Error::INVALID_ARGUMENT)?, gpu.processes);
            if room < gpu.processes || list.is_null() && gpu.processes > 0 {
                return Err(Error::INSUFFICIENT_SIZE);
            }
            for at in 0..gpu.processes {
                let process = Process { pid: 1000 + at, memory: 0, gpu_instance: u32::MAX, compute_instance: u32::MAX };
                // SAFETY: NVML's contract is that `list` has room for as many entries as `count` said.
                unsafe { list.add(at as usize).write(process) };
            }
            Ok(())
        });

    fn nvmlDeviceGetPciInfo_v3(device: Handle, out: Out<PciInfo>) = |call|
        on_gpu(call, device, |gpu| put(out, pci_info(device.gpu()?, gpu)?));
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    Error(code).text().as_ptr()
}

fn find(node: &Node, uuid: &str) -> Result<Handle> {
    for index in visible(node)? {
        let identity = node.gpu(index)?.identity;
        let slice = identity.slices.iter().position(|slice| slice.uuid == uuid);
        if identity.uuid == uuid || slice.is_some() {
            return Ok(Handle::new(index, slice));
        }
    }
    Err(Error::NOT_FOUND)
}

/// Places on the node follow the bus numbers.
fn pci_info(place: usize, gpu: &Gpu) -> Result<PciInfo> {
    let bus = 0x18 + 0x0c * place as u32;
    let mut info = PciInfo {
        bus_id_legacy: [0; 16],
        domain: 0,
        bus,
        device: 0,
        device_id: gpu.board().pci_device_id,
        subsystem_id: 0x10de,
        bus_id: [0; 32],
    };
    copy_text(&mut info.bus_id_legacy, &format!("0000:{bus:02X}:00.0"))?;
    copy_text(&mut info.bus_id, &format!("00000000:{bus:02X}:00.0"))?;
    Ok(info)
}
