//! In srun, sbatch and salloc: passes the options on to the hooks.

use std::sync::{Mutex, PoisonError};

use libpower::request::POOL_VARIABLE;

use crate::options::{self, GivenOptions};
use crate::spank::{self, Spank, SpankContext};
use crate::{Refused, closing, defaults, helper};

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

/// The options of the first part of a heterogeneous srun.
static FIRST_PART: Mutex<Option<GivenOptions>> = Mutex::new(None);

pub fn set_variable(name: &str, value: Option<&str>) {
    // SAFETY: Slurm's commands load plugins and read options before they start any thread that reads the environment.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

/// SPANK gives sbatch, salloc and scrontab one context, so only their names tell them apart.
pub fn program_is(name: &str) -> bool {
    let program = std::env::current_exe().unwrap_or_default();
    let own = program.file_name().unwrap_or_default();
    own.as_encoded_bytes().starts_with(name.as_bytes())
}

fn is_step() -> bool {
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

/// Called once for each part of a heterogeneous job, so it leaves no options behind for the next.
pub fn pass_on(spank: &Spank) -> Result<(), Refused> {
    defaults::check()?;
    let given = std::mem::take(&mut *options::given());
    if spank::context() == SpankContext::Local {
        pass_to_step(&given);
        // getopt takes any start of an option's name that no other shares.
        if std::env::args_os().any(|it| it.as_encoded_bytes().starts_with(b"--gpu-f")) {
            set_variable(SETS_CLOCKS, Some("1"));
        }
    }
    // Slurm would export these, and read them again for the next part.
    for (name, _) in options::forms() {
        let name = name.to_string_lossy().replace('-', "_");
        spank.set_for_hooks(&format!("{}{name}", INHERITED[1]), None);
    }
    if is_step() {
        return Ok(());
    }
    check_names(spank, &given)?;
    if spank::context() == SpankContext::Local || program_is("salloc") {
        closing::prepare(spank, given != GivenOptions::default());
    }
    for (variable, value) in given.variables() {
        if !spank.set_for_hooks(variable, value.as_deref()) && value.is_some() {
            spank::error("Slurm did not take the GPU power options for the job");
            return Err(Refused);
        }
    }
    Ok(())
}

/// Only the server knows the pools and the bundles. A batch job's owner would not be there to see its refusal.
fn check_names(spank: &Spank, given: &GivenOptions) -> Result<(), Refused> {
    let pool = given.pool.as_deref().filter(|_| program_is("sbatch"));
    if pool.is_none() && given.request.bundle.is_none() {
        return Ok(());
    }
    let mut command = helper::as_user(spank, "check-names");
    helper::pass_request(&mut command, given.request);
    command.env(format!("SPANK_{POOL_VARIABLE}"), pool.unwrap_or_default());
    let objection = helper::answer_of(command).unwrap_or_default();
    if objection.starts_with("warning: ") {
        spank::tell(&objection);
    } else if !objection.is_empty() {
        spank::error(&objection);
        return Err(Refused);
    }
    Ok(())
}

/// All parts of a step share one environment, so they can only share their options too.
fn pass_to_step(given: &GivenOptions) {
    let mut first_part = FIRST_PART.lock().unwrap_or_else(PoisonError::into_inner);
    if first_part.get_or_insert_with(|| given.clone()) != given {
        *first_part = Some(GivenOptions::default());
        if is_step() {
            spank::tell(
                "warning: the parts of a step cannot have different GPU power options, so each \
                 runs as its job does",
            );
        }
    }
    for (variable, value) in first_part.iter().flat_map(GivenOptions::variables) {
        set_variable(&format!("{FOR_STEP}{variable}"), value.as_deref());
    }
}
