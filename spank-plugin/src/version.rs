//! The symbols by which Slurm accepts a plugin.
//!
//! Slurm refuses a plugin whose `plugin_version` is not its own release. So that one binary serves them all,
//! the value is filled in at load time. Releases to come get theirs too: where Slurm refuses a required
//! plugin, no job can be submitted and slurmd does not start.

use std::ffi::c_long;
use std::sync::atomic::{AtomicU32, Ordering};

/// `GPUPOWER_SLURM_RELEASE=24.11 cargo build` makes a plugin for that release alone.
const PINNED: Option<u32> = match option_env!("GPUPOWER_SLURM_RELEASE") {
    Some(release) if !release.is_empty() => Some(parse_release(release)),
    _ => None,
};

#[unsafe(export_name = "plugin_name")]
static NAME: [u8; 9] = *b"gpupower\0";
#[unsafe(export_name = "plugin_type")]
static TYPE: [u8; 6] = *b"spank\0";
#[unsafe(export_name = "plugin_version")]
static VERSION: AtomicU32 = AtomicU32::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = adopt_running_release;

const fn encode(year: u32, month: u32) -> u32 {
    year << 16 | month << 8
}

/// Runs at compile time, where a panic is a build error.
const fn parse_release(release: &str) -> u32 {
    match *release.as_bytes() {
        [
            a @ b'0'..=b'9',
            b @ b'0'..=b'9',
            b'.',
            c @ b'0'..=b'9',
            d @ b'0'..=b'9',
        ] => encode(
            ((a - b'0') * 10 + b - b'0') as u32,
            ((c - b'0') * 10 + d - b'0') as u32,
        ),
        _ => panic!("GPUPOWER_SLURM_RELEASE must be a Slurm release such as 24.11"),
    }
}

fn version_for(api_version: c_long) -> u32 {
    match api_version >> 16 {
        38 => encode(22, 5),
        39 => encode(23, 2),
        40 => encode(23, 11),
        // From 24.05 there is a release each May and November, and each has the next API version.
        api @ 41..=255 => {
            let since = api as u32 - 41;
            encode(24 + since / 2, 5 + since % 2 * 6)
        }
        _ => 0,
    }
}

extern "C" fn adopt_running_release() {
    // SAFETY: the name is a C string.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"slurm_api_version".as_ptr()) };
    // SAFETY: in every Slurm release that symbol is `long slurm_api_version(void)`.
    let api_version: Option<extern "C" fn() -> c_long> = unsafe { std::mem::transmute(symbol) };
    let version = PINNED.or_else(|| Some(version_for(api_version?())));
    VERSION.store(version.unwrap_or(0), Ordering::Relaxed);
}
