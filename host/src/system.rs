//! This machine's clocks, name and accounts.

use std::ffi::{CStr, CString};
use std::time::{SystemTime, UNIX_EPOCH};

use libpower::sync::Stamp;
use libpower::units::Timestamp;

pub fn now() -> Timestamp {
    let since_epoch = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    Timestamp(0) + since_epoch
}

/// This boot's id, and the time since it.
pub fn stamp() -> Stamp {
    let mut uptime = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `uptime` is a valid timespec. If the call fails it stays zero.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut uptime) };
    Stamp {
        boot_id: kernel_value("random/boot_id"),
        uptime_ns: uptime.tv_sec as u64 * 1_000_000_000 + uptime.tv_nsec as u64,
    }
}

fn kernel_value(name: &str) -> String {
    let text = std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    text.trim().to_owned()
}

/// `SLURMD_NODENAME`, else the short host name.
pub fn node_name() -> String {
    std::env::var("SLURMD_NODENAME")
        .ok()
        .filter(|name| !name.is_empty())
        .unwrap_or_else(|| {
            let host = kernel_value("hostname");
            host.split('.').next().unwrap_or_default().to_owned()
        })
}

pub fn effective_uid() -> u32 {
    // SAFETY: geteuid takes no arguments and cannot fail.
    unsafe { libc::geteuid() }
}

/// Runs one of the `getpw*_r` functions, and gives the account's id and name.
fn account(
    look_up: impl Fn(*mut libc::passwd, &mut [libc::c_char], *mut *mut libc::passwd) -> libc::c_int,
) -> Option<(u32, String)> {
    let mut entry = std::mem::MaybeUninit::<libc::passwd>::uninit();
    let mut strings = vec![0; 16 * 1024];
    let mut result = std::ptr::null_mut();
    if look_up(entry.as_mut_ptr(), &mut strings, &mut result) != 0 || result.is_null() {
        return None;
    }
    // SAFETY: on success `result` points to the filled `entry`, whose name is a C string inside `strings`.
    let (uid, name) = unsafe { ((*result).pw_uid, CStr::from_ptr((*result).pw_name)) };
    Some((uid, name.to_string_lossy().into_owned()))
}

/// The id of a user who is given by name or by number.
pub fn uid_of(user: &str) -> Option<u32> {
    let name = CString::new(user).ok()?;
    let by_name = account(|entry, strings, result| {
        // SAFETY: every pointer is valid for the call, and the length is the buffer's own.
        unsafe {
            libc::getpwnam_r(
                name.as_ptr(),
                entry,
                strings.as_mut_ptr(),
                strings.len(),
                result,
            )
        }
    });
    by_name.map(|(uid, _)| uid).or_else(|| user.parse().ok())
}

pub fn user_name(uid: u32) -> String {
    let by_id = account(|entry, strings, result| {
        // SAFETY: every pointer is valid for the call, and the length is the buffer's own.
        unsafe { libc::getpwuid_r(uid, entry, strings.as_mut_ptr(), strings.len(), result) }
    });
    by_id.map_or_else(|| format!("uid {uid}"), |(_, name)| name)
}
