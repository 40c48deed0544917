//! Slurm throws a hook's output away, so problems also go to syslog.

use std::ffi::CString;
use std::fmt::Display;
use std::io::Write;

pub fn problem(message: impl Display) {
    let line = format!("gpupower-hook: {message}");
    // Standard error may be closed, and that must not stop a hook.
    let _ = writeln!(std::io::stderr(), "{line}");
    let is_hook = std::env::var_os("SLURM_SCRIPT_CONTEXT").is_some();
    if let Some(line) = CString::new(line).ok().filter(|_| is_hook) {
        // SAFETY: the format takes exactly one C string.
        unsafe {
            libc::syslog(
                libc::LOG_DAEMON | libc::LOG_WARNING,
                c"%s".as_ptr(),
                line.as_ptr(),
            )
        };
    }
}

pub fn broken_config(config: &host::config::Config) {
    if let Some(error) = &config.error {
        problem(format_args!("{error}; using the last good config"));
    }
}
