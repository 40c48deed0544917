//! `gpupower config`.

use api::calls::ReloadConfig;
use clap::Subcommand;
use libpower::protocol::operation::Operation;
use serde::Serialize;

use crate::operation::{describe, wait_for};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Have the server read its gpupower.toml again, and apply it to running jobs too
    Reload,
}

/// The JSON of any change, with two more keys.
#[derive(Serialize)]
struct Reloaded {
    #[serde(flatten)]
    operation: Operation,
    applied: Vec<String>,
    need_restart: Vec<String>,
}

pub fn run(source: &Source, ConfigCommand::Reload: ConfigCommand) -> Result<Outcome, Failure> {
    let reload = source.call(&ReloadConfig {})?;
    let answer = Reloaded {
        operation: wait_for(source, reload.operation)?,
        applied: reload.applied,
        need_restart: reload.need_restart,
    };
    let text = describe(&answer.operation);
    Ok(Outcome::new(&answer, text).with_faults(!answer.operation.status.ok))
}
