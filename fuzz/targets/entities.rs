//! A resource group's `--entities`.

#![no_main]

use gpupower_fuzz::{has_long_hostlist, sound};
use libpower::protocol::entity::Entity;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if !has_long_hostlist(text)
        && let Some(entities) = sound(Entity::parse_list(text))
    {
        assert!(!entities.is_empty());
    }
});
