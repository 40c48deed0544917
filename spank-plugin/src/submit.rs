//! In srun, sbatch and salloc: passes the options on to the hooks.

use std::ffi::CStr;
use std::sync::{Mutex, PoisonError};

use libpower::request::{JobOption, POOL_VARIABLE, Request};

use crate::spank::{self, Context, Spank};
use crate::{Refused, options};

/// A job's environment carries its options under these names, and Slurm reads them as if they were typed.
const INHERITED: [&str; 2] = [
    "SLURM_SPANK__SLURM_SPANK_OPTION_gpupower_",
    "_SLURM_SPANK_OPTION_gpupower_",
];
/// What the hooks of the surrounding job were told.
const FOR_HOOKS: &str = "SLURM_SPANK_GPUPOWER_";

/// Set for a heterogeneous srun whose parts differ. Slurm sends every node the options that it read last.
pub const AMBIGUOUS_OPTIONS: &CStr = c"SLURM_GPUPOWER_PARTS_DIFFER";

/// The options of the first part of a heterogeneous srun.
static FIRST_PART: Mutex<Option<Request>> = Mutex::new(None);

fn is_step() -> bool {
    spank::context() == Context::Local
        && ["SLURM_JOB_ID", "SLURM_JOBID"]
            .iter()
            .any(|name| std::env::var_os(name).is_some())
}

/// Afterwards, every option that the plugin sees was typed: a new job inherits none, and a step runs as its job does.
pub fn forget_inherited_options() {
    let is_new_job = !is_step();
    let is_inherited = |name: &String| {
        INHERITED.iter().any(|prefix| name.starts_with(prefix))
            || name.as_bytes() == AMBIGUOUS_OPTIONS.to_bytes()
            || (is_new_job && name.starts_with(FOR_HOOKS))
    };
    for name in std::env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(is_inherited)
    {
        // SAFETY: Slurm's commands load plugins before they start any thread that reads the environment.
        unsafe { std::env::remove_var(name) };
    }
}

/// Called once for each part of a heterogeneous job, so it leaves no options behind for the next.
pub fn pass_on(spank: &Spank) -> Result<(), Refused> {
    let typed = std::mem::take(&mut *options::typed());
    let first_part = *FIRST_PART
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .get_or_insert(typed.request);
    if first_part != typed.request && spank::context() == Context::Local {
        // SAFETY: srun reads its options before it starts any thread that reads the environment.
        unsafe { libc::setenv(AMBIGUOUS_OPTIONS.as_ptr(), c"1".as_ptr(), 1) };
        if is_step() {
            spank::tell(
                "warning: the parts of a step cannot have different GPU power options, so each runs as its job does",
            );
        }
    }
    if is_step() {
        return Ok(());
    }
    let values = JobOption::ALL.map(|option| (option.variable(), typed.request.get(option)));
    for (variable, value) in values.into_iter().chain([(POOL_VARIABLE, typed.pool)]) {
        if !spank.set_for_hooks(variable, value.as_deref()) && value.is_some() {
            spank::error("Slurm did not take the GPU power options for the job");
            return Err(Refused);
        }
    }
    Ok(())
}
