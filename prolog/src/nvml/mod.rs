//! Reads and writes GPUs through NVML.

mod clocks;
mod instances;
mod listing;
mod mig;
mod module;
mod raw;
mod settings;
mod timing;

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use libpower::gpu::Gpu;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlDevice_t;

use crate::watchdog::{DriverCall, watch};

pub use mig::{MigSnapshot, Others, Reached};

/// NVML's code for a function that a newer driver has withdrawn.
const DEPRECATED: u32 = 26;

#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error("cannot start {}: {source}; check the NVIDIA driver, and nvml.library in gpupower.toml", library.display())]
    Start { library: PathBuf, source: NvmlError },
    #[error("cannot {action}: {source}")]
    Call {
        action: &'static str,
        source: NvmlError,
    },
    #[error("the GPU took the {0} but reads back another")]
    NotKept(&'static str),
    #[error(
        "cannot set the MIG mode while another program has the GPU open; stop monitors such as \
         DCGM and NVSM, and run the command again"
    )]
    InUse,
}

fn to(action: &'static str) -> impl Fn(NvmlError) -> DriverError {
    move |source| DriverError::Call { action, source }
}

/// One call to the driver, under the watchdog.
fn ask<T>(call: impl FnOnce() -> T) -> T {
    watch(DriverCall::Plain, call)
}

/// Turns "this GPU or driver has no such thing" into `None`.
fn if_supported<T>(result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    match result {
        Err(
            NvmlError::NotSupported
            | NvmlError::FunctionNotFound
            | NvmlError::FailedToLoadSymbol(_)
            | NvmlError::UnexpectedVariant(DEPRECATED),
        ) => Ok(None),
        result => result.map(Some),
    }
}

/// A client of the driver. While there is one, no GPU can be reset and the driver cannot be unloaded.
pub struct Driver {
    /// Boxed, since it holds hundreds of functions, and every move would copy them.
    nvml: ManuallyDrop<Box<Nvml>>,
    /// By UUID, each GPU that was listed. Its handle is absent where it may have become void.
    handles: RefCell<HashMap<String, Option<nvmlDevice_t>>>,
    clock_facts: RefCell<HashMap<String, clocks::ClockFacts>>,
}

impl Driver {
    pub fn open(library: &Path) -> Result<Driver, DriverError> {
        let nvml = watch(DriverCall::Start, || {
            Nvml::builder().lib_path(library.as_os_str()).init()
        })
        .map_err(|source| DriverError::Start {
            library: library.to_owned(),
            source,
        })?;
        Ok(Driver {
            nvml: ManuallyDrop::new(Box::new(nvml)),
            handles: RefCell::default(),
            clock_facts: RefCell::default(),
        })
    }

    /// Shuts NVML down and unloads it. A process that is about to exit lets go sooner without this.
    pub fn close(self) {
        self.free_gpm_samples();
        watch(DriverCall::Start, || {
            drop(ManuallyDrop::into_inner(self.nvml))
        });
    }

    pub fn has_listed(&self, gpu: &Gpu) -> bool {
        self.handles.borrow().contains_key(&gpu.uuid)
    }

    fn keep_handle(&self, uuid: &str, device: &Device) {
        // SAFETY: the handle is only used with `self.nvml`, which made it and outlives it.
        let handle = unsafe { device.handle() };
        let mut handles = self.handles.borrow_mut();
        handles.insert(uuid.to_owned(), Some(handle));
    }

    /// A failure, a new MIG mode or the end of persistence mode can void a handle.
    fn drop_handle(&self, gpu: &Gpu) {
        if let Some(handle) = self.handles.borrow_mut().get_mut(&gpu.uuid) {
            *handle = None;
        }
    }

    fn device(&self, gpu: &Gpu) -> Result<Device<'_>, DriverError> {
        if let Some(Some(handle)) = self.handles.borrow().get(&gpu.uuid) {
            // SAFETY: `self.nvml` made this handle.
            return Ok(unsafe { Device::new(*handle, &self.nvml) });
        }
        let device =
            ask(|| self.nvml.device_by_uuid(gpu.uuid.as_str())).map_err(to("open the GPU"))?;
        self.keep_handle(&gpu.uuid, &device);
        Ok(device)
    }
}
