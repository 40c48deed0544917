//! Each node's load, as far as the ledger can vouch for it.

use std::collections::{BTreeSet, HashMap};

use libpower::topology::NodeId;
use libpower::units::Watts;

use crate::cluster::Cluster;
use crate::node_index::{GpuSlot, NodeIndex};
use crate::nodes::NodeEntry;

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
            let like_its_peers = fullest.get(&described.entry);
            if like_its_peers.is_none() {
                loads.unknown.push(id);
            }
            described.base_w + like_its_peers.unwrap_or(&0.0)
        };
    }
    loads
}

/// For each kind of node in the topology, the most that the GPUs of one that has reported can draw.
fn fullest_of_each_kind(
    cluster: &Cluster,
    watts_of: &impl Fn(GpuSlot) -> Watts,
) -> HashMap<u32, f64> {
    let mut fullest = HashMap::new();
    for node in cluster.nodes.iter().filter(|node| node.driver.is_some()) {
        let Some(id) = node.topology_id else { continue };
        let load = maximums(node, watts_of).sum::<Watts>().as_f64() + unseen_load(node, watts_of);
        let kind = cluster.site.topology().nodes()[id.index()].entry;
        let most = fullest.entry(kind).or_insert(0.0);
        *most = load.max(*most);
    }
    fullest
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
