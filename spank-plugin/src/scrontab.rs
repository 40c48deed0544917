//! scrontab reads a plugin's options, but never sends the job-control environment that carries them.

use std::ffi::CStr;

use crate::{Refused, spank};

pub fn refuse(option: &CStr) -> Result<(), Refused> {
    let option = option.to_string_lossy();
    spank::error(&format!(
        "scrontab cannot pass --{option} on to a job; take it off the #SCRON line, and give it \
         to an srun or sbatch in the entry's command"
    ));
    Err(Refused)
}
