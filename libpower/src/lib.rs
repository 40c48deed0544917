//! gpupower's decisions. Nothing here reads a file, a clock or a device.

#![forbid(unsafe_code)]

pub mod fit;
pub mod gres;
pub mod hostlist;
pub mod topology;
pub mod units;
pub mod hold;
pub mod inventory;
pub mod job;
pub mod meter;
pub mod node;
pub mod policy;
pub mod profile;
pub mod request;
pub mod run;
pub mod span;
pub mod sync;
pub mod text;
pub mod ledger;
