//! A disabled plugin takes the options, so that job scripts still run, and warns.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Once;

use crate::functions::SLURM;
use crate::spank::{self, Spank};
use crate::{guarded, options};

/// `gpupower doctor` looks for the first words in `sbatch --help`.
const HELP: &CStr = c"Has no effect, because the gpupower plugin is disabled.";

pub fn is_disabled(spank: &Spank) -> bool {
    spank.has_flag("disabled") || SLURM.missing().is_some()
}

pub fn register(spank: &Spank) {
    for (name, value_name) in options::forms() {
        spank.register(name, value_name, HELP, 0, Some(warn));
    }
}

extern "C" fn warn(_number: c_int, _value: *const c_char, _remote: c_int) -> c_int {
    static WARNED: Once = Once::new();
    guarded(|| {
        let why = match SLURM.missing() {
            Some(name) => format!("this Slurm lacks {name}(); an admin can upgrade gpupower"),
            None => "an admin has disabled the plugin in plugstack.conf".to_owned(),
        };
        WARNED.call_once(|| {
            spank::tell(&format!(
                "warning: the GPU power options have no effect, because {why}"
            ));
        });
        Ok(())
    })
}
