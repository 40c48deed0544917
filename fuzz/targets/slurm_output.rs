//! The answers of squeue, sinfo, sacctmgr and `scontrol show job`, and slurmd's command line.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/slurm/src/slurmd/arguments.rs"]
mod slurmd;

use gpupower_fuzz::{has_long_hostlist, sound};
use libpower::units::JobId;
use slurm::commands;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if has_long_hostlist(text) {
        return;
    }
    sound(commands::parse_queue(text));
    sound(commands::parse_allocation(text, JobId(7)));
    commands::parse_shown_job(text, JobId(7));
    commands::parse_account_tree(text);
    commands::parse_node_power(text);
    commands::parse_node_states(text);
    sound(commands::parse_placed_jobs(text));
    sound(dps::JobStatus::parse(text, JobId(7)));
    slurmd::SlurmdArguments::parse(text);
});
