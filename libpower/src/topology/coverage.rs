//! Whether a valid topology really describes the cluster.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Topology;
use crate::hostlist::fold;

/// The names of the nodes that Slurm has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlurmNodes {
    pub all: BTreeSet<String>,
    pub with_gpus: BTreeMap<String, SlurmGpus>,
}

/// What Slurm's config says of one node's GPUs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlurmGpus {
    /// As in `gpu:h100:8`. Nodes of one kind are taken to have the same GPUs.
    pub kind: String,
    pub count: u32,
}

/// Something about the topology that an admin should look at.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Concern {
    /// A hostlist. It is empty where the topology as a whole is meant.
    pub nodes: String,
    pub message: String,
    pub fix: String,
    /// The cluster is not healthy while this lasts. Otherwise it is only a warning.
    pub is_fault: bool,
}

impl Concern {
    pub fn whole_message(&self) -> String {
        format!("{} {}", self.message, self.fix)
    }
}

/// `reporting` are the nodes that have reported GPUs, and `without_base_load` is a hostlist.
pub fn concerns<'a>(
    topology: &Topology,
    slurm: Option<&'a SlurmNodes>,
    reporting: impl Iterator<Item = &'a String>,
    without_base_load: &str,
) -> Vec<Concern> {
    if topology.nodes().is_empty() {
        return Vec::new();
    }
    let gpu_nodes = reporting.chain(slurm.into_iter().flat_map(|it| it.with_gpus.keys()));
    let outside = BTreeSet::from_iter(gpu_nodes.filter(|name| topology.node_id(name).is_none()));
    let described = topology.nodes().iter().map(|node| &node.name);
    let unknown = described.filter(|name| slurm.is_some_and(|slurm| !slurm.all.contains(*name)));
    let all = [
        (
            fold(outside),
            "These nodes have GPUs and are outside the topology, so no limit counts their load.",
            "Add them to it, with parents = [] if nothing limits them, and run `gpupower topology \
             reload`.",
            true,
        ),
        (
            fold(unknown),
            "The topology has these names, and Slurm does not know them.",
            "Write them as NodeName= in slurm.conf does, in the same letter case. If they are gone \
             for good, run `gpupower node forget`.",
            false,
        ),
        (
            without_base_load.to_owned(),
            "These nodes have no base load, so the limits count only their GPUs.",
            "Set base_load to the most that one of them draws apart from its GPUs.",
            false,
        ),
    ];
    let found = all.into_iter().filter(|(nodes, ..)| !nodes.is_empty());
    let concerns = found.map(|(nodes, message, fix, is_fault)| Concern {
        nodes,
        message: message.to_owned(),
        fix: fix.to_owned(),
        is_fault,
    });
    concerns.collect()
}
