//! This process as a client of its node's driver, and the way that every call takes.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::abi::{Error, Handle, Result, status};
use crate::events::{self, Cause, Event};
use crate::fault::{Effect, Fault};
use crate::gpu::Gpu;
use crate::node::{Address, Node, close_files};

const HANG_POLL: Duration = Duration::from_millis(20);

struct Attachment {
    address: Address,
    _client_lock: File,
}

/// One for each `nvmlInit` that has had no `nvmlShutdown`.
static ATTACHMENTS: Mutex<Vec<Attachment>> = Mutex::new(Vec::new());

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

fn attachments() -> MutexGuard<'static, Vec<Attachment>> {
    ATTACHMENTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn address() -> Result<Address> {
    let address = attachments().last().map(|last| last.address.clone());
    address.ok_or(Error::UNINITIALIZED)
}

pub fn init() -> Result {
    let root = library_folder().ok_or(Error::DRIVER_NOT_LOADED)?;
    let address = Address {
        root,
        node: node_name(),
    };
    let _client_lock = {
        let (node, _) = enter(&address, "nvmlInit", None)?;
        node.unload_if_unused()?;
        node.attach()?
    };
    attachments().push(Attachment {
        address,
        _client_lock,
    });
    Ok(())
}

pub fn shutdown() -> Result {
    let address = address()?;
    let entered = enter(&address, "nvmlShutdown", None);
    attachments().pop();
    let unloaded = entered.and_then(|(node, _)| Ok(node.unload_if_unused()?));
    close_files();
    unloaded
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

/// A call that takes a GPU's handle or a MIG slice's. The body gets the whole GPU.
pub fn on_device(call: &str, handle: Handle, body: impl FnOnce(&mut Gpu) -> Result) -> u32 {
    status(address().and_then(|address| {
        let index = handle.gpu()?;
        let only_reads = call.contains("Get");
        if let Some(mut gpu) = address.unchanged_gpu(index).filter(|_| only_reads) {
            return body(&mut gpu);
        }
        let (node, drop_writes) = enter(&address, call, Some(index))?;
        if index >= node.driver.gpu_count {
            return Err(Error::GPU_IS_LOST);
        }
        let mut gpu = node.gpu(index)?;
        body(&mut gpu)?;
        if !gpu.unlogged.is_empty() && !drop_writes {
            node.save_gpu(index, &mut gpu)?;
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
