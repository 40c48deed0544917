//! `gpupower`: commands for admins and users.

#![forbid(unsafe_code)]

mod backup;
mod display;
mod doctor;
mod fit;
mod gpus;
mod gres;
mod groups;
mod inventory;
mod jobs;
mod manual;
mod operation;
mod outcome;
mod pools;
mod profiles;
mod report;
mod set;
mod simulate;
mod site;
mod source;
mod status;
mod steering;
mod table;
mod topology;
mod values;
mod web;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};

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
    /// Show what a job asked for and what each of its GPUs ran at
    Job(jobs::JobArgs),
    /// List jobs that used GPUs
    Jobs(jobs::JobsArgs),
    /// Add up GPU-hours and energy by account, user, pool, profile or node
    Report(report::ReportArgs),
    /// Copy the running server's database to a new file on this machine
    Backup(backup::BackupArgs),
    /// List GPUs with their profiles, limits and jobs
    Gpus(gpus::GpusArgs),
    #[command(flatten)]
    Inventory(inventory::Command),
    /// List the profiles, and what each does on this cluster's GPUs
    Profiles,
    /// Show what is healthy, throttled, starved, silent or over its limit
    Status,
    /// List who changed what, and when
    Events(site::EventsArgs),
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
    Unset(set::Subject),
    /// Cut a domain's limit, or end the cut
    #[command(subcommand)]
    Domain(site::DomainCommand),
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
    Simulate(simulate::SimulateArgs),
    /// Check and show the power topology
    #[command(subcommand)]
    Topology(topology::TopologyCommand),
    /// Check Slurm's GPU configuration
    #[command(subcommand)]
    Gres(gres::Command),
    /// Check this installation, and say how to fix what is wrong
    Doctor,
    /// Print a one-time link that logs you in to the web page
    Web(web::WebArgs),
    /// Write the man pages, shell completions or the reference
    #[command(hide = true)]
    Manual(manual::ManualArgs),
}

fn run(Cli { global, command }: Cli) -> Result<Outcome, outcome::Failure> {
    let source = || source::Source::open(global.config.as_deref());
    let urgent_source = || source::Source::open_anyway(global.config.as_deref());
    match command {
        Command::Job(args) => jobs::show(&source()?, args),
        Command::Jobs(args) => jobs::search(&source()?, args),
        Command::Report(args) => report::run(&source()?, args, global.wants_json()),
        Command::Backup(args) => backup::run(&source()?, args),
        Command::Gpus(args) => gpus::run(&urgent_source()?, args),
        Command::Inventory(command) => inventory::run(&source()?, command, global.wants_json()),
        Command::Web(args) => web::run(&source()?, args),
        Command::Manual(args) => manual::run(Cli::command(), args),
        Command::Profiles => profiles::run(&source()?),
        Command::Status => status::run(&urgent_source()?),
        Command::Events(args) => site::events(&urgent_source()?, args),
        Command::ResourceGroup(command) => groups::run(&source()?, command),
        Command::GpuPolicy(args) => groups::gpu_policy(&source()?, args),
        Command::Pool(command) => pools::run(&source()?, command),
        Command::Set(args) => set::set(&urgent_source()?, args),
        Command::Unset(subject) => set::unset(&urgent_source()?, subject),
        Command::Domain(command) => site::domain(&urgent_source()?, command),
        Command::Mode(args) => site::mode(&urgent_source()?, args),
        Command::Steering(args) => steering::run(&urgent_source()?, args),
        Command::Restore(args) => site::restore(&urgent_source()?, args),
        Command::Node(command) => site::node(&urgent_source()?, command),
        Command::Fit(args) => fit::run(args, global.wants_json()),
        Command::Simulate(args) => simulate::run(args),
        Command::Topology(command) => topology::run(command, global.config.as_deref()),
        Command::Doctor => doctor::run(global.config.as_deref()),
        Command::Gres(command) => gres::run(command, global.config.as_deref()),
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let json = cli.global.wants_json();
    outcome::finish(run(cli), json)
}
