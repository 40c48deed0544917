//! The variables in which options travel from a command to its job and its steps.

use crate::spank::{self, SpankContext};

/// A job's environment carries its options under these names, and Slurm reads them as if they were typed.
pub const INHERITED: [&str; 2] = [
    "SLURM_SPANK__SLURM_SPANK_OPTION_gpupower_",
    "_SLURM_SPANK_OPTION_gpupower_",
];
/// What the hooks of the surrounding job were told.
const FOR_HOOKS: &str = "SLURM_SPANK_GPUPOWER_";

/// Carries srun's options to its step. Slurm's own way mixes up the parts of a heterogeneous job,
/// and the two names of the cap.
pub const FOR_STEP: &str = "SLURM_STEP_";

/// Tells a step that its srun has `--gpu-freq`. Slurm has a variable of its own only for sbatch's and salloc's.
pub const SETS_CLOCKS: &str = "SLURM_STEP_GPUPOWER_SETS_CLOCKS";

pub fn set_variable(name: &str, value: Option<&str>) {
    // SAFETY: Slurm's commands load plugins and read options before they start any thread that reads the environment.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

pub fn is_step() -> bool {
    let job = std::env::var_os("SLURM_JOB_ID").or_else(|| std::env::var_os("SLURM_JOBID"));
    spank::context() == SpankContext::Local && job.is_some()
}

/// Afterwards, every option that the plugin sees was typed: a new job inherits none, and a step runs as its job does.
pub fn forget_inherited_options() {
    let is_new_job = !is_step();
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let of_step = name.strip_prefix(FOR_STEP);
        let is_for_step = of_step.is_some_and(|rest| rest.starts_with("GPUPOWER_"));
        if is_for_step
            || INHERITED.iter().any(|prefix| name.starts_with(prefix))
            || (is_new_job && name.starts_with(FOR_HOOKS))
        {
            set_variable(&name, None);
        }
    }
}
