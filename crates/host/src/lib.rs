//! gpupower's config, and this machine's own files and accounts.

pub mod config;
pub mod dcgm;
pub mod input;
pub mod links;
#[cfg(feature = "log")]
pub mod log;
pub mod node_files;
pub mod secret;
pub mod system;
pub mod topology;
