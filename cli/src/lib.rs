//! The simulator's model, which `gpupower simulate` shares with the steering benchmark.

#![forbid(unsafe_code)]

pub mod simulation;
