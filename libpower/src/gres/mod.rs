//! Slurm's GPU configuration: what it means, and what is wrong with it.

pub mod check;
pub mod config;
mod detected;
mod device_files;
pub mod document;
pub mod evidence;
mod lines;
mod merge;
mod model;
mod order;
pub mod patch;
mod physical;
pub mod spec;
pub mod syntax;
mod version;

pub use detected::{DetectedGpu, DetectedSlice};
pub use device_files::is_driver_file;
pub use lines::{ConfLines, conf_lines};
pub use model::GpuModel;
pub use order::{NodeGpuConfig, OrderError, SlurmDevice, Slurmd};
pub use version::{SlurmVersion, VersionError};
