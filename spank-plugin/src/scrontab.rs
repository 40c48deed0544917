//! scrontab reads a plugin's options, but never sends the job-control environment that carries them.

use std::ffi::CStr;

use crate::{Refused, spank};

/// SPANK gives it the same context as sbatch, so only its name tells them apart.
pub fn is_running() -> bool {
    let program = std::env::current_exe().unwrap_or_default();
    let name = program.file_name().unwrap_or_default();
    name.as_encoded_bytes().starts_with(b"scrontab")
}

pub fn refuse(option: &CStr) -> Result<(), Refused> {
    let option = option.to_string_lossy();
    spank::error(&format!(
        "scrontab cannot pass --{option} on to a job; take it off the #SCRON line, and give it \
         to an srun or sbatch in the entry's command"
    ));
    Err(Refused)
}
