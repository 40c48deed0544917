//! This machine's clocks, name and accounts.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, UNIX_EPOCH};

use libpower::clock::{NodeTime, Uptime};
use libpower::units::Timestamp;
use nix::time::ClockId;
use nix::unistd::{self, User};

pub fn now() -> Timestamp {
    Timestamp(0) + UNIX_EPOCH.elapsed().unwrap_or_default()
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
    let boot_id = BOOT_ID.get_or_init(|| kernel_value("random/boot_id"));
    let since_boot = ClockId::CLOCK_BOOTTIME.now().map(Duration::from);
    Uptime {
        boot_id: boot_id.clone(),
        uptime_ns: since_boot.unwrap_or_default().as_nanos() as u64,
    }
}

fn kernel_value(name: &str) -> String {
    let text = std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default();
    text.trim().to_owned()
}

pub fn host_name() -> String {
    kernel_value("hostname")
}

/// `SLURMD_NODENAME`, else the short host name.
pub fn node_name() -> String {
    match std::env::var("SLURMD_NODENAME") {
        Ok(name) if !name.is_empty() => name,
        _ => host_name().split('.').next().unwrap_or_default().to_owned(),
    }
}

pub fn effective_uid() -> u32 {
    unistd::geteuid().as_raw()
}

/// The id of a user who is given by name or by number.
pub fn uid_of(user: &str) -> Option<u32> {
    match User::from_name(user) {
        Ok(Some(account)) => Some(account.uid.as_raw()),
        _ => user.parse().ok(),
    }
}

fn account_of(uid: u32) -> Option<User> {
    User::from_uid(uid.into()).ok().flatten()
}

pub fn user_name(uid: u32) -> String {
    account_of(uid).map_or_else(|| format!("uid {uid}"), |account| account.name)
}

pub fn group_and_home(uid: u32) -> Option<(u32, PathBuf)> {
    account_of(uid).map(|account| (account.gid.as_raw(), account.dir))
}

/// The kind of file system that a folder is on, if that is shared over a network.
pub fn network_file_system(folder: &Path) -> Option<&'static str> {
    let magic = nix::sys::statfs::statfs(folder).ok()?.filesystem_type().0;
    Some(match magic as u32 {
        0x6969 => "NFS",
        0x0BD0_0BD0 => "Lustre",
        0x4750_4653 => "GPFS",
        0x1983_0326 => "BeeGFS",
        0x00C3_6400 => "CephFS",
        0x1803_1977 => "WekaFS",
        0x517B | 0xFE53_4D42 | 0xFF53_4D42 => "SMB",
        0x6573_5546 => "FUSE",
        _ => return None,
    })
}
