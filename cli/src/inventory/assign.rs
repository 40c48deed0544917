//! `gpupower assign` and `gpupower unassign`.

use api::calls::inventory::{AssignGpu, UnassignGpu};
use clap::Args;
use libpower::protocol::groups::{Assigned, AssignmentRequest};
use libpower::protocol::operation::Operation;
use libpower::units::GpuIndex;
use serde::Serialize;

use crate::operation::{describe, wait_for};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(Args)]
pub struct AssignArgs {
    /// The node that has the GPU
    #[arg(short, long)]
    node: String,
    #[command(flatten)]
    part: PartArgs,
}

#[derive(Args)]
pub struct UnassignArgs {
    /// The node that has the GPU [default: the group's only node]
    #[arg(short, long)]
    node: Option<String>,
    #[command(flatten)]
    part: PartArgs,
}

#[derive(Args)]
struct PartArgs {
    /// The group, as made by `gpupower resource-group create`
    #[arg(short = 'g', long, value_name = "GROUP")]
    resource_group: String,
    /// One MIG partition, not a whole GPU
    #[arg(long)]
    partition: bool,
    /// The GPU with this index [default: chosen automatically]
    #[arg(long, value_name = "INDEX")]
    gpu: Option<u32>,
    /// The partition with this index, as `gpupower gpu` shows it [default: chosen automatically]
    #[arg(long, value_name = "INDEX")]
    partition_index: Option<u32>,
}

impl PartArgs {
    fn on(self, node: Option<String>) -> AssignmentRequest {
        AssignmentRequest {
            group: self.resource_group,
            node,
            partition: self.partition,
            gpu: self.gpu.map(GpuIndex),
            partition_index: self.partition_index,
        }
    }
}

#[derive(Serialize)]
struct AssignOutput<'a> {
    group: &'a str,
    node: &'a str,
    index: GpuIndex,
    partition_index: Option<u32>,
    uuid: Option<&'a str>,
    #[serde(flatten)]
    operation: &'a Operation,
}

pub fn give(source: &Source, args: AssignArgs) -> Result<Outcome, Failure> {
    let share = args.part.on(Some(args.node));
    conclude(source, source.call(&AssignGpu { share })?)
}

pub fn take_back(source: &Source, args: UnassignArgs) -> Result<Outcome, Failure> {
    let share = args.part.on(args.node);
    conclude(source, source.call(&UnassignGpu { share })?)
}

fn conclude(source: &Source, assigned: Assigned) -> Result<Outcome, Failure> {
    let operation = wait_for(source, assigned.operation)?;
    let answer = AssignOutput {
        group: &assigned.group,
        node: &assigned.node,
        index: assigned.index,
        partition_index: assigned.partition_index,
        uuid: assigned.uuid.as_deref(),
        operation: &operation,
    };
    let uuid = answer.uuid.map(|uuid| format!("UUID: {uuid}\n"));
    let text = describe(&operation) + &uuid.unwrap_or_default();
    Ok(Outcome::new(&answer, text).with_faults(!operation.status.ok))
}
