//! The types that the programs send each other. `api::calls` says which call carries which.

pub mod admission;
pub mod config;
pub mod entity;
pub mod gpu_details;
pub mod gpu_filter;
pub mod gpus;
pub mod groups;
pub mod maintenance;
pub mod meter;
pub mod mig;
pub mod obstacle;
pub mod operation;
pub mod settings;
pub mod status;
pub mod sync;
