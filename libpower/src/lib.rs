//! gpupower's decisions. Nothing here reads a file, a clock or a device.

#![forbid(unsafe_code)]

pub mod converge;
pub mod dps;
pub mod fit;
pub mod gres;
pub mod hold;
pub mod hostlist;
pub mod inventory;
pub mod job;
pub mod ledger;
pub mod meter;
pub mod mig;
pub mod node;
pub mod pace;
pub mod policy;
pub mod pool;
pub mod profile;
pub mod request;
pub mod run;
pub mod simulation;
pub mod span;
pub mod steering;
pub mod sync;
pub mod text;
pub mod topology;
pub mod units;
pub mod usage;
pub mod wish;
