//! Reads topology files: gpupower's TOML, and DPS's JSON as it is.

mod devices;
mod dps;
mod draft;
mod native;
mod reader;
mod tree;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use libpower::topology::Topology;
use serde::Serialize;

use devices::DeviceSpecs;
use reader::Reader;
use tree::Syntax;

pub use devices::GpuSpec;

/// Something wrong or doubtful at one place in a file.
#[derive(Clone, Debug, PartialEq, Serialize, thiserror::Error)]
#[error("{file}:{line}: {message}")]
pub struct TopologyFinding {
    pub file: String,
    pub line: usize,
    pub message: String,
}

impl TopologyFinding {
    fn new(file: &Path, line: usize, message: impl Display) -> TopologyFinding {
        TopologyFinding {
            file: file.display().to_string(),
            line,
            message: message.to_string(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum TopologyError {
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    /// The file is not TOML, JSON or YAML at all.
    #[error("{0}")]
    Syntax(TopologyFinding),
    /// Every fault that was found; never empty.
    #[error("{}", .0.iter().map(TopologyFinding::to_string).collect::<Vec<_>>().join("\n"))]
    Faults(Vec<TopologyFinding>),
}

/// All that a topology file tells.
#[derive(Debug)]
pub struct TopologyFile {
    pub topology: Topology,
    /// By node: its GPUs, where DPS's device specs describe them.
    pub gpus: Vec<Option<GpuSpec>>,
    /// The nodes that are given no base load, by themselves or by a domain above them.
    pub without_base_load: Vec<String>,
    pub warnings: Vec<TopologyFinding>,
}

pub fn load(path: &Path) -> Result<Topology, TopologyError> {
    Ok(read(path, None)?.topology)
}

/// `devices` names DPS's device specs. The default is a `devices.yaml`, `.yml` or `.json` beside the file.
pub fn read(path: &Path, devices: Option<&Path>) -> Result<TopologyFile, TopologyError> {
    let (root, syntax) = tree::read(path, Syntax::Toml)?;
    let mut reader = Reader::new(path);
    let draft = if syntax == Syntax::Toml {
        native::draft(&mut reader, &root)
    } else {
        let beside = DeviceSpecs::beside(path);
        let devices = match devices.or(beside.as_deref()) {
            Some(file) => DeviceSpecs::read(file, &mut reader)?,
            None => DeviceSpecs::default(),
        };
        dps::draft(&mut reader, &root, &devices)
    };
    draft.finish(reader)
}
