//! The input of `gpupower fit`, and the fit of whatever is accepted.

#![no_main]

#[path = "../../cli/src/fit.rs"]
mod fit;
#[allow(dead_code)]
#[path = "../../cli/src/outcome.rs"]
mod outcome;
#[allow(dead_code)]
#[path = "../../cli/src/table.rs"]
mod table;
#[allow(dead_code)]
#[path = "../../cli/src/topology/floors.rs"]
mod topology;

use clap::Parser;
use gpupower_fuzz::{Scratch, sound};

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    arguments: fit::FitArgs,
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let scratch = Scratch::default();
    let command = Command::parse_from(["fit".into(), scratch.file("case.json", bytes)]);
    sound(fit::run(command.arguments, false));
});
