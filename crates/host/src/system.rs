//! This machine's clocks, name and accounts.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};

use libpower::clock::{NodeTime, Uptime};
use libpower::units::Timestamp;

pub fn now() -> Timestamp {
    let since_epoch = SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default();
    Timestamp(0) + since_epoch
}

pub fn node_time() -> NodeTime {
    NodeTime {
        wall: now(),
        uptime: uptime(),
    }
}

/// This boot's id, and the time since it.
pub fn uptime() -> Uptime {
    static BOOT_ID: OnceLock<String> = OnceLock::new();
    let mut uptime = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `uptime` is a valid timespec. If the call fails it stays zero.
    unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut uptime) };
    Uptime {
        boot_id: BOOT_ID
            .get_or_init(|| kernel_value("random/boot_id"))
            .clone(),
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

struct Account {
    uid: u32,
    gid: u32,
    name: String,
    home: PathBuf,
}

/// Runs one of the `getpw*_r` functions.
fn account(
    look_up: impl Fn(*mut libc::passwd, &mut [libc::c_char], *mut *mut libc::passwd) -> libc::c_int,
) -> Option<Account> {
    let mut entry = std::mem::MaybeUninit::<libc::passwd>::uninit();
    let mut strings = vec![0; 16 * 1024];
    let mut result = std::ptr::null_mut();
    if look_up(entry.as_mut_ptr(), &mut strings, &mut result) != 0 || result.is_null() {
        return None;
    }
    // SAFETY: on success `result` points to the filled `entry`, whose name and home are C strings inside `strings`.
    let (entry, name, home) = unsafe {
        (
            &*result,
            CStr::from_ptr((*result).pw_name),
            CStr::from_ptr((*result).pw_dir),
        )
    };
    Some(Account {
        uid: entry.pw_uid,
        gid: entry.pw_gid,
        name: name.to_string_lossy().into_owned(),
        home: OsStr::from_bytes(home.to_bytes()).into(),
    })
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
    by_name
        .map(|account| account.uid)
        .or_else(|| user.parse().ok())
}

fn account_of(uid: u32) -> Option<Account> {
    account(|entry, strings, result| {
        // SAFETY: every pointer is valid for the call, and the length is the buffer's own.
        unsafe { libc::getpwuid_r(uid, entry, strings.as_mut_ptr(), strings.len(), result) }
    })
}

pub fn user_name(uid: u32) -> String {
    account_of(uid).map_or_else(|| format!("uid {uid}"), |account| account.name)
}

pub fn group_and_home(uid: u32) -> Option<(u32, PathBuf)> {
    account_of(uid).map(|account| (account.gid, account.home))
}
