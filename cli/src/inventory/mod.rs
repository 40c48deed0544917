//! `gpupower gpu`, `assign`, `unassign` and `mig`.

use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(_source: &Source, _command: Command, _json: bool) -> Result<Outcome, Failure> {
    Err(Failure::Refused("not built".to_owned()))
}
