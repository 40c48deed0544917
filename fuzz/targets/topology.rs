//! A topology in TOML. What is accepted must survive the server's database.

#![no_main]

use gpupower_fuzz::{Scratch, has_long_hostlist, sound};
use libpower::topology::Topology;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if has_long_hostlist(&String::from_utf8_lossy(bytes)) {
        return;
    }
    let scratch = Scratch::default();
    if let Some(topology) = sound(host::topology::load(&scratch.file("topology.toml", bytes))) {
        let stored = serde_json::to_string(&topology).expect("JSON");
        serde_json::from_str::<Topology>(&stored).expect("its own JSON");
    }
});
