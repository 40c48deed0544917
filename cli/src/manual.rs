//! Man pages, completions and the reference, from the commands themselves.

use crate::outcome::{Failure, Outcome};

#[derive(clap::Args)]
pub struct ManualArgs {}

pub fn run(_commands: clap::Command, _args: ManualArgs) -> Result<Outcome, Failure> {
    Err(Failure::Refused("not built".to_owned()))
}
