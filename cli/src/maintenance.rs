//! `gpupower maintenance`: hands nodes to an engineer, and takes them back.

use api::calls::{EndMaintenance, StartMaintenance};
use clap::{Args, Subcommand};
use libpower::protocol::maintenance::MaintenanceView;
use libpower::span::Span;

use crate::display::local_time;
use crate::operation::perform;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::values::{Hosts, hosts};

#[derive(Subcommand)]
pub enum MaintenanceCommand {
    /// Make room for the nodes' GPUs at their maximum, put them back as found, and let go of NVML
    Start {
        #[command(flatten)]
        nodes: Nodes,
        /// How long it lasts from now, such as 2h [default: until `maintenance end`]
        #[arg(long = "for", value_name = "LENGTH")]
        length: Option<Span>,
        /// Change nothing, and show who would lose how much
        #[arg(long)]
        dry_run: bool,
    },
    /// Take the nodes back, and give the others their watts again
    End(Nodes),
}

#[derive(Args)]
pub struct Nodes {
    /// The nodes, such as n[1-4]
    #[arg(short, long, value_name = "HOSTLIST", value_parser = hosts)]
    nodes: Hosts,
}

pub fn run(source: &Source, command: MaintenanceCommand) -> Result<Outcome, Failure> {
    match command {
        MaintenanceCommand::Start {
            nodes,
            length,
            dry_run,
        } => {
            let call = StartMaintenance {
                nodes: nodes.nodes.0,
                length_ms: length.map(|length| length.0.as_millis() as u64),
                dry_run,
            };
            perform(source, &call)
        }
        MaintenanceCommand::End(Nodes { nodes }) => {
            perform(source, &EndMaintenance { nodes: nodes.0 })
        }
    }
}

/// The stage, who asked for it, and its times.
pub fn describe(view: &MaintenanceView) -> String {
    let (message, who, since) = (&view.message, &view.who, local_time(view.since_ms));
    let until = view.until_ms.map_or("it is ended".to_owned(), local_time);
    format!("{message} (by {who}, from {since} until {until})")
}

/// One line of `gpupower status`.
pub fn status_line(view: &MaintenanceView) -> String {
    format!("{}: {}", view.nodes, describe(view))
}
