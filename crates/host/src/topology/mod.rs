//! Reads topology files: gpupower's TOML, and DPS's JSON as it is.

mod devices;
mod dps;
mod draft;
mod findings;
mod native;
mod reader;
mod tree;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use libpower::topology::Topology;
use serde::Serialize;

use devices::DeviceSpecs;
use reader::{Reader, SECOND_FILE};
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
    /// The first hundred faults, and then one that counts the rest; never empty.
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

/// The files that go with DPS's topology. Each is sought beside it unless it is named.
#[derive(Clone, Copy, Debug, Default)]
pub struct DpsFiles<'a> {
    /// Its entities, or the relations between them.
    pub other_half: Option<&'a Path>,
    pub devices: Option<&'a Path>,
}

pub fn load(path: &Path) -> Result<Topology, TopologyError> {
    Ok(read(path, DpsFiles::default())?.topology)
}

pub fn read(path: &Path, others: DpsFiles) -> Result<TopologyFile, TopologyError> {
    let (root, syntax) = tree::read(path, Syntax::Toml)?;
    let mut reader = Reader::new(path);
    let draft = if syntax == Syntax::Toml {
        if let Some(second) = others.other_half {
            reader.fault(
                1,
                format!(
                    "a TOML topology is one file, so {} cannot go with it",
                    second.display()
                ),
            );
        }
        native::draft(&mut reader, &root)
    } else {
        let beside = DeviceSpecs::beside(path);
        let devices = match others.devices.or(beside.as_deref()) {
            Some(file) => DeviceSpecs::read(file, &mut reader)?,
            None => DeviceSpecs::default(),
        };
        let other_half = others
            .other_half
            .map(Path::to_owned)
            .or_else(|| dps::other_half(path, &root));
        let mut roots = vec![root];
        if let Some(file) = other_half {
            let (mut second, _) = tree::read(&file, Syntax::Json)?;
            second.shift_lines(SECOND_FILE);
            roots.push(second);
            reader.second_file = file;
        }
        dps::draft(&mut reader, &roots, &devices)
    };
    draft.finish(reader)
}
