//! Pasted output of `scontrol show node`, `slurmd -G` and nvidia-smi.

#![no_main]

use gpupower_fuzz::sound;
use gres_check::evidence::{Hardware, SlurmdListing};
use slurm::shown_node::ShownNode;

libfuzzer_sys::fuzz_target!(|text: &str| {
    sound(ShownNode::parse_all(text));
    sound(SlurmdListing::parse(text));
    sound(Hardware::parse(text));
});
