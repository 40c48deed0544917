//! The hooks' work under DPS.

use std::process::ExitCode;

use host::config::Config;
use libpower::hold::Hold;

use crate::HookError;
use crate::station::Station;

pub fn cleanup(_config: &Config) -> Result<ExitCode, HookError> {
    Err(HookError::Incomplete("not built".to_owned()))
}

pub fn brief(_station: &Station, _hold: &mut Hold) {}
