//! `gpupower-hook`: Slurm's four hooks, and the node agent. The only program that calls NVML.

mod agent;
mod changes;
mod closing;
mod converge;
mod dps;
mod exchange;
mod guard;
mod handover;
mod hidden;
mod hooks;
mod mapping;
mod measure;
mod mig;
mod new_allocation;
mod node;
mod nvml;
mod outcome;
mod probe;
mod restore;
mod submission;
mod task;
mod watchdog;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{OsStringValueParser, TypedValueParser};
use clap::{CommandFactory, Parser, ValueEnum};
use host::config::Config;
use tracing::error;

use outcome::Status;

/// With no command it is the Slurm hook that SLURM_SCRIPT_CONTEXT names.
#[derive(Default, Parser)]
#[command(version, args_override_self = true)]
struct HookArguments {
    command: Option<HookCommand>,
    /// The config file [default: $GPUPOWER_CONF, else /etc/gpupower/gpupower.toml]
    #[arg(long, value_name = "FILE", allow_hyphen_values = true)]
    // The default parser refuses an empty path, which a wrapper script may pass.
    #[arg(value_parser = OsStringValueParser::new().map(PathBuf::from))]
    config: Option<PathBuf>,
    /// This node's name in Slurm
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    node: Option<String>,
    /// Have probe or measure print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    measure: measure::MeasureOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum HookCommand {
    /// Do the hooks' work, follow the server's changes and report telemetry
    Agent,
    /// Print what NVML says about this node, and change nothing
    Probe,
    /// Time the driver and watch one GPU. Only with --write does it set anything
    Measure,
    /// Put this node's GPUs back as they were found, without the server
    Restore,
    /// Make this node's MIG partitions again, as before slurmd starts
    RestoreMig,
    /// Delete the DPS groups whose jobs are gone
    DpsCleanup,
    #[value(hide = true)]
    Step,
    #[value(hide = true)]
    Check,
    #[value(hide = true)]
    Requeue,
    #[value(hide = true)]
    Close,
    #[value(hide = true)]
    CheckNames,
    #[value(hide = true)]
    YieldClocks,
}

fn main() -> ExitCode {
    host::log::init("gpupower-hook");
    ExitCode::from(run() as u8)
}

fn run() -> Status {
    let context = std::env::var("SLURM_SCRIPT_CONTEXT").ok();
    // Slurm gives a hook no arguments, so no job waits for the parser.
    let parsed = if std::env::args_os().len() > 1 {
        HookArguments::try_parse()
    } else {
        Ok(HookArguments::default())
    };
    let arguments = match parsed {
        Ok(arguments) => arguments,
        Err(help) if !help.use_stderr() => return outcome::print(help.to_string().trim_end()),
        Err(error) => {
            let text = error.to_string();
            error!("{}", text.trim_start_matches("error: ").trim_end());
            // Any other status from a hook drains the node.
            return context.map_or(Status::BadInput, |_| Status::Done);
        }
    };

    match (arguments.command, context) {
        (Some(command), _) => run_command(command, arguments),
        (None, Some(context)) => hooks::run(&context, arguments.config.as_deref()),
        (None, None) => {
            eprint!("{}", HookArguments::command().render_long_help());
            Status::BadInput
        }
    }
}

fn run_command(command: HookCommand, arguments: HookArguments) -> Status {
    let mut config = Config::load(arguments.config.as_deref());
    // Jobs and emergencies depend on every other command, so a broken config must not stop those.
    if !matches!(command, HookCommand::Probe | HookCommand::Measure) {
        config = config.or_else(Config::last_good);
    }
    let Ok(config) = config.inspect_err(|error| error!("{error}")) else {
        return Status::BadInput;
    };
    host::log::set_level(config.log.level);
    outcome::log_broken_config(&config);
    let result = match command {
        HookCommand::Agent => agent::run(config, arguments.node),
        HookCommand::Probe => probe::run(config, arguments.node, arguments.json),
        HookCommand::Measure => {
            measure::run(config, arguments.node, arguments.measure, arguments.json)
        }
        HookCommand::Restore => restore::run(config, arguments.node),
        HookCommand::RestoreMig => mig::restore_once(config, arguments.node),
        HookCommand::DpsCleanup => dps::cleanup(&config),
        HookCommand::Step => hooks::step(config),
        HookCommand::Check => hooks::check(config),
        HookCommand::Requeue => hooks::requeue(&config),
        HookCommand::Close => closing::run(config),
        HookCommand::YieldClocks => hooks::yield_clocks(config),
        HookCommand::CheckNames => Ok(submission::check_names(&config)),
    };
    result.unwrap_or_else(|error| {
        error!("{error}");
        Status::Faulted
    })
}
