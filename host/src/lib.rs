//! What is read on this machine: the config, the node record, and Slurm's files and commands.

pub mod config;
pub mod dcgm;
pub mod dps;
pub mod input;
pub mod links;
pub mod node_files;
pub mod node_name;
pub mod secret;
pub mod slurm;
pub mod slurm_files;
pub mod system;
pub mod topology;
pub mod trust;
