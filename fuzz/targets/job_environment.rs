//! What Slurm tells a hook, as lines of `NAME=value`: job options, the comment and devices.

#![no_main]

#[allow(dead_code)]
#[path = "../../prolog/src/mapping.rs"]
mod mapping;

use libpower::gpu::{Gpu, Inventory, SlurmDevice};
use libpower::request::{JobOption, Request};
use slurm::environment;

const VARIABLES: [&str; 10] = [
    "SPANK_GPUPOWER_PROFILE",
    "SPANK_GPUPOWER_CAP",
    "SPANK_GPUPOWER_STRICT",
    "SPANK_GPUPOWER_POOL",
    "SLURM_JOB_COMMENT",
    "SLURM_JOB_ID",
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_ID",
    "SLURM_JOB_GPUS",
    "CUDA_VISIBLE_DEVICES",
];

libfuzzer_sys::fuzz_target!(|text: &str| {
    let pairs = text
        .split(['\n', '\0'])
        .filter_map(|line| line.split_once('='));
    for name in VARIABLES {
        let value = pairs.clone().find(|(given, _)| *given == name);
        // SAFETY: no other thread reads the environment.
        unsafe { std::env::set_var(name, value.map_or("", |(_, value)| value)) };
    }
    environment::job();
    environment::alias();

    let (request, notices) = environment::request();
    // A notice goes to logs and terminals.
    assert!(
        notices
            .iter()
            .all(|notice| notice.len() < 2000 && !notice.contains(char::is_control))
    );
    let mut passed_on = Request::NONE;
    for option in JobOption::ALL {
        if let Some(text) = request.get(option) {
            passed_on.set(option, &text).expect("its own text");
        }
    }
    assert_eq!(passed_on, request);

    let uuid = "GPU-a".to_owned();
    let device = SlurmDevice {
        gpu_uuid: uuid.clone(),
        slice_uuid: None,
    };
    let inventory = Inventory {
        gpus: vec![Gpu {
            uuid,
            ..Gpu::default()
        }],
        ..Inventory::default()
    };
    let (devices, indices) = (
        environment::devices(),
        environment::indices("SLURM_JOB_GPUS"),
    );
    let (gpus, _) = mapping::job_gpus(
        &devices.names,
        &indices,
        &inventory,
        &Ok(vec![Some(device), None]),
        false,
    );
    assert!(gpus.len() <= devices.names.len().min(1));
});
