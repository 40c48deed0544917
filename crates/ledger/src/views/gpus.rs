//! Nodes and their GPUs.

use libpower::allocation::Cause;
use libpower::gpu::Inventory;
use libpower::protocol::gpus::{GpuView, NodeView, Surroundings};
use libpower::units::Timestamp;

use crate::cluster::Cluster;
use crate::gpu_ref::{GpuRef, all_gpus, gpus_of};
use crate::nodes::NodeEntry;
use crate::occupancy::occupancy_of;
use crate::{Ledger, Result};

/// The GPUs of the named nodes, or of all.
pub fn gpus(ledger: &Ledger, names: Option<&[String]>, now: Timestamp) -> Result<Vec<GpuView>> {
    let nodes = ledger.cluster.nodes.select(names)?.into_iter();
    let gpus = nodes.flat_map(|node| gpus_of(ledger, node));
    Ok(gpus.map(|gpu| gpu_view(ledger, gpu, now)).collect())
}

pub fn nodes(ledger: &Ledger, names: Option<&[String]>, now: Timestamp) -> Result<Vec<NodeView>> {
    let nodes = ledger.cluster.nodes.select(names)?.into_iter();
    Ok(nodes
        .map(|node| node_view(&ledger.cluster, node, now))
        .collect())
}

/// The known ones among the named nodes, or all, in natural order.
pub fn selected_nodes(ledger: &Ledger, names: Option<&[String]>) -> Result<Vec<String>> {
    let nodes = ledger.cluster.nodes.select(names)?.into_iter();
    Ok(nodes.map(|node| node.name.clone()).collect())
}

/// How many GPUs the nodes have, without those that are powered down or forgotten.
pub fn installed_gpus(ledger: &Ledger) -> u32 {
    let present = ledger.cluster.nodes.present();
    present.map(|node| node.gpus.len() as u32).sum()
}

/// Whether any GPU's energy is a part of its Grace module's.
pub fn counts_modules(ledger: &Ledger) -> bool {
    all_gpus(ledger)
        .filter_map(|gpu| gpu.entry.info.module)
        .any(|module| module.has_the_counter)
}

pub fn gpu_view(ledger: &Ledger, gpu: GpuRef, now: Timestamp) -> GpuView {
    let cluster = &ledger.cluster;
    let GpuRef { node, entry, .. } = gpu;
    let surroundings = Surroundings {
        node: &node.name,
        allocations: gpu.allocations().collect(),
        slurm_order: &node.slurm_order,
        mig_inventory: node.mig_info_of(entry),
    };
    let mut view = surroundings.view(&entry.info, &entry.state);
    for partition in &mut view.partitions {
        let owner = gpu.partition_owner(partition.index);
        partition.group = owner.map(|group| group.name.clone());
        partition.assigned |= partition.group.is_some();
    }
    let occupancy = occupancy_of(ledger, gpu, now);
    view.state = occupancy.state;
    view.assignment = occupancy.assignment;
    view.group = gpu.group_name().map(str::to_owned);
    view.granted_w = gpu.gate.grant;
    if cluster.maintenance.is_handed_over(node.index) {
        view.reason = Some(Cause::Maintenance.to_string());
    } else if gpu.gate.grant.is_some() || gpu.is_observed() {
        view.reason = Some(gpu.cause().to_string());
    }
    if !cluster.agent_is_alive(node, now) {
        view.utilization_pct = None;
        view.draw_w = None;
    }
    if view.fault.is_none() && node.unreadable.contains(&entry.info.index) {
        view.fault = Some(
            "it cannot be opened, and may have fallen off the bus; look for Xid errors in the \
             node's dmesg"
                .to_owned(),
        );
    }
    let preset = node.preset_of(entry.info.index);
    view.node_setting = preset.has_settings().then(|| preset.to_string());
    view
}

fn node_view(cluster: &Cluster, node: &NodeEntry, now: Timestamp) -> NodeView {
    let readable = node
        .gpus
        .iter()
        .filter(|gpu| !node.unreadable.contains(&gpu.info.index));
    NodeView {
        node: node.name.clone(),
        version: node.version.clone(),
        agent_alive: cluster.agent_is_alive(node, now),
        last_report_ms: node.last_report,
        absent: node.absent,
        budgeted: node.topology_id.is_some(),
        mode: cluster.mode_of(node),
        problem: node.trouble().or(node.config_error.clone()),
        inventory: node.driver.clone().map(|driver| Inventory {
            driver,
            gpus: readable.map(|gpu| gpu.info.clone()).collect(),
            unreadable: node.unreadable.clone(),
            unseen: node.unseen,
            slurm_order: node.slurm_order.clone(),
        }),
    }
}
