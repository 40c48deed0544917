//! Each node's load, as far as the ledger can vouch for it.

use std::collections::{BTreeSet, HashMap};

use libpower::topology::{NodeId, SlurmGpus};
use libpower::units::Watts;

use crate::cluster::Cluster;
use crate::node_index::{GpuSlot, NodeIndex};
use crate::nodes::NodeEntry;
use crate::site::LARGEST_GPU_W;

pub struct NodeLoads {
    /// In the topology's order.
    pub watts: Vec<f64>,
    /// The nodes that have never reported and give no clue to their load.
    pub unknown: Vec<NodeId>,
}

/// Every node's base load, plus `watts_of` each of its GPUs. A node that has never reported counts as full.
pub fn node_loads(cluster: &Cluster, watts_of: impl Fn(GpuSlot) -> Watts) -> NodeLoads {
    loads_with_full_nodes(cluster, &BTreeSet::new(), watts_of)
}

/// The same, but the GPUs of the `full` nodes count at their maximum, even while those are powered down.
pub fn loads_with_full_nodes(
    cluster: &Cluster,
    full: &BTreeSet<NodeIndex>,
    watts_of: impl Fn(GpuSlot) -> Watts,
) -> NodeLoads {
    let described = cluster.site.topology().nodes();
    let mut loads = NodeLoads {
        watts: vec![0.0; described.len()],
        unknown: Vec::new(),
    };
    let mut fullest = None;
    for node in cluster.nodes.iter() {
        let Some(id) = node.topology_id else { continue };
        let is_full = full.contains(&node.index);
        if node.absent && !is_full {
            continue;
        }
        let described = &described[id.index()];
        loads.watts[id.index()] = if node.driver.is_some() {
            let known: Watts = if is_full {
                maximums(node, &watts_of).sum()
            } else {
                node.slots().map(|(slot, _)| watts_of(slot)).sum()
            };
            described.base_w + known.as_f64() + unseen_load(node, &watts_of)
        } else if let Some(max_w) = described.max_w {
            max_w
        } else {
            let fullest = fullest.get_or_insert_with(|| fullest_of_each_kind(cluster, &watts_of));
            let estimate = like_its_peers(cluster, id, fullest);
            if estimate.is_none() {
                loads.unknown.push(id);
            }
            described.base_w + estimate.unwrap_or(0.0)
        };
    }
    loads
}

/// By entry of the topology and then by GPUs in Slurm, the most that the GPUs of a node that has reported can draw.
type Fullest<'a> = HashMap<u32, HashMap<Option<&'a str>, f64>>;

fn gpus_in_slurm<'a>(cluster: &'a Cluster, node: &str) -> Option<&'a SlurmGpus> {
    cluster.site.slurm_nodes()?.with_gpus.get(node)
}

fn fullest_of_each_kind<'a>(
    cluster: &'a Cluster,
    watts_of: &impl Fn(GpuSlot) -> Watts,
) -> Fullest<'a> {
    let mut fullest = Fullest::new();
    for node in cluster.nodes.iter().filter(|node| node.driver.is_some()) {
        let Some(id) = node.topology_id else { continue };
        let load = maximums(node, watts_of).sum::<Watts>().as_f64() + unseen_load(node, watts_of);
        let entry = cluster.site.topology().nodes()[id.index()].entry;
        let kind = gpus_in_slurm(cluster, &node.name).map(|gpus| gpus.kind.as_str());
        let most = fullest.entry(entry).or_default().entry(kind).or_insert(0.0);
        *most = load.max(*most);
    }
    fullest
}

/// What the GPUs of a node that has never reported may draw. One entry may name nodes with different GPUs.
fn like_its_peers(cluster: &Cluster, id: NodeId, fullest: &Fullest) -> Option<f64> {
    let described = &cluster.site.topology().nodes()[id.index()];
    let of_entry = fullest.get(&described.entry)?;
    let most = of_entry.values().copied().fold(0.0, f64::max);
    match gpus_in_slurm(cluster, &described.name) {
        Some(gpus) if !of_entry.contains_key(&Some(gpus.kind.as_str())) => {
            Some(most.max(f64::from(gpus.count) * LARGEST_GPU_W))
        }
        _ => Some(most),
    }
}

/// A GPU whose limit cannot be set stays at its present load.
fn maximums(node: &NodeEntry, watts_of: &impl Fn(GpuSlot) -> Watts) -> impl Iterator<Item = Watts> {
    node.slots().map(|(slot, gpu)| {
        gpu.info
            .range
            .map_or_else(|| watts_of(slot), |range| range.max)
    })
}

/// A GPU that NVML has never opened is taken to be like the node's largest.
fn unseen_load(node: &NodeEntry, watts_of: &impl Fn(GpuSlot) -> Watts) -> f64 {
    let never_opened = node.unreadable.iter().filter(|it| node.gpu(**it).is_none());
    let count = never_opened.count() + node.unseen as usize;
    if count == 0 {
        return 0.0;
    }
    count as f64 * maximums(node, watts_of).max().unwrap_or_default().as_f64()
}
