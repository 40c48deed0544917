//! `gpupower topology`.

mod floors;
mod init;
mod show;
mod tree;
mod validate;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use api::calls::{ReloadTopology, RemoveTopology, ShowTopology};
use clap::{Args, Subcommand};
use host::config::Config;
use host::topology::DpsFiles;
use libpower::topology::{Concern, SlurmNodes};
use slurm::commands::Slurm;
use slurm::known_nodes::known_nodes;

use crate::display::printable;
use crate::operation::perform;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;

pub use floors::Overload;

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(3);

#[derive(Subcommand)]
pub enum TopologyCommand {
    /// Print a topology file to start from, made of Slurm's GPU nodes
    Init,
    /// Check a topology file, and whether all floors fit in it
    Validate(FileArgs),
    /// Draw the domains and nodes with limit, charge, draw and headroom
    Show(FileArgs),
    /// Have the server read its topology again; a bad one leaves the old in force
    Reload {
        /// Take it even if it drops a node that has reported, or the domain of a cut
        #[arg(long)]
        force: bool,
    },
    /// End the topology's budget and its cuts, once server.topology is out of the config
    Remove,
}

#[derive(Args)]
pub struct FileArgs {
    /// TOML, or DPS's topology JSON [default: server.topology in the config]
    file: Option<PathBuf>,
    /// DPS's entities, if they are kept apart from its topology [default: entities.json beside it]
    entities: Option<PathBuf>,
    /// DPS's device specs, as YAML or JSON [default: devices.yaml beside the topology]
    #[arg(long, value_name = "FILE")]
    devices: Option<PathBuf>,
}

impl FileArgs {
    fn others(&self) -> DpsFiles<'_> {
        DpsFiles {
            other_half: self.entities.as_deref(),
            devices: self.devices.as_deref(),
        }
    }

    fn path(&self, config: Option<&Path>) -> Result<PathBuf, Failure> {
        if let Some(file) = &self.file {
            return Ok(file.clone());
        }
        let config = Config::load(config).map_err(Failure::bad_input)?;
        config.server.topology.ok_or_else(|| {
            Failure::bad_input("no topology: name a file, or set server.topology in the config")
        })
    }
}

/// The GPU floors of the nodes that have reported. A file can be checked without them.
fn reported_floors(config: Option<&Path>) -> HashMap<String, f64> {
    let view = Source::open(config).and_then(|source| source.call(&ShowTopology {}));
    let nodes = view.into_iter().flat_map(|view| view.gpu_floors_w);
    nodes.collect()
}

fn slurm_nodes(config: Option<&Path>) -> Result<SlurmNodes, Failure> {
    let config = Config::load(config).map_err(Failure::bad_input)?;
    known_nodes(&Slurm::new(&config.slurm, SLURM_TIME_LIMIT)).map_err(Failure::bad_input)
}

fn concern_lines(concerns: &[Concern]) -> String {
    let mut text = String::new();
    for concern in concerns {
        text += "warning: ";
        if !concern.nodes.is_empty() {
            text += &format!("{}: ", printable(&concern.nodes));
        }
        text += &format!("{}\n", printable(&concern.whole_message()));
    }
    text
}

pub fn run(command: TopologyCommand, config: Option<&Path>) -> Result<Outcome, Failure> {
    match command {
        TopologyCommand::Init => init::run(config, &slurm_nodes(config)?),
        TopologyCommand::Validate(args) => {
            let floors = reported_floors(config);
            let (path, slurm) = (args.path(config)?, slurm_nodes(config).ok());
            validate::run(&path, args.others(), &floors, slurm.as_ref())
        }
        TopologyCommand::Show(args) => {
            if args.file.is_none() {
                let source = Source::open(config)?;
                if source.has_server() {
                    return Ok(show::view(&source.call(&ShowTopology {})?));
                }
            }
            show::file(&args.path(config)?, args.others())
        }
        TopologyCommand::Reload { force } => {
            let view = Source::open(config)?.call(&ReloadTopology { force })?;
            Ok(show::view(&view))
        }
        TopologyCommand::Remove => perform(&Source::open(config)?, &RemoveTopology {}),
    }
}
