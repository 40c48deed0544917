//! The operations since the server started, and what each still waits for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use libpower::hostlist::fold;
use libpower::protocol::operation::{GpuPolicyResult, Operation, OperationId, OperationStatus};
use libpower::protocol::sync::Generation;
use libpower::run::GroupId;
use libpower::text::quote;
use libpower::units::{GpuIndex, Timestamp};

use crate::Result;
use crate::groups::{AdminGroup, Member};
use crate::node_index::NodeIndex;
use crate::nodes::Nodes;

const REMEMBERED: usize = 256;

/// The GPUs of one node whose read-back an operation waits for.
#[derive(Debug)]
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

#[derive(Debug)]
pub struct Tracked {
    pub operation: Operation,
    pub group: Option<GroupId>,
    /// The name outlives the group. It is empty for an operation on none.
    pub group_name: String,
    /// Each with the generation that its node must acknowledge.
    pub awaited: Vec<(Generation, Awaited)>,
    pub deadline: Timestamp,
    pub undo: Option<AdminGroup>,
}

#[derive(Debug, Default)]
pub struct Operations {
    /// Oldest first.
    tracked: VecDeque<Tracked>,
    count: u64,
}

impl Operations {
    /// The operations that are not complete, each with its position.
    pub fn in_progress(&self) -> impl Iterator<Item = (usize, &Tracked)> {
        let all = self.tracked.iter().enumerate();
        all.filter(|(_, tracked)| !tracked.operation.completed)
    }

    pub fn known(&self, id: &OperationId) -> Result<&Operation> {
        let mut all = self.tracked.iter().map(|tracked| &tracked.operation);
        let Some(operation) = all.rfind(|operation| operation.operation_id == *id) else {
            let id = quote(&id.0);
            refuse!(
                "operation {id} is not known; gpupowerd remembers the last {REMEMBERED} since it started"
            );
        };
        Ok(operation)
    }

    /// The operations on the group with this name, oldest first.
    pub fn of_group(&self, name: &str) -> impl DoubleEndedIterator<Item = &Operation> {
        let own = self
            .tracked
            .iter()
            .filter(move |it| it.group.is_some() && it.group_name == name);
        own.map(|tracked| &tracked.operation)
    }

    pub fn is_changing(&self, group: GroupId) -> bool {
        self.in_progress().any(|(_, it)| it.group == Some(group))
    }

    /// Gives the operation its id. The time in it keeps ids apart across restarts.
    pub fn add(&mut self, mut tracked: Tracked, now: Timestamp) -> Operation {
        self.count += 1;
        tracked.operation.operation_id = OperationId(format!("{:x}-{:x}", now.0, self.count));
        if self.tracked.len() >= REMEMBERED
            && let Some(oldest) = self.tracked.iter().position(|old| old.operation.completed)
        {
            self.tracked.remove(oldest);
        }
        let operation = tracked.operation.clone();
        self.tracked.push_back(tracked);
        operation
    }

    /// Takes the results of the last of the nodes that an operation awaits, by their names.
    pub fn take_statuses(
        &mut self,
        at: usize,
        statuses: Vec<(String, OperationStatus)>,
    ) -> &Tracked {
        let tracked = &mut self.tracked[at];
        tracked
            .awaited
            .truncate(tracked.awaited.len() - statuses.len());
        tracked.operation.node_statuses.extend(statuses);
        tracked
    }

    /// Returns the group to go back to, if the change was strict and has failed.
    pub fn complete(&mut self, at: usize, results: Vec<GpuPolicyResult>) -> Option<AdminGroup> {
        let undo = self.tracked[at].undo.take();
        let operation = &mut self.tracked[at].operation;

        operation.results = results;
        operation.completed = true;
        let failures = operation
            .node_statuses
            .iter()
            .filter(|(_, status)| !status.ok);
        let failed = fold(failures.map(|(node, _)| node));
        if failed.is_empty() {
            return None;
        }
        let what = if undo.is_some() {
            "the strict change was undone"
        } else {
            &operation.status.diag_msg
        };
        operation.status = OperationStatus::failed(format!("{what}; it failed on {failed}"));
        undo
    }
}
