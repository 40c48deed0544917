//! `gpupower web`.

use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(clap::Args)]
pub struct WebArgs {}

pub fn run(_source: &Source, _args: WebArgs) -> Result<Outcome, Failure> {
    Err(Failure::Refused("not built".to_owned()))
}
