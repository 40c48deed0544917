//! The latest operations.

use std::collections::{BTreeSet, VecDeque};

use libpower::clock::ClockStep;
use libpower::hostlist::fold;
use libpower::protocol::operation::{GpuPolicyResult, Operation, OperationId, OperationStatus};
use libpower::protocol::sync::Generation;
use libpower::run::GroupId;
use libpower::text::quote;
use libpower::units::Timestamp;

use super::row::OperationRow;
use super::tracked::Tracked;
use crate::Result;
use crate::groups::AdminGroup;
use crate::node_index::NodeIndex;
use crate::nodes::Nodes;
use crate::shared::Shared;

const REMEMBERED: usize = 256;

#[derive(Clone, Debug, Default)]
pub struct Operations {
    /// Oldest first.
    tracked: VecDeque<Shared<Tracked>>,
    /// The numbers of those that have started, completed or been forgotten since the last effects.
    unsaved: BTreeSet<u64>,
}

impl Operations {
    /// The rows come oldest first.
    pub fn load(rows: Vec<OperationRow>, nodes: &mut Nodes) -> Operations {
        Operations {
            tracked: rows
                .into_iter()
                .map(|it| Shared::new(it.into_tracked(nodes)))
                .collect(),
            unsaved: BTreeSet::new(),
        }
    }

    /// An operation without a row was forgotten.
    pub fn take_rows(&mut self, nodes: &Nodes) -> Vec<(u64, Option<OperationRow>)> {
        let mut rows = Vec::new();
        for number in std::mem::take(&mut self.unsaved) {
            let tracked = self.tracked.iter().rfind(|it| it.number == number);
            rows.push((number, tracked.map(|it| OperationRow::of(it, nodes))));
        }
        rows
    }

    /// Has the operations in progress wait for the generations that `reissue` gives their nodes.
    pub fn await_again(
        &mut self,
        deadline: Timestamp,
        mut reissue: impl FnMut(NodeIndex) -> Generation,
    ) {
        for tracked in &mut self.tracked {
            tracked.deadline = deadline;
            for (generation, awaited) in &mut tracked.awaited {
                *generation = reissue(awaited.node);
            }
        }
    }

    pub fn follow_step(&mut self, step: ClockStep) {
        for tracked in &mut self.tracked {
            tracked.deadline += step;
        }
    }

    /// An undo puts the whole group back, so it would take any later change with it.
    pub fn refuse_while_undoable(&self, group: &AdminGroup) -> Result<()> {
        for (_, tracked) in self.in_progress() {
            if tracked.group == Some(group.id) && tracked.undo.is_some() {
                refuse!(
                    "resource group {} is unchanged: a strict {} waits for its nodes, and may yet be \
                     undone; try again when that has finished",
                    group.name,
                    tracked.operation.operation_type
                );
            }
        }
        Ok(())
    }

    pub fn next_number(&self) -> u64 {
        self.tracked.back().map_or(1, |newest| newest.number + 1)
    }

    /// The operations that are not complete, each with its position.
    pub fn in_progress(&self) -> impl Iterator<Item = (usize, &Tracked)> {
        let all = self.tracked.iter().map(|it| &**it).enumerate();
        all.filter(|(_, tracked)| !tracked.operation.completed)
    }

    pub fn known(&self, id: &OperationId) -> Result<&Operation> {
        let mut all = self.tracked.iter().map(|tracked| &tracked.operation);
        let Some(operation) = all.rfind(|operation| operation.operation_id == *id) else {
            let id = quote(&id.0);
            refuse!("operation {id} is not known; gpupowerd remembers the last {REMEMBERED}");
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

    /// Gives the operation its id. The time in it keeps ids apart after a restore.
    pub fn add(&mut self, mut tracked: Tracked, now: Timestamp) -> Operation {
        self.unsaved.insert(tracked.number);
        tracked.operation.operation_id = OperationId(format!("{:x}-{:x}", now.0, tracked.number));
        if self.tracked.len() >= REMEMBERED
            && let Some(oldest) = self.tracked.iter().position(|old| old.operation.completed)
        {
            self.unsaved.insert(self.tracked[oldest].number);
            self.tracked.remove(oldest);
        }
        let operation = tracked.operation.clone();
        self.tracked.push_back(Shared::new(tracked));
        operation
    }

    /// Takes the results of the last of the nodes that an operation awaits, by their names.
    pub fn take_statuses(
        &mut self,
        at: usize,
        statuses: Vec<(String, OperationStatus)>,
    ) -> &Tracked {
        let tracked = &mut *self.tracked[at];
        tracked
            .awaited
            .truncate(tracked.awaited.len() - statuses.len());
        tracked.operation.node_statuses.extend(statuses);
        tracked
    }

    /// Returns the group to go back to, if the change was strict and has failed.
    pub fn complete(&mut self, at: usize, results: Vec<GpuPolicyResult>) -> Option<AdminGroup> {
        self.unsaved.insert(self.tracked[at].number);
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
            let is_partial = operation.node_statuses.values().any(|it| it.is_partial);
            operation.status.is_partial = is_partial || operation.missing_w.is_some();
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
