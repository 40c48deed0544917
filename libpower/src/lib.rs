//! gpupower's decisions. Nothing here reads a file, a clock or a device.

#![forbid(unsafe_code)]

pub mod units;
