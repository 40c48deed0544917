//! `gpupower topology`.

mod floors;
mod show;
mod tree;
mod validate;

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use host::config::Config;

pub use floors::Overload;

use crate::outcome::{Failure, Outcome};

#[derive(Subcommand)]
pub enum TopologyCommand {
    /// Check a topology file, and whether all floors fit in it
    Validate(FileArgs),
    /// Draw the domains and nodes with limit, charge, draw and headroom
    Show(FileArgs),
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

pub fn run(command: TopologyCommand, config: Option<&Path>) -> Result<Outcome, Failure> {
    match command {
        TopologyCommand::Validate(args) => {
            validate::run(&args.path(config)?, args.devices.as_deref(), |_| None)
        }
        TopologyCommand::Show(args) => show::file(&args.path(config)?, args.devices.as_deref()),
    }
}
