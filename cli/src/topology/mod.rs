//! `gpupower topology`.

mod floors;
mod show;
mod tree;
mod validate;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use api::calls::{ReloadTopology, ShowTopology};
use clap::{Args, Subcommand};
use host::config::Config;

use crate::outcome::{Failure, Outcome};
use crate::source::Source;

pub use floors::Overload;

#[derive(Subcommand)]
pub enum TopologyCommand {
    /// Check a topology file, and whether all floors fit in it
    Validate(FileArgs),
    /// Draw the domains and nodes with limit, charge, draw and headroom
    Show(FileArgs),
    /// Have the server read its topology again; a bad one leaves the old in force
    Reload,
}

#[derive(Args)]
pub struct FileArgs {
    /// TOML, or DPS's topology JSON [default: server.topology in the config]
    file: Option<PathBuf>,
    /// DPS's device specs, as YAML or JSON [default: devices.yaml beside the topology]
    #[arg(long, value_name = "FILE")]
    devices: Option<PathBuf>,
}

impl FileArgs {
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

pub fn run(command: TopologyCommand, config: Option<&Path>) -> Result<Outcome, Failure> {
    match command {
        TopologyCommand::Validate(args) => {
            let floors = reported_floors(config);
            validate::run(&args.path(config)?, args.devices.as_deref(), &floors)
        }
        TopologyCommand::Show(args) => {
            if args.file.is_none() {
                let source = Source::open(config)?;
                if source.has_server() {
                    return Ok(show::view(&source.call(&ShowTopology {})?));
                }
            }
            show::file(&args.path(config)?, args.devices.as_deref())
        }
        TopologyCommand::Reload => Ok(show::view(&Source::open(config)?.call(&ReloadTopology {})?)),
    }
}
