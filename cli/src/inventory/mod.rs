//! `gpupower gpu`, `assign`, `unassign` and `mig`.

mod assign;
mod gpu;
mod mig;

use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(clap::Subcommand)]
pub enum InventoryCommand {
    /// Show one GPU, with its partitions and who has them
    Gpu(gpu::GpuArgs),
    /// Give a resource group one free GPU or partition of a node
    Assign(assign::AssignArgs),
    /// Take one GPU or partition back from a resource group
    Unassign(assign::UnassignArgs),
    /// Split GPUs into MIG partitions
    #[command(subcommand)]
    Mig(mig::MigCommand),
}

pub fn run(source: &Source, command: InventoryCommand, json: bool) -> Result<Outcome, Failure> {
    match command {
        InventoryCommand::Gpu(args) => gpu::run(source, args),
        InventoryCommand::Assign(args) => assign::give(source, args),
        InventoryCommand::Unassign(args) => assign::take_back(source, args),
        InventoryCommand::Mig(command) => mig::run(source, command, json),
    }
}
