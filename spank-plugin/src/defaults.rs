//! Takes each option's default from a variable such as `SBATCH_GPU_POWER_CAP`, as Slurm does for its own options.

use std::sync::OnceLock;

use crate::Refused;
use crate::environment::{INHERITED, set_variable};
use crate::options;
use crate::spank::{self, SpankContext, program_is};

static FAULT: OnceLock<String> = OnceLock::new();

fn prefix() -> Option<&'static str> {
    if spank::context() == SpankContext::Local {
        Some("SLURM_")
    } else if program_is("salloc") {
        Some("SALLOC_")
    } else if program_is("sbatch") {
        Some("SBATCH_")
    } else {
        None
    }
}

/// Hands the values to Slurm under its own names, so that they outrank `#SBATCH` lines and yield to the command line.
pub fn offer() {
    let Some(prefix) = prefix() else { return };
    for (number, (name, value_name)) in options::forms().enumerate() {
        let name = name.to_string_lossy().replace('-', "_");
        let variable = format!("{prefix}{}", name.to_uppercase());
        let Some(value) = std::env::var_os(&variable) else {
            continue;
        };
        let value = value.to_string_lossy();
        let is_set = match value_name {
            Some(_) if value.is_empty() => Ok(false),
            Some(_) => options::check(number, &value).map(|()| true),
            None => is_on(&value),
        };
        match is_set {
            Ok(true) => set_variable(&format!("{}{name}", INHERITED[0]), Some(&value)),
            Ok(false) => {}
            Err(why) => drop(FAULT.set(format!("the variable {variable} is wrong: {why}"))),
        }
    }
}

/// As with Slurm's own flags, a variable that is empty turns one on.
fn is_on(value: &str) -> Result<bool, String> {
    match value.to_lowercase().as_str() {
        "" | "1" | "yes" | "true" | "on" => Ok(true),
        "0" | "no" | "false" | "off" => Ok(false),
        _ => Err("write yes or no".to_owned()),
    }
}

/// A failure while the plugin starts would hide its reason among Slurm's own errors, so it comes later.
pub fn check() -> Result<(), Refused> {
    let Some(fault) = FAULT.get() else {
        return Ok(());
    };
    spank::error(fault);
    Err(Refused)
}
