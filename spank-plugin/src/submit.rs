//! In srun, sbatch and salloc: passes the options on to the hooks.

use std::sync::{Mutex, PoisonError};

use libpower::request::POOL_VARIABLE;

use crate::environment::{FOR_STEP, INHERITED, SETS_CLOCKS, is_step, set_variable};
use crate::options::{self, GivenOptions};
use crate::spank::{self, Spank, SpankContext, program_is};
use crate::{Refused, closing, defaults, helper};

/// The options of the first part of a heterogeneous srun.
static FIRST_PART: Mutex<Option<GivenOptions>> = Mutex::new(None);

/// Called once for each part of a heterogeneous job, so it leaves no options behind for the next.
pub fn pass_on(spank: &Spank) -> Result<(), Refused> {
    defaults::check()?;
    let given = std::mem::take(&mut *options::given());
    if spank::context() == SpankContext::Local {
        pass_to_step(&given);
        // getopt takes any start of an option's name that no other shares.
        let is_gpu_freq = |word: &str| {
            let name = word.split_once('=').map_or(word, |(name, _)| name);
            name.starts_with("--gpu-f") && "--gpu-freq".starts_with(name)
        };
        if std::env::args_os().any(|it| is_gpu_freq(&it.to_string_lossy())) {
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
