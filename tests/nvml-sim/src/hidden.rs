//! Which GPUs a device cgroup keeps from this process.

use std::fs::File;

pub fn is_hidden(minor: u32) -> bool {
    is_listed(minor) || is_denied(minor)
}

/// For tests that have no cgroups.
fn is_listed(minor: u32) -> bool {
    let list = std::env::var("NVML_SIM_HIDDEN").unwrap_or_default();
    list.split(',').any(|item| item.trim().parse() == Ok(minor))
}

/// Only a cgroup gives EPERM. A stand-in file that is allowed may well give ENXIO, or be absent.
fn is_denied(minor: u32) -> bool {
    match File::open(format!("/dev/nvidia{minor}")) {
        Ok(_) => false,
        Err(error) => error.raw_os_error() == Some(libc::EPERM),
    }
}
