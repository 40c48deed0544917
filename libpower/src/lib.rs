//! gpupower's decisions. Nothing here reads a file, a clock or a device.

#![forbid(unsafe_code)]

pub mod fit;
pub mod gres;
pub mod hostlist;
pub mod topology;
pub mod units;
