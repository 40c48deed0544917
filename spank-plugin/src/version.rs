//! The symbols by which Slurm accepts a plugin.
//!
//! Slurm refuses a plugin whose `plugin_version` is not its own release. So that one binary serves them all,
//! the value is filled in at load time, for the releases whose spank.h is known to fit. Any other stays 0.

use std::ffi::c_long;
use std::sync::atomic::{AtomicU32, Ordering};

/// Each release's API version, year and month.
const RELEASES: [(c_long, u32, u32); 8] = [
    (38, 22, 5),
    (39, 23, 2),
    (40, 23, 11),
    (41, 24, 5),
    (42, 24, 11),
    (43, 25, 5),
    (44, 25, 11),
    (45, 26, 5),
];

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
    let release = RELEASES.iter().find(|(api, ..)| *api == api_version >> 16);
    release.map_or(0, |(_, year, month)| encode(*year, *month))
}

extern "C" fn adopt_running_release() {
    // SAFETY: the name is a C string, and in every Slurm release that symbol is `long slurm_api_version(void)`.
    let running = || unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"slurm_api_version".as_ptr());
        std::mem::transmute::<*mut libc::c_void, Option<extern "C" fn() -> c_long>>(symbol)
    };
    VERSION.store(
        PINNED
            .or_else(|| Some(version_for(running()?())))
            .unwrap_or(0),
        Ordering::Relaxed,
    );
}
