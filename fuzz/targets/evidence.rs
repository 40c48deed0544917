//! Pasted output of `scontrol show node`, `slurmd -G` and nvidia-smi.

#![no_main]

use gpupower_fuzz::sound;
use libpower::gres::evidence::{Hardware, ShownNode, SlurmdListing};

libfuzzer_sys::fuzz_target!(|text: &str| {
    sound(ShownNode::parse_all(text));
    sound(SlurmdListing::parse(text));
    sound(Hardware::parse(text));
});
