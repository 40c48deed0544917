//! Slurm's commands, files, environment and order of devices.

#![forbid(unsafe_code)]

pub mod commands;
pub mod conf;
pub mod device_order;
pub mod environment;
pub mod files;
pub mod gres;
pub mod node_name;
pub mod paste;
pub mod shown_node;
mod slurmd;
pub mod trust;
pub mod version;
