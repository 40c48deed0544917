//! The operations since the server started, and what each still waits for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use libpower::hostlist::fold;
use libpower::protocol::operation::{GpuPolicyResult, Operation, OperationId, OperationStatus};
use libpower::protocol::sync::Generation;
use libpower::run::GroupId;
use libpower::text::quote;
use libpower::units::{GpuIndex, Timestamp};

use crate::groups::{AdminGroup, Member};
use crate::node_index::NodeIndex;
use crate::nodes::Nodes;
use crate::{Refusal, Result};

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
    /// With its name, which outlives the group.
    pub group: Option<(GroupId, String)>,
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
    pub fn get(&self, id: &OperationId) -> Option<&Tracked> {
        self.tracked
            .iter()
            .rfind(|tracked| tracked.operation.operation_id == *id)
    }

    fn get_mut(&mut self, id: &OperationId) -> Option<&mut Tracked> {
        self.tracked
            .iter_mut()
            .rfind(|tracked| tracked.operation.operation_id == *id)
    }

    pub fn known(&self, id: &OperationId) -> Result<&Operation> {
        match self.get(id) {
            Some(tracked) => Ok(&tracked.operation),
            None => Err(Refusal(format!(
                "operation {} is not known; gpupowerd remembers the last {REMEMBERED} since it started",
                quote(&id.0)
            ))),
        }
    }

    /// The operations on the group with this name, oldest first.
    pub fn of_group(&self, name: &str) -> impl DoubleEndedIterator<Item = &Operation> {
        let all = self.tracked.iter();
        let own = all.filter(move |tracked| {
            tracked
                .group
                .as_ref()
                .is_some_and(|(_, group)| group == name)
        });
        own.map(|tracked| &tracked.operation)
    }

    pub fn in_progress(&self) -> Vec<OperationId> {
        let open = self
            .tracked
            .iter()
            .filter(|tracked| !tracked.operation.completed);
        open.map(|tracked| tracked.operation.operation_id.clone())
            .collect()
    }

    pub fn is_changing(&self, group: GroupId) -> bool {
        let mut open = self
            .tracked
            .iter()
            .filter(|tracked| !tracked.operation.completed);
        open.any(|tracked| tracked.group.as_ref().is_some_and(|(id, _)| *id == group))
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
    pub fn take_statuses(&mut self, id: &OperationId, statuses: Vec<(String, OperationStatus)>) {
        if let Some(tracked) = self.get_mut(id) {
            tracked
                .awaited
                .truncate(tracked.awaited.len() - statuses.len());
            tracked.operation.node_statuses.extend(statuses);
        }
    }

    /// Returns the group to go back to, if the change was strict and has failed.
    pub fn complete(
        &mut self,
        id: &OperationId,
        results: Vec<GpuPolicyResult>,
    ) -> Option<AdminGroup> {
        let Tracked {
            operation, undo, ..
        } = self.get_mut(id)?;
        let undo = undo.take();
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
