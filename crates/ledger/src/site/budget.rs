//! The budget that needs no file. Its topology is one domain over every GPU node, and follows the nodes.

use std::collections::{BTreeMap, HashMap, HashSet};

use libpower::protocol::settings::BUDGET_DOMAIN;
use libpower::topology::{
    Description, DomainDescription, NodeDescription, SlurmNodes, Topology, TopologyFaults,
};
use libpower::units::Watts;
use serde::{Deserialize, Serialize};

use crate::nodes::{NodeEntry, Nodes};

/// What a GPU is charged while no node of its kind has reported: the limit of the largest on sale, the GB300.
pub const LARGEST_GPU_W: f64 = 1400.0;

/// The keys are a released format.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub limit_w: Watts,
    /// Each node's.
    pub base_load_w: Watts,
}

/// Nodes of one kind are taken to have the same GPUs.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind<'a> {
    InSlurm(&'a str),
    /// By its entry in the last topology.
    Earlier(u32),
    /// A node that only its own report has made known.
    Alone(&'a str),
}

pub fn has_gpus(node: &NodeEntry) -> bool {
    !node.gpus.is_empty() || !node.unreadable.is_empty() || node.unseen > 0
}

impl Budget {
    /// A node of the `old` topology stays until it is forgotten, so that no slip in slurm.conf frees its watts.
    pub fn topology(
        &self,
        old: &Topology,
        slurm: Option<&SlurmNodes>,
        nodes: &Nodes,
    ) -> Result<Topology, TopologyFaults> {
        // With each node's kind, and the most that its GPUs can draw.
        let mut members: BTreeMap<&str, (Kind, Option<f64>)> = BTreeMap::new();
        for node in nodes.iter().filter(|node| has_gpus(node)) {
            members.insert(&node.name, (Kind::Alone(&node.name), None));
        }
        for node in old.nodes() {
            let entry = nodes.named(&node.name);
            if !entry.is_some_and(|entry| entry.absent && !has_gpus(entry)) {
                let most = node.max_w.map(|max_w| max_w - node.base_w);
                members.insert(&node.name, (Kind::Earlier(node.entry), most));
            }
        }
        for (name, gpus) in slurm.into_iter().flat_map(|slurm| &slurm.with_gpus) {
            let most = f64::from(gpus.count) * LARGEST_GPU_W;
            members.insert(name, (Kind::InSlurm(&gpus.kind), Some(most)));
        }

        // Once one node of a kind has reported, the others are charged like it.
        let mut reported = HashSet::new();
        for node in nodes.among(members.keys()).filter(|it| !it.gpus.is_empty()) {
            reported.insert(members[node.name.as_str()].0);
        }
        let base_w = self.base_load_w.as_f64();
        let mut entries = HashMap::new();
        let mut description = Description::default();
        description.domains.push(DomainDescription {
            name: BUDGET_DOMAIN.to_owned(),
            limit_w: Some(self.limit_w.as_f64()),
            ..DomainDescription::default()
        });
        for (name, (kind, most)) in members {
            let next_entry = entries.len() as u32;
            description.nodes.push(NodeDescription {
                name: name.to_owned(),
                parents: vec![BUDGET_DOMAIN.to_owned()],
                base_w,
                max_w: most
                    .filter(|_| !reported.contains(&kind))
                    .map(|most| base_w + most),
                entry: *entries.entry(kind).or_insert(next_entry),
            });
        }
        description.try_into()
    }

    /// Whether a file's topology keeps these nodes under this budget's domain, and lifts nothing of it.
    pub fn is_kept_by(&self, new: &Topology, old: &Topology) -> bool {
        let Some(domain) = new.domain_id(BUDGET_DOMAIN) else {
            return false;
        };
        let mut nodes = old.nodes().iter().map(|node| new.node_id(&node.name));
        new.limits()[domain.index()] <= self.limit_w.as_f64()
            && nodes.all(|node| {
                node.is_some_and(|node| {
                    new.weight(node, domain) >= 1.0
                        && new.nodes()[node.index()].base_w >= self.base_load_w.as_f64()
                })
            })
    }
}
