//! In srun, sbatch and salloc: passes the options on to the hooks.

use libpower::request::{JobOption, Request};

use crate::spank::{self, Spank};
use crate::{Refused, options};

/// A job's environment carries its options under these names, and Slurm reads them as if they were typed.
const INHERITED: [&str; 3] = [
    "SLURM_SPANK__SLURM_SPANK_OPTION_gpupower_",
    "_SLURM_SPANK_OPTION_gpupower_",
    "SLURM_SPANK_GPUPOWER_",
];

pub fn is_in_allocation() -> bool {
    ["SLURM_JOB_ID", "SLURM_JOBID"]
        .iter()
        .any(|name| std::env::var_os(name).is_some())
}

/// A new job starts with no options, even if it is submitted from inside another.
pub fn forget_inherited_options() {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| {
        INHERITED.iter().any(|prefix| name.starts_with(prefix)) && !name.contains('=')
    }) {
        // SAFETY: Slurm's commands load plugins before they start any thread that reads the environment.
        unsafe { std::env::remove_var(name) };
    }
}

/// Called once for each part of a heterogeneous job, so it leaves nothing behind for the next.
pub fn pass_on(spank: &Spank) -> Result<(), Refused> {
    let request = std::mem::replace(&mut *options::request(), Request::NONE);
    for option in JobOption::ALL {
        let value = request.get(option);
        if !spank.set_for_hooks(option.variable(), value.as_deref()) && value.is_some() {
            spank::error("Slurm did not take the GPU power options for the job");
            return Err(Refused);
        }
    }
    Ok(())
}
