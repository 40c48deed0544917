//! `gpupower`: commands for admins and users.
//!
//! The public modules are those that the tests, the fuzz targets and the benchmarks use.

#![forbid(unsafe_code)]

mod backup;
mod budget;
mod config;
mod csv_output;
mod display;
mod doctor;
mod domain;
mod events;
pub mod fit;
mod gpus;
mod gres;
mod groups;
mod history;
mod hook;
mod inventory;
mod job;
mod jobs;
mod maintenance;
mod manual;
mod meters;
mod operation;
mod outcome;
mod pools;
mod profiles;
mod report;
mod set;
pub mod simulation;
mod site;
mod source;
mod status;
mod steering;
mod table;
mod topology;
pub mod values;
mod web;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};

use inventory::{assign, gpu, mig};
use outcome::{Failure, Outcome};
use source::Source;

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

#[derive(Subcommand)]
enum Command {
    /// Show what a job used, whether it was slowed, and what each of its GPUs ran at
    Job(job::JobArgs),
    /// List jobs that used GPUs, or that left them idle
    Jobs(jobs::JobsArgs),
    /// Add up GPU-hours, energy and cost, or show what a pilot or a profile has brought
    Report(report::ReportArgs),
    /// Copy the running server's database to a new file on this machine
    Backup(backup::BackupArgs),
    /// List GPUs with their profiles, limits and jobs
    Gpus(gpus::GpusArgs),
    /// Show one GPU, with its partitions and who has them
    Gpu(gpu::GpuArgs),
    /// Give a resource group one free GPU or partition of a node
    Assign(assign::AssignArgs),
    /// Take one GPU or partition back from a resource group
    Unassign(assign::UnassignArgs),
    /// Split GPUs into MIG partitions
    #[command(subcommand)]
    Mig(mig::MigCommand),
    /// List the profiles, and what each does on this cluster's GPUs
    Profiles,
    /// Show what is healthy, throttled, starved, silent or over its limit
    Status,
    /// List who changed what, and when
    Events(events::EventsArgs),
    /// Manage resource groups, as with dpsctl
    #[command(subcommand, visible_alias = "rg")]
    ResourceGroup(groups::GroupCommand),
    /// Set single GPUs' limits within their group's budget
    GpuPolicy(groups::GpuPolicyArgs),
    /// Manage power pools and their bindings to accounts
    #[command(subcommand)]
    Pool(pools::PoolCommand),
    /// Change a running job's profiles or cap, or give nodes a standing setting
    Set(set::SetArgs),
    /// Give a job its own options back, or drop nodes' standing setting
    Unset(set::JobOrNodes),
    /// Hold the whole cluster under one limit, with no file to write
    #[command(subcommand)]
    Budget(budget::BudgetCommand),
    /// Hand nodes to an engineer, with room for their GPUs' maximum
    #[command(subcommand)]
    Maintenance(maintenance::MaintenanceCommand),
    /// Cut a domain's limit, list the cuts, or drop them
    #[command(subcommand)]
    Domain(domain::DomainCommand),
    /// Choose whether gpupower enforces, only observes, or pauses
    Mode(site::ModeArgs),
    /// Turn the steering of watts to busy GPUs on or off, or show it
    Steering(steering::SteeringArgs),
    /// Put GPUs back as they were found, for an incident or an uninstall
    Restore(site::RestoreArgs),
    /// Manage what the server remembers of nodes
    #[command(subcommand)]
    Node(site::NodeCommand),
    /// Fit GPU limits into a topology: a what-if that needs no server
    Fit(fit::FitArgs),
    /// Replay a job history under a power budget, to see what the budget would cost
    Simulate(simulation::SimulateArgs),
    /// Check and show the power topology
    #[command(subcommand)]
    Topology(topology::TopologyCommand),
    /// Check Slurm's GPU configuration
    #[command(subcommand)]
    Gres(gres::GresCommand),
    /// Apply an edited gpupower.toml without a restart
    #[command(subcommand)]
    Config(config::ConfigCommand),
    /// Print what Slurm's files lack for gpupower, as a patch; it changes nothing
    Setup(doctor::setup::SetupArgs),
    /// Check this installation, and say how to fix what is wrong
    Doctor,
    /// Print a one-time link that logs you in to the web page
    Web(web::WebArgs),
    /// Write the man pages, shell completions or the reference
    #[command(hide = true)]
    Manual(manual::ManualArgs),
}

fn run(command: Command, config: Option<&Path>, json: bool) -> Result<Outcome, Failure> {
    match command {
        Command::Job(args) => job::show(&Source::open(config)?, args, json),
        Command::Jobs(args) => jobs::search(&Source::open(config)?, args, json),
        Command::Report(args) => report::run(&Source::open(config)?, args, json),
        Command::Backup(args) => backup::run(&Source::open(config)?, args),
        Command::Gpu(args) => gpu::run(&Source::open(config)?, args),
        Command::Assign(args) => assign::give(&Source::open(config)?, args),
        Command::Unassign(args) => assign::take_back(&Source::open(config)?, args),
        Command::Mig(command) => mig::run(&Source::open(config)?, command, json),
        Command::Web(args) => web::run(&Source::open(config)?, args),
        Command::ResourceGroup(command) => groups::run(&Source::open(config)?, command),
        Command::GpuPolicy(args) => groups::gpu_policy(&Source::open(config)?, args),
        Command::Pool(command) => pools::run(&Source::open(config)?, command),

        Command::Gpus(args) => gpus::run(&Source::open_anyway(config)?, args),
        Command::Profiles => profiles::run(&Source::open_anyway(config)?),
        Command::Config(command) => config::run(&Source::open_anyway(config)?, command),
        Command::Status => status::run(&Source::open_anyway(config)?),
        Command::Events(args) => events::run(&Source::open_anyway(config)?, args),
        Command::Set(args) => set::set(&Source::open_anyway(config)?, args),
        Command::Unset(subject) => set::apply(&Source::open_anyway(config)?, subject, None),
        Command::Domain(command) => domain::run(&Source::open_anyway(config)?, command),
        Command::Budget(command) => budget::run(&Source::open_anyway(config)?, command),
        Command::Maintenance(command) => maintenance::run(&Source::open_anyway(config)?, command),
        Command::Mode(args) => site::mode(&Source::open_anyway(config)?, args),
        Command::Steering(args) => steering::run(&Source::open_anyway(config)?, args),
        Command::Restore(args) => site::restore(&Source::open_anyway(config)?, args),
        Command::Node(command) => site::node(&Source::open_anyway(config)?, command),

        Command::Fit(args) => fit::run(args, json),
        Command::Simulate(args) => simulation::run(args, config),
        Command::Topology(command) => topology::run(command, config),
        Command::Setup(args) => doctor::setup::run(config, args),
        Command::Doctor => doctor::run(config),
        Command::Gres(command) => gres::run(command, config),
        Command::Manual(args) => manual::run(Cli::command(), args),
    }
}

pub fn main() -> ExitCode {
    let Cli { global, command } = Cli::parse();
    let json = global.json || global.output == Some(Format::Json);
    outcome::finish(run(command, global.config.as_deref(), json), json)
}
