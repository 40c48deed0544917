//! A node's record, its spare copy and a job's file, damaged in any way.

#![no_main]

use std::time::Duration;

use gpupower_fuzz::{Scratch, parts, sound};
use host::node_files::NodeFiles;
use libpower::report::RunReport;
use libpower::run::Run;
use libpower::units::Timestamp;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let scratch = Scratch::default();
    let names = ["n1/record.json", "n1/found.json", "n1/jobs/7.json"];
    for (name, text) in names.into_iter().zip(parts::<3>(text)) {
        scratch.file(name, text);
    }
    let files = NodeFiles::new(scratch.0.path(), "n1").expect("a plain name");
    let lock = files.lock(Duration::ZERO).expect("a free lock");
    let Some((record, _)) = sound(files.load(&lock)) else {
        return;
    };
    record.gpu_views("n1");
    host::dcgm::publish(&scratch.0.path().join("dcgm"), &record).expect("a writable folder");
    RunReport::new(
        Run::default(),
        record.allocations,
        &Default::default(),
        Timestamp(1 << 41),
    );
});
