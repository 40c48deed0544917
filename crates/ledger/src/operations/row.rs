//! An operation as the database keeps it, so that its undo and its result outlast a restart.

use std::collections::BTreeSet;

use libpower::protocol::operation::Operation;
use libpower::protocol::sync::Generation;
use libpower::run::GroupId;
use libpower::units::{GpuIndex, Timestamp};
use serde::{Deserialize, Serialize};

use super::tracked::{Awaited, Tracked};
use crate::groups::AdminGroup;
use crate::nodes::Nodes;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OperationRow {
    number: u64,
    operation: Operation,
    group: Option<GroupId>,
    group_name: String,
    /// By the node's name.
    awaited: Vec<(String, Option<BTreeSet<GpuIndex>>)>,
    undo: Option<AdminGroup>,
}

impl OperationRow {
    pub(super) fn of(tracked: &Tracked, nodes: &Nodes) -> OperationRow {
        let mut awaited = Vec::new();
        for (_, Awaited { node, gpus }) in &tracked.awaited {
            awaited.push((nodes[*node].name.clone(), gpus.clone()));
        }
        OperationRow {
            number: tracked.number,
            operation: tracked.operation.clone(),
            group: tracked.group,
            group_name: tracked.group_name.clone(),
            awaited,
            undo: tracked.undo.clone(),
        }
    }

    /// [`super::resume`] gives it its generations and its deadline.
    pub(super) fn into_tracked(self, nodes: &mut Nodes) -> Tracked {
        let mut awaited = Vec::new();
        for (name, gpus) in self.awaited {
            let node = nodes.enrol(&name);
            awaited.push((Generation(0), Awaited { node, gpus }));
        }
        Tracked {
            number: self.number,
            operation: self.operation,
            group: self.group,
            group_name: self.group_name,
            awaited,
            deadline: Timestamp(0),
            undo: self.undo,
        }
    }
}
