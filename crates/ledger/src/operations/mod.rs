//! Admins' changes, each followed until its nodes have read it back.

mod maintenance;
mod read_back;
mod row;
#[cfg(test)]
mod tests;
mod tracked;
mod tracker;

use std::time::Duration;

use libpower::protocol::operation::{Operation, OperationStatus};
use libpower::run::GroupId;
use libpower::units::Timestamp;

use crate::Ledger;
use crate::groups::{AdminGroup, Phase};
use crate::propagate::propagate;
use read_back::Goal;
use tracked::Tracked;

pub use maintenance::{MAINTENANCE_END, MAINTENANCE_START};
pub use row::OperationRow;
pub use tracked::Awaited;
pub use tracker::Operations;

/// Time for a raise to land, after the lowering that it waited for has met or missed its deadline.
const READ_BACK_TIME: Duration = Duration::from_secs(5);

/// A change that has just been made, or only tried.
#[derive(Default)]
pub struct PendingOperation {
    pub operation: Operation,
    /// Its line in the log of events.
    pub event: String,
    pub group: Option<GroupId>,
    pub awaited: Vec<Awaited>,
    /// The group to go back to if a strict change fails on any node.
    pub undo: Option<AdminGroup>,
}

impl PendingOperation {
    pub fn new(operation_type: &str, message: String) -> PendingOperation {
        let operation = Operation {
            operation_type: operation_type.to_owned(),
            status: OperationStatus::ok(&message),
            ..Operation::default()
        };
        PendingOperation {
            operation,
            event: message,
            ..PendingOperation::default()
        }
    }
}

/// Starts to follow a change that has been made.
pub fn start(ledger: &mut Ledger, pending: PendingOperation, now: Timestamp) -> Operation {
    propagate(ledger, now);
    let mut awaited = Vec::new();
    for gpus in pending.awaited {
        awaited.push((ledger.gate.reissue(gpus.node, now), gpus));
    }
    propagate(ledger, now);
    let group_name = pending.group.and_then(|id| ledger.cluster.group_name(id));
    let tracked = Tracked {
        number: ledger.operations.next_number(),
        operation: pending.operation,
        group: pending.group,
        group_name: group_name.unwrap_or_default().to_owned(),
        awaited,
        deadline: deadline(ledger, now),
        undo: pending.undo,
    };
    ledger.operations.add(tracked, now)
}

fn deadline(ledger: &Ledger, now: Timestamp) -> Timestamp {
    now + ledger.cluster.timing.lower_deadline + READ_BACK_TIME
}

/// What a restart has caught in progress goes on, and its nodes get their whole time again.
pub fn resume(ledger: &mut Ledger, now: Timestamp) {
    let deadline = deadline(ledger, now);
    let gate = &mut ledger.gate;
    let operations = &mut ledger.operations;
    operations.await_again(deadline, |node| gate.reissue(node, now));
    // Release 0.1.0 stored a group's phase, and no operation.
    let mut resumed = Vec::new();
    for group in ledger.cluster.groups.iter() {
        if ledger.operations.is_changing(group.id) {
            continue;
        }
        let operation_type = match group.phase {
            Phase::Activating => "activate",
            Phase::Deactivating => "delete",
            Phase::Inactive | Phase::Active => continue,
        };
        resumed.push(PendingOperation {
            group: Some(group.id),
            awaited: Awaited::members(&ledger.cluster.nodes, &group.members),
            ..PendingOperation::new(operation_type, "resumed after a restart".into())
        });
    }
    for pending in resumed {
        start(ledger, pending, now);
    }
}

/// Completes the operations whose nodes all have a result.
pub fn finish(ledger: &mut Ledger, now: Timestamp) {
    let in_progress = ledger.operations.in_progress();
    let news = in_progress.map(|(at, tracked)| (at, known_statuses(ledger, tracked, now)));
    for (at, statuses) in Vec::from_iter(news) {
        let tracked = ledger.operations.take_statuses(at, statuses);
        if !tracked.awaited.is_empty() {
            continue;
        }
        // Neither a strict change's success nor its undo may be taken back by a power cut.
        if tracked.undo.is_some() {
            ledger.unsaved.require_fsync();
        }
        let group = tracked.group;
        let results = read_back::gpu_results(&ledger.cluster.nodes, &tracked.operation);
        let undo = ledger.operations.complete(at, results);
        if let Some(group) = group {
            conclude(ledger, group, undo, now);
        }
    }
}

/// The results of the last of the nodes that an operation awaits, as far as they are known.
fn known_statuses(
    ledger: &Ledger,
    tracked: &Tracked,
    now: Timestamp,
) -> Vec<(String, OperationStatus)> {
    let is_strict = tracked.undo.is_some();
    let mut statuses = Vec::new();
    for (generation, gpus) in tracked.awaited.iter().rev() {
        let status = match tracked.operation.operation_type.as_str() {
            MAINTENANCE_START => {
                maintenance::start_status(ledger, gpus, *generation, tracked.deadline, now)
            }
            MAINTENANCE_END => maintenance::end_status(ledger, gpus, *generation, now),
            _ => read_back::status(ledger, gpus, *generation, goal_of(tracked), now),
        };
        let status = match status {
            Some(status) => status,
            None if ledger.gate.is_missed(tracked.deadline, now) => {
                let mut why = "the node did not confirm the change in time".to_owned();
                if !is_strict {
                    why += "; its agent applies it when it is back";
                }
                OperationStatus::failed(why)
            }
            None => break,
        };
        statuses.push((ledger.cluster.nodes[gpus.node].name.clone(), status));
    }
    statuses
}

fn goal_of(tracked: &Tracked) -> Goal {
    match tracked.operation.operation_type.as_str() {
        _ if tracked.undo.is_some() => Goal::StrictSettings,
        _ if tracked.group.is_some() => Goal::Settings,
        "set" | "gpu-policy" => Goal::Settings,
        "mode" => Goal::Mode,
        _ => Goal::Budget,
    }
}

fn conclude(ledger: &mut Ledger, id: GroupId, undo: Option<AdminGroup>, now: Timestamp) {
    let nodes = &ledger.cluster.nodes;
    let groups = &mut ledger.cluster.groups;
    let Some(group) = groups.get(id) else { return };
    if group.phase == Phase::Deactivating {
        if !ledger.operations.is_changing(id) {
            groups.remove(id, nodes);
        }
    } else if let Some(undo) = undo {
        let name = &undo.name;
        let message =
            format!("undid a strict change to resource group {name}, which a node did not confirm");
        groups.put(undo, nodes);
        ledger.log(now, message);
    } else if group.phase == Phase::Activating && !ledger.operations.is_changing(id) {
        groups.amend(id, nodes, |group| group.phase = Phase::Active);
    }
}
