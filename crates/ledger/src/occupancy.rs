//! Whether each GPU is given out, and which nodes cannot give any out.

use libpower::protocol::gpu_filter::{Assignment, GpuStatus, Occupancy};
use libpower::protocol::obstacle::Obstacle;
use libpower::units::Timestamp;

use crate::Ledger;
use crate::gpu_ref::GpuRef;
use crate::nodes::NodeEntry;

/// A node that has never had an agent only speaks through its jobs, so its silence says nothing.
pub fn is_down(ledger: &Ledger, node: &NodeEntry, now: Timestamp) -> bool {
    node.absent
        || node.has_agent
            && !ledger.gate.is_warming_up()
            && !ledger.cluster.agent_is_alive(node, now)
}

/// What is wrong with a node, as a list of GPUs should tell it.
pub fn trouble_of(ledger: &Ledger, node: &NodeEntry, now: Timestamp) -> Option<Obstacle> {
    if node.absent {
        Some(Obstacle::PoweredDown)
    } else if is_down(ledger, node, now) || node.last_report.is_none() {
        Some(Obstacle::Silent)
    } else if node.gpus.is_empty() {
        Some(Obstacle::NoGpus(node.problem.clone()))
    } else {
        None
    }
}

/// What keeps a node from taking a change, which needs its agent and a driver that answers.
pub fn obstacle_of(ledger: &Ledger, node: &NodeEntry, now: Timestamp) -> Option<Obstacle> {
    if let Some(trouble) = trouble_of(ledger, node, now) {
        Some(trouble)
    } else if !ledger.cluster.agent_is_alive(node, now) {
        Some(Obstacle::Silent)
    } else if node.gpus.iter().all(|gpu| gpu.state.reading.is_none()) {
        Some(Obstacle::NoGpus(node.problem.clone()))
    } else {
        None
    }
}

/// Lists and totals ask this of every GPU, so it allocates no memory.
pub fn occupancy_of(ledger: &Ledger, gpu: GpuRef, now: Timestamp) -> Occupancy {
    let GpuRef { node, entry, .. } = gpu;
    let partitions = entry.info.slices.len() as u32;
    let taken = (0..partitions).filter(|index| gpu.is_partition_taken(*index));
    let partitions_assigned = taken.count() as u32;
    let assignment = if gpu.reserved_for().is_some() || gpu.whole_owner().is_some() {
        Assignment::Whole
    } else {
        Assignment::by_jobs(&entry.info, partitions_assigned, gpu.allocations())
    };
    Occupancy {
        state: GpuStatus::of(
            is_down(ledger, node, now),
            node.is_faulty(entry),
            assignment,
        ),
        assignment,
        partitions,
        partitions_assigned,
    }
}
