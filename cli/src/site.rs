//! Commands for running a site: `mode`, `restore` and `node`.

use api::calls::{ForgetNodes, SetMode};
use clap::{Args, Subcommand, ValueEnum};
use libpower::protocol::operation::{Operation, OperationStatus};
use libpower::protocol::sync::Mode;

use crate::hook;
use crate::operation::{self, perform};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::values::{Hosts, hosts};

#[derive(Clone, Copy, ValueEnum)]
enum ModeName {
    /// Record what would be done, and write nothing
    Observe,
    /// Apply profiles, limits and the budget
    Enforce,
    /// Leave every GPU as it is now
    Pause,
}

#[derive(Args)]
pub struct ModeArgs {
    mode: ModeName,
    /// Only these nodes, such as n[1-4]
    #[arg(short, long, value_name = "HOSTLIST", value_parser = hosts)]
    nodes: Option<Hosts>,
}

pub fn mode(source: &Source, args: ModeArgs) -> Result<Outcome, Failure> {
    let mode = match args.mode {
        ModeName::Observe => Mode::Observe,
        ModeName::Enforce => Mode::Enforce,
        ModeName::Pause => Mode::Pause,
    };
    let nodes = args.nodes.map(|hosts| hosts.0);
    perform(source, &SetMode { mode, nodes })
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct RestoreArgs {
    /// Every node
    #[arg(long)]
    all: bool,
    /// Only these nodes
    #[arg(short, long, value_name = "HOSTLIST", value_parser = hosts)]
    nodes: Option<Hosts>,
}

pub fn restore(source: &Source, args: RestoreArgs) -> Result<Outcome, Failure> {
    let nodes = args.nodes.map(|hosts| hosts.0);
    if source.has_server() {
        eprintln!(
            "gpupower: restored nodes keep no budget until `gpupower mode enforce`. Without the \
             server, run `gpupower-hook restore` on each node"
        );
        let mode = Mode::Restore;
        return perform(source, &SetMode { mode, nodes });
    }
    let mut operation = Operation {
        operation_type: "restore".into(),
        completed: true,
        ..Operation::default()
    };
    for files in source.local_nodes(nodes.as_deref())? {
        let status = restore_here(source, &files.node);
        operation.node_statuses.insert(files.node, status);
    }
    let ok = operation.node_statuses.values().all(|status| status.ok);
    operation.status = OperationStatus {
        ok,
        diag_msg: "restored this machine; there is no server to reach any other".into(),
        is_partial: false,
    };
    Ok(operation::outcome(&operation))
}

fn restore_here(source: &Source, node: &str) -> OperationStatus {
    match hook::command(&hook::program(), &["restore"], &source.config, node).output() {
        Ok(output) if output.status.success() => OperationStatus::ok("as found"),
        Ok(output) => OperationStatus::failed(String::from_utf8_lossy(&output.stderr).trim()),
        Err(error) => OperationStatus::failed(format!("cannot run gpupower-hook: {error}")),
    }
}

#[derive(Subcommand)]
pub enum NodeCommand {
    /// Stop charging nodes that are gone; one that reports again is charged again
    Forget {
        #[arg(value_name = "HOSTLIST", value_parser = hosts)]
        nodes: Hosts,
    },
}

pub fn node(source: &Source, command: NodeCommand) -> Result<Outcome, Failure> {
    let NodeCommand::Forget { nodes } = command;
    perform(source, &ForgetNodes { nodes: nodes.0 })
}
