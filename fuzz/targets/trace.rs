//! A job history for `gpupower simulate`.

#![no_main]

use cli::simulation::trace;
use gpupower_fuzz::{Scratch, sound};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let scratch = Scratch::default();
    let Some(trace) = sound(trace::read(&scratch.file("trace", bytes), 8)) else {
        return;
    };
    for job in trace.jobs {
        assert!((1..=8).contains(&job.gpus));
        assert!((0.0..1e12).contains(&job.submitted_s) && (0.001..1e8).contains(&job.duration_s));
    }
});
