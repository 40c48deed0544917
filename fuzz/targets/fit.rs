//! The input of `gpupower fit`, and the fit of whatever is accepted.

#![no_main]

use clap::Parser;
use cli::fit;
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
