//! The answers of squeue, sinfo, sacctmgr and `scontrol show job`, and slurmd's command line.

#![no_main]

#[allow(dead_code)]
#[path = "../../host/src/slurm_files/slurmd/arguments.rs"]
mod slurmd;

use gpupower_fuzz::{has_long_hostlist, sound};
use host::slurm;
use libpower::units::JobId;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if has_long_hostlist(text) {
        return;
    }
    sound(slurm::parse_queue(text));
    sound(slurm::parse_allocation(text, JobId(7)));
    slurm::parse_shown_job(text, JobId(7));
    slurm::parse_account_tree(text);
    slurm::parse_powered_down(text);
    slurm::parse_node_states(text);
    sound(slurm::parse_placed_jobs(text));
    sound(host::dps::JobStatus::parse(text, JobId(7)));
    slurmd::Arguments::parse(text);
});
