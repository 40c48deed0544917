//! `gpupower`: commands for admins and users.

#![forbid(unsafe_code)]

mod fit;
mod outcome;
mod table;
mod topology;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand, ValueEnum};

use outcome::Outcome;

/// GPU power profiles, limits and budgets for Slurm clusters.
#[derive(Parser)]
#[command(name = "gpupower", version)]
struct Cli {
    #[command(flatten)]
    global: Global,
    #[command(subcommand)]
    command: Command,
}

/// The options that every command takes.
#[derive(Args)]
struct Global {
    /// The config file [default: $GPUPOWER_CONF, else /etc/gpupower/gpupower.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    /// The output format; `-o json` is the same as --json
    #[arg(short, long, global = true, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Global {
    fn wants_json(&self) -> bool {
        self.json || self.output == Some(Format::Json)
    }
}

#[derive(Subcommand)]
enum Command {
    /// Fit GPU limits into a topology: a what-if that needs no server
    Fit(fit::FitArgs),
    /// Check and show the power topology
    #[command(subcommand)]
    Topology(topology::TopologyCommand),
}

fn run(Cli { global, command }: Cli) -> Result<Outcome, outcome::Failure> {
    match command {
        Command::Fit(args) => fit::run(args, global.wants_json()),
        Command::Topology(command) => topology::run(command, global.config.as_deref()),
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let json = cli.global.wants_json();
    outcome::finish(run(cli), json)
}
