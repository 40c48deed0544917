//! What every program of gpupower shares. Nothing here reads a file, a clock or a device.

#![forbid(unsafe_code)]

pub mod accounts;
pub mod allocation;
pub mod clock;
pub mod converge;
pub mod counters;
pub mod dps;
pub mod effective;
pub mod fit;
pub mod gpu;
pub mod gres;
pub mod hostlist;
pub mod job;
pub mod node;
pub mod policy;
pub mod pool;
pub mod privacy;
pub mod profile;
pub mod protocol;
pub mod report;
pub mod request;
pub mod rules;
pub mod run;
pub mod saving;
#[cfg(feature = "schema")]
mod schema;
pub mod searches;
pub mod slowdown;
pub mod span;
pub mod steering;
pub mod tariff;
pub mod text;
pub mod topology;
pub mod units;
pub mod usage;
