//! Who has each GPU and partition, and which nodes cannot give any out.

use libpower::gpu::Gpu;
use libpower::protocol::gpu_filter::{Assignment, GpuStatus, Occupancy};
use libpower::protocol::gpus::has_partition;
use libpower::protocol::obstacle::Obstacle;
use libpower::units::Timestamp;

use crate::Ledger;
use crate::cluster::Cluster;
use crate::groups::{AdminGroup, Partition};
use crate::nodes::{GpuEntry, NodeEntry};

/// A node that has never had an agent only speaks through its jobs, so its silence says nothing.
fn is_down(ledger: &Ledger, node: &NodeEntry, now: Timestamp) -> bool {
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

/// The admin's group that has all of a GPU.
pub fn whole_owner<'a>(
    cluster: &'a Cluster,
    node: &NodeEntry,
    gpu: &Gpu,
) -> Option<&'a AdminGroup> {
    Some(
        cluster
            .groups
            .tenants(node)
            .find(|tenant| tenant.owns(gpu.index))?
            .group,
    )
}

pub fn partition_owner<'a>(
    cluster: &'a Cluster,
    node: &NodeEntry,
    gpu: &Gpu,
    index: usize,
) -> Option<&'a AdminGroup> {
    let partition = Partition {
        gpu: gpu.index,
        index: index as u32,
    };
    let mut tenants = cluster.groups.tenants(node);
    let owner = tenants
        .find(|tenant| tenant.owns(gpu.index) || tenant.member.partitions.contains(&partition));
    Some(owner?.group)
}

pub fn is_partition_taken(cluster: &Cluster, node: &NodeEntry, gpu: &Gpu, index: usize) -> bool {
    let uuid = &gpu.slices[index].uuid;
    let mut allocations = cluster.jobs.on(node.index).allocations();
    partition_owner(cluster, node, gpu, index).is_some()
        || allocations.any(|allocation| has_partition(allocation, gpu, uuid, &node.slurm_order))
}

/// Lists and totals ask this of every GPU, so it allocates no memory.
pub fn occupancy_of(
    ledger: &Ledger,
    node: &NodeEntry,
    gpu: &GpuEntry,
    now: Timestamp,
) -> Occupancy {
    let cluster = &ledger.cluster;
    let jobs = cluster.jobs.on(node.index);
    let info = &gpu.info;
    let taken = (0..info.slices.len()).filter(|at| is_partition_taken(cluster, node, info, *at));
    let partitions_assigned = taken.count() as u32;
    let assignment =
        if jobs.reservation(&info.uuid).is_some() || whole_owner(cluster, node, info).is_some() {
            Assignment::Whole
        } else {
            Assignment::by_jobs(info, partitions_assigned, jobs.allocations())
        };
    Occupancy {
        state: GpuStatus::of(is_down(ledger, node, now), node.is_faulty(gpu), assignment),
        assignment,
        partitions: info.slices.len() as u32,
        partitions_assigned,
    }
}
