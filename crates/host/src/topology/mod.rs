//! Reads topology files: gpupower's TOML, and DPS's JSON as it is.

mod devices;
mod dps;
mod draft;
mod native;
mod reader;
mod tree;

use std::fmt;
use std::path::{Path, PathBuf};

use libpower::topology::Topology;
use serde::Serialize;

use devices::DeviceSpecs;
use reader::Reader;
use tree::Syntax;

pub use devices::GpuSpec;

/// Something wrong or doubtful at one place in a file.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TopologyFinding {
    pub file: String,
    pub line: usize,
    pub message: String,
}

impl fmt::Display for TopologyFinding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: {}", self.file, self.line, self.message)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum TopologyError {
    #[error("cannot read {}: {source}", path.display())]
    Unreadable {
        path: PathBuf,
        source: std::io::Error,
    },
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
        let devices = match devices
            .map(Path::to_owned)
            .or_else(|| DeviceSpecs::beside(path))
        {
            Some(file) => DeviceSpecs::read(&file, &mut reader)?,
            None => DeviceSpecs::default(),
        };
        dps::draft(&mut reader, &root, &devices)
    };
    draft.finish(reader)
}
