//! A topology in DPS's JSON, then its device specs in YAML or JSON, then a file of its entities.

#![no_main]

use gpupower_fuzz::{Scratch, parts, sound};
use libpower::topology::Topology;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let ([topology, devices, entities], scratch) = (parts(text), Scratch::default());
    if !devices.is_empty() {
        scratch.file("devices.yaml", devices);
    }
    if !entities.is_empty() {
        scratch.file("entities.json", entities);
    }
    if let Some(topology) = sound(host::topology::load(
        &scratch.file("topology.json", topology),
    )) {
        let stored = serde_json::to_string(&topology).expect("JSON");
        serde_json::from_str::<Topology>(&stored).expect("its own JSON");
    }
});
