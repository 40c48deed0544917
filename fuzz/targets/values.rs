//! Single values: powers, shares, lengths and points of time, profiles, ids and releases.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use api::hook_time::HookTime;
use cli::values;
use gpupower_fuzz::sound;
use libpower::gres::GpuModel;
use libpower::job::JobName;
use libpower::profile::{ProfileSet, parse_dps_id};
use libpower::protocol::gpu_filter::GpuStatus;
use libpower::request::parse_pool;
use libpower::slowdown::Slowdown;
use libpower::span::Span;
use libpower::units::{Amount, parse_power};
use slurm::version::SlurmVersion;

fn survives_printing<T: FromStr<Err: Display> + Display + Debug + PartialEq>(text: &str) {
    if let Some(value) = sound(text.parse::<T>()) {
        assert_eq!(value.to_string().parse().ok(), Some(value));
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    survives_printing::<Amount>(text);
    survives_printing::<JobName>(text);
    survives_printing::<ProfileSet>(text);
    survives_printing::<SlurmVersion>(text);
    survives_printing::<Slowdown>(text);
    let capitals = text.to_ascii_uppercase();
    assert_eq!(sound(parse_power(text)), parse_power(&capitals).ok());
    // A lone `M` is refused, since it could mean months.
    if !capitals.trim().ends_with('M') {
        assert_eq!(sound(text.parse::<Span>()), capitals.parse().ok());
    }
    sound(text.parse::<Span>()).map(|span| span.to_string());
    sound(parse_dps_id(text));
    sound(parse_pool(text));
    sound(text.parse::<GpuStatus>());
    sound(values::past_time(text));
    sound(values::future_time(text));
    HookTime::parse(text);
    let model = GpuModel::from_spelling(text);
    assert!(!(model.matches(&model) && model.contradicts(&model)));
});
