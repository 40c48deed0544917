//! This process as a client of its node's driver, and the way that every call takes.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::abi::{Error, Handle, Result, status};
use crate::events::{self, Cause, Event};
use crate::fault::{Effect, Fault};
use crate::gpu::Gpu;
use crate::hidden::is_hidden;
use crate::node::{Address, Node};
use crate::session::{self, address};

const HANG_POLL: Duration = Duration::from_millis(20);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = log_load;

extern "C" fn log_load() {
    let Some(root) = library_folder() else { return };
    let loader = std::env::var("SLURM_SCRIPT_CONTEXT").ok();
    let event = Event::new(Cause::Nvml, "load", "", Value::Null, json!(loader));
    // The copy that tests load for `nvmlSimControl` has no log beside it.
    let _ = events::append(&root, &node_name(), &[event]);
}

fn node_name() -> String {
    std::env::var("SLURMD_NODENAME").unwrap_or_default()
}

fn library_folder() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is plain data, and on success `dli_fname` is the loader's own C string.
    let path = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(log_load as *const libc::c_void, &mut info) == 0 {
            return None;
        }
        CStr::from_ptr(info.dli_fname)
    };
    Some(
        Path::new(OsStr::from_bytes(path.to_bytes()))
            .parent()?
            .into(),
    )
}

fn own_address() -> Result<Address> {
    Ok(Address {
        root: library_folder().ok_or(Error::DRIVER_NOT_LOADED)?,
        node: node_name(),
    })
}

/// Counts a call and takes its time. On a node that cannot be reached, the call itself fails next.
pub fn pay_for(call: &str) {
    if let Ok(call_us) = count(call) {
        sleep(Duration::from_micros(call_us));
    }
}

fn count(call: &str) -> Result<u64> {
    let address = address().or_else(|_| own_address())?;
    let node = address.lock()?;
    node.calls().add(call)?;
    Ok(node.driver.timing.call_us)
}

pub fn init() -> Result {
    let address = own_address()?;
    let timing = enter(&address, "nvmlInit", None)?.0.driver.timing;
    sleep(Duration::from_micros(timing.start_us));

    let mut node = address.lock()?;
    let is_warm = node.has_clients()?;
    let (mut hidden, mut cold_us) = (Vec::new(), 0);
    for place in 0..node.driver.gpu_count {
        let gpu = node.gpu(place)?;
        if is_hidden(gpu.identity.minor) {
            hidden.push(place);
        } else if !is_warm && !gpu.persistence() {
            cold_us += timing.cold_gpu_us;
        }
    }
    // It is no client yet, so one that starts meanwhile finds the GPUs cold too.
    if cold_us > 0 {
        drop(node);
        sleep(Duration::from_micros(cold_us));
        node = address.lock()?;
    }
    node.unload_if_unused()?;
    session::begin(&address, &node, hidden)
}

pub fn shutdown() -> Result {
    let address = address()?;
    let entered = enter(&address, "nvmlShutdown", None);
    session::end();
    Ok(entered?.0.unload_if_unused()?)
}

/// Locks the node and lets its faults strike. Also tells whether writes are to be dropped.
fn enter<'a>(address: &'a Address, call: &str, gpu: Option<usize>) -> Result<(Node<'a>, bool)> {
    let mut node = address.lock()?;
    let faults = &mut node.driver.faults;
    let Some(fault) = faults.iter_mut().find(|fault| fault.matches(call, gpu)) else {
        return Ok((node, false));
    };
    let effect = fault.strike();
    node.save_driver()?;
    let Some(effect) = effect else {
        return Ok((node, false));
    };
    let event = Event::new(Cause::Nvml, "fault", "", Value::Null, json!(call));
    events::append(&address.root, &address.node, &[event])?;
    // Other processes go on while this one waits.
    drop(node);
    match effect {
        Effect::Error(error) => return Err(error),
        Effect::Abort => std::process::abort(),
        Effect::DelayMs(delay) => sleep(Duration::from_millis(delay)),
        Effect::Hang => {
            while address.lock()?.driver.faults.iter().any(Fault::is_hang) {
                sleep(HANG_POLL);
            }
        }
        Effect::Ignore => {}
    }
    Ok((address.lock()?, effect == Effect::Ignore))
}

/// A call about the node. `gpu` is the GPU whose faults apply too.
pub fn on_node(call: &str, gpu: Option<usize>, body: impl FnOnce(&Node) -> Result) -> u32 {
    status(address().and_then(|address| body(&enter(&address, call, gpu)?.0)))
}

/// The place on the node of the GPU that has an index in this process.
pub fn place_of(index: usize) -> Result<Option<usize>> {
    let address = address()?;
    Ok(session::visible(&address.lock()?)?.get(index).copied())
}

/// A call that takes a GPU's handle or a MIG slice's. The body gets the whole GPU.
pub fn on_device(call: &str, handle: Handle, body: impl FnOnce(&mut Gpu) -> Result) -> u32 {
    status(address().and_then(|address| {
        let index = handle.gpu()?;
        let (node, drop_writes) = enter(&address, call, Some(index))?;
        if index >= node.driver.gpu_count {
            return Err(Error::GPU_IS_LOST);
        }
        let mut gpu = node.gpu(index)?;
        body(&mut gpu)?;
        if !gpu.unlogged.is_empty() && !drop_writes {
            node.save_gpu(index, gpu)?;
        }
        Ok(())
    }))
}

/// A call that a MIG slice does not support.
pub fn on_gpu(call: &str, handle: Handle, body: impl FnOnce(&mut Gpu) -> Result) -> u32 {
    on_device(call, handle, |gpu| match handle.slice() {
        None => body(gpu),
        Some(_) => Err(Error::NOT_SUPPORTED),
    })
}

pub fn require_root() -> Result {
    // SAFETY: `geteuid` takes nothing and cannot fail.
    let is_root = unsafe { libc::geteuid() } == 0;
    is_root.then_some(()).ok_or(Error::NO_PERMISSION)
}
