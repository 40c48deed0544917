//! One operation, and what it waits for.

use std::collections::{BTreeMap, BTreeSet};

use libpower::protocol::operation::Operation;
use libpower::protocol::sync::Generation;
use libpower::run::GroupId;
use libpower::units::{GpuIndex, Timestamp};

use crate::groups::{AdminGroup, Member};
use crate::node_index::NodeIndex;
use crate::nodes::Nodes;

/// The GPUs of one node whose read-back an operation waits for.
#[derive(Clone, Debug)]
pub struct Awaited {
    pub node: NodeIndex,
    /// Absent means all.
    pub gpus: Option<BTreeSet<GpuIndex>>,
}

impl Awaited {
    pub fn node(node: NodeIndex) -> Awaited {
        Awaited { node, gpus: None }
    }

    pub fn members(nodes: &Nodes, members: &BTreeMap<String, Member>) -> Vec<Awaited> {
        let known = members.iter().filter_map(|(name, member)| {
            Some(Awaited {
                node: nodes.named(name)?.index,
                gpus: member.gpus.clone(),
            })
        });
        known.collect()
    }

    pub fn includes(&self, gpu: GpuIndex) -> bool {
        self.gpus.as_ref().is_none_or(|gpus| gpus.contains(&gpu))
    }
}

#[derive(Clone, Debug)]
pub struct Tracked {
    /// It orders the operations, and is the key of their rows.
    pub number: u64,
    pub operation: Operation,
    pub group: Option<GroupId>,
    /// The name outlives the group. It is empty for an operation on none.
    pub group_name: String,
    /// Each with the generation that its node must acknowledge.
    pub awaited: Vec<(Generation, Awaited)>,
    pub deadline: Timestamp,
    pub undo: Option<AdminGroup>,
}
