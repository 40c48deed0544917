//! `gpupower-hook`: Slurm's four hooks, and the node agent. The only program that calls NVML.

mod agent;
mod changes;
mod converge;
mod dps;
mod exchange;
mod guard;
mod handover;
mod hidden;
mod hooks;
mod log;
mod mapping;
mod mig;
mod new_allocation;
mod node;
mod nvml;
mod probe;
mod restore;
mod status;
mod task;
mod watchdog;

use std::path::PathBuf;
use std::process::ExitCode;

use host::config::Config;
use libpower::text::quote;

use status::Status;

const USAGE: &str = "\
Usage: gpupower-hook [COMMAND] [--config FILE] [--node NAME]

With no command it is the Slurm hook that SLURM_SCRIPT_CONTEXT names.

Commands:
  agent        Do the hooks' work, follow the server's changes and report telemetry
  probe        Print what NVML says about this node, and change nothing [--json]
  restore      Put this node's GPUs back as they were found, without the server
  restore-mig  Make this node's MIG partitions again, as before slurmd starts
  dps-cleanup  Delete the DPS groups whose jobs are gone";

/// Why a command could not do its work.
#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error(transparent)]
    Files(#[from] host::node_files::FileError),
    #[error(transparent)]
    Server(#[from] api::client::ClientError),
    #[error("{0}")]
    Incomplete(String),
}

#[derive(Default)]
struct Arguments {
    command: Option<String>,
    config: Option<PathBuf>,
    node: Option<String>,
    json: bool,
}

fn parse(mut words: impl Iterator<Item = String>) -> Result<Arguments, String> {
    let mut arguments = Arguments::default();
    while let Some(word) = words.next() {
        let (name, attached) = word
            .split_once('=')
            .map_or((&*word, None), |(name, value)| {
                (name, Some(value.to_owned()))
            });
        let value = || {
            attached
                .or_else(|| words.next())
                .ok_or_else(|| format!("{name} needs a value"))
        };
        match name {
            "--config" => arguments.config = Some(value()?.into()),
            "--node" => arguments.node = Some(value()?),
            "--json" => arguments.json = true,
            "-h" | "--help" | "-V" | "--version" => arguments.command = Some(word),
            "agent" | "probe" | "restore" | "restore-mig" | "dps-cleanup" | "step" | "check"
                if arguments.command.is_none() =>
            {
                arguments.command = Some(word)
            }
            _ => return Err(format!("unknown argument {}", quote(&word))),
        }
    }
    Ok(arguments)
}

fn main() -> ExitCode {
    ExitCode::from(run() as u8)
}

fn run() -> Status {
    let arguments = parse(
        std::env::args_os()
            .skip(1)
            .map(|word| word.to_string_lossy().into_owned()),
    );
    let context = std::env::var("SLURM_SCRIPT_CONTEXT").ok();
    match (arguments, context) {
        (
            Ok(Arguments {
                command: None,
                config,
                ..
            }),
            Some(context),
        ) => hooks::run(&context, config.as_deref()),
        (Ok(arguments), _) => run_command(arguments),
        (Err(error), context) => {
            log::problem(format_args!("{error}; see gpupower-hook --help"));
            // Any other status from a hook drains the node.
            context.map_or(Status::BadInput, |_| Status::Done)
        }
    }
}

fn run_command(arguments: Arguments) -> Status {
    let command = match arguments.command.as_deref() {
        Some("-h" | "--help") => return probe::print(USAGE),
        Some("-V" | "--version") => {
            return probe::print(concat!("gpupower-hook ", env!("CARGO_PKG_VERSION")));
        }
        Some(command) => command,
        None => {
            eprintln!("{USAGE}");
            return Status::BadInput;
        }
    };
    let mut config = Config::load(arguments.config.as_deref());
    // Jobs and emergencies depend on every command but this one.
    if command != "probe" {
        config = config.or_else(Config::last_good);
    }
    let config = match config {
        Ok(config) => config,
        Err(error) => {
            log::problem(error);
            return Status::BadInput;
        }
    };
    log::broken_config(&config);
    let name = || {
        arguments
            .node
            .clone()
            .unwrap_or_else(|| node::own_name(&config))
    };
    let result = match command {
        "agent" => agent::run(config, arguments.node),
        "step" => hooks::step(&config),
        "check" => hooks::check(&config),
        "restore-mig" => mig::restore_once(&config, &name()),
        "dps-cleanup" => dps::cleanup(&config),
        "probe" => probe::run(&config, &name(), arguments.json),
        _ => restore::run(&config, &name()),
    };
    result.unwrap_or_else(|error| {
        log::problem(error);
        Status::Faulted
    })
}
