//! An admin's change, followed until its nodes have read it back.

use std::collections::BTreeMap;
use std::time::Duration;

use libpower::protocol::operation::{Operation, OperationId, OperationStatus};
use libpower::protocol::sync::{Generation, Mode};
use libpower::run::GroupId;
use libpower::units::Timestamp;

use crate::group::{Group, Member, Phase};
use crate::node::{GpuEntry, NodeEntry, Standing};
use crate::{Ledger, Refusal};

const REMEMBERED: usize = 256;
/// Time for a raise to land, after the lowering that it waited for has met or missed its deadline.
const READ_BACK_TIME: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(super) struct Tracked {
    operation: Operation,
    group_name: Option<String>,
    awaited: Vec<(usize, Member, Generation)>,
    deadline: Timestamp,
    group: Option<GroupId>,
    undo: Option<Group>,
}

/// A change that has been made, or only tried.
#[derive(Default)]
pub(super) struct Made {
    pub operation: Operation,
    pub group: Option<GroupId>,
    /// The nodes whose read-back it waits for, and which of their GPUs.
    pub nodes: Vec<(usize, Member)>,
    /// The group to go back to if a strict change fails on any node.
    pub undo: Option<Group>,
}

impl Made {
    pub fn new(operation_type: &str, message: String) -> Made {
        let operation = Operation {
            operation_type: operation_type.to_owned(),
            status: OperationStatus::ok(message),
            ..Operation::default()
        };
        Made {
            operation,
            ..Made::default()
        }
    }
}

impl Ledger {
    /// Starts to follow a change. A dry run is complete at once.
    pub(super) fn track(&mut self, made: Made, now: Timestamp) -> Operation {
        let Made {
            mut operation,
            group,
            nodes,
            undo,
        } = made;
        if operation.dry_run {
            operation.status.ok &= operation.node_statuses.values().all(|status| status.ok);
            return Operation {
                completed: true,
                ..operation
            };
        }
        operation.operation_id = OperationId(format!("{:x}-{:x}", now.0, self.new_group_id().0));
        let awaited = nodes.into_iter().map(|(place, member)| {
            self.reissue(place, now);
            (place, member, self.nodes[place].generation)
        });
        let tracked = Tracked {
            operation: operation.clone(),
            awaited: awaited.collect(),
            group_name: group
                .and_then(|id| self.groups.get(&id))
                .map(|group| group.name.clone()),
            deadline: now + self.timing.lower_deadline + READ_BACK_TIME,
            group,
            undo,
        };
        if let Some(oldest) = self
            .operations
            .iter()
            .position(|old| old.operation.completed)
            .filter(|_| self.operations.len() >= REMEMBERED)
        {
            self.operations.remove(oldest);
        }
        self.operations.push_back(tracked);
        operation
    }

    pub fn is_in_progress(&self, id: &OperationId) -> bool {
        self.operations
            .iter()
            .any(|tracked| tracked.operation.operation_id == *id && !tracked.operation.completed)
    }

    pub fn operation(&self, id: &OperationId) -> Result<Operation, Refusal> {
        let found = self
            .operations
            .iter()
            .map(|tracked| &tracked.operation)
            .find(|operation| operation.operation_id == *id);
        found.cloned().ok_or_else(|| {
            Refusal(format!(
                "operation {} is not known; gpupowerd remembers the last {REMEMBERED} since it \
                 started",
                libpower::text::quote(&id.0)
            ))
        })
    }

    /// A group's latest operation, of one type or of any.
    pub fn latest_operation(
        &self,
        group: &str,
        operation_type: Option<&str>,
    ) -> Result<Operation, Refusal> {
        let is_wanted = |tracked: &&Tracked| {
            tracked.group_name.as_deref() == Some(group)
                && operation_type.is_none_or(|wanted| tracked.operation.operation_type == wanted)
        };
        if let Some(tracked) = self.operations.iter().rev().find(is_wanted) {
            return Ok(tracked.operation.clone());
        }
        let (_, admin) = self.admin_group_named(group)?;
        let status = OperationStatus::ok(format!(
            "resource group {group} is {}; no such operation is on record",
            admin.phase.name()
        ));
        Ok(Operation {
            operation_type: operation_type.unwrap_or("activate").to_owned(),
            completed: true,
            status,
            ..Operation::default()
        })
    }

    /// Groups that a restart caught between two phases go on from there.
    pub(super) fn resume_operations(&mut self, now: Timestamp) {
        let between = self.groups.values().filter_map(|group| {
            let admin = group
                .admin()
                .filter(|admin| matches!(admin.phase, Phase::Activating | Phase::Deactivating))?;
            let kind = if admin.phase == Phase::Activating {
                "activate"
            } else {
                "delete"
            };
            Some(Made {
                group: Some(group.id),
                nodes: self.places_of(&admin.members),
                ..Made::new(kind, "resumed after a restart".into())
            })
        });
        for made in between.collect::<Vec<_>>() {
            self.track(made, now);
        }
    }

    pub(super) fn places_of(&self, members: &BTreeMap<String, Member>) -> Vec<(usize, Member)> {
        members
            .iter()
            .filter_map(|(name, member)| Some((*self.node_places.get(name)?, member.clone())))
            .collect()
    }

    pub(super) fn finish_operations(&mut self, now: Timestamp) {
        for at in 0..self.operations.len() {
            if self.operations[at].operation.completed || !self.collect_statuses(at, now) {
                continue;
            }
            let operation = &self.operations[at].operation;
            let results = self.read_results(&operation.results, &operation.node_statuses);
            let tracked = &mut self.operations[at];
            let operation = &mut tracked.operation;
            operation.results = results;
            operation.completed = true;
            let failed: Vec<&String> = operation
                .node_statuses
                .iter()
                .filter(|(_, status)| !status.ok)
                .map(|(node, _)| node)
                .collect();
            let undo = tracked.undo.take().filter(|_| !failed.is_empty());
            if !failed.is_empty() {
                let what = if undo.is_some() {
                    "the strict change was undone"
                } else {
                    &operation.status.diag_msg
                };
                operation.status = OperationStatus::failed(format!(
                    "{what}; it failed on {}",
                    libpower::hostlist::fold(failed)
                ));
            }
            if let Some(id) = tracked.group {
                self.conclude(id, undo, now);
            }
        }
    }

    /// Takes the nodes' results as far as they are known. Returns whether all are.
    fn collect_statuses(&mut self, at: usize, now: Timestamp) -> bool {
        while let Some((place, member, generation)) = self.operations[at].awaited.last() {
            let (tracked, node) = (&self.operations[at], &self.nodes[*place]);
            let late = || {
                OperationStatus::failed(
                    "the node did not confirm the change in time; its agent applies it when it is \
                     back",
                )
            };
            let status = self.read_back(node, member, *generation, tracked.undo.is_some(), now);
            let Some(status) = status.or_else(|| (tracked.deadline <= now).then(late)) else {
                return false;
            };
            let tracked = &mut self.operations[at];
            tracked
                .operation
                .node_statuses
                .insert(node.name.clone(), status);
            tracked.awaited.pop();
        }
        true
    }

    fn conclude(&mut self, id: GroupId, undo: Option<Group>, now: Timestamp) {
        match (
            self.groups
                .get(&id)
                .and_then(Group::admin)
                .map(|admin| admin.phase),
            undo,
        ) {
            (Some(Phase::Deactivating), _) => {
                let is_awaited = self
                    .operations
                    .iter()
                    .any(|other| other.group == Some(id) && !other.operation.completed);
                if !is_awaited {
                    self.put_group(id, None, now);
                }
            }
            (Some(_), Some(undo)) => {
                self.log_own(
                    now,
                    format!(
                        "undid a strict change to resource group {}, which a node did not confirm",
                        undo.name
                    ),
                );
                self.put_group(id, Some(undo), now);
            }
            (Some(Phase::Activating), None) => {
                drop(self.amend_admin_group(id, now, |admin| admin.phase = Phase::Active))
            }
            _ => {}
        }
    }

    /// How a change went on one node, or `None` while that is not yet known.
    fn read_back(
        &self,
        node: &NodeEntry,
        member: &Member,
        generation: Generation,
        strict: bool,
        now: Timestamp,
    ) -> Option<OperationStatus> {
        if node.absent {
            return Some(OperationStatus {
                ok: !strict,
                diag_msg: "the node is powered down or forgotten; the change applies when it is \
                           back"
                    .into(),
            });
        }
        let agent_is_expected = node.has_agent && self.raises_wait_until.is_some();
        if !self.agent_is_alive(node, now) && !agent_is_expected {
            return Some(OperationStatus::failed(
                "no agent is reporting; start `gpupower-hook agent` there, and the change applies",
            ));
        }
        let gpus: Vec<&GpuEntry> = node
            .gpus
            .iter()
            .filter(|gpu| member.includes(gpu.info.index))
            .collect();
        let acknowledged = node.live.acknowledged;
        if acknowledged < generation
            || gpus
                .iter()
                .any(|gpu| acknowledged < gpu.granted_in || gpu.live.standing == Standing::Waiting)
        {
            return None;
        }
        let fault = |gpu: &&GpuEntry| {
            Some(format!(
                "GPU {}: {}",
                gpu.info.index,
                gpu.state.fault.as_ref()?
            ))
        };
        if let Some(problem) = node.problem.clone().or_else(|| gpus.iter().find_map(fault)) {
            return Some(OperationStatus::failed(problem));
        }
        // Between two steps of a hook, a node can have stored a grant that it has not yet written.
        if gpus
            .iter()
            .any(|gpu| gpu.grant.is_some() && gpu.grant != gpu.configured())
        {
            return None;
        }
        let mode = self.mode_of(node);
        if mode != Mode::Enforce {
            return Some(OperationStatus::ok(format!("the node is in {mode} mode")));
        }
        Some(
            match gpus.iter().find_map(|gpu| self.shortcoming(node, gpu)) {
                Some(shortcoming) => OperationStatus {
                    ok: !strict,
                    diag_msg: shortcoming,
                },
                None => OperationStatus::ok("read back"),
            },
        )
    }

    fn shortcoming(&self, node: &NodeEntry, gpu: &GpuEntry) -> Option<String> {
        let index = gpu.info.index;
        if let Some(claim) = gpu
            .live
            .claim
            .filter(|_| !matches!(gpu.live.standing, Standing::Satisfied | Standing::Steered))
        {
            return Some(format!(
                "GPU {index} is at {} of {} ({})",
                gpu.level(),
                claim.target,
                self.cause_of(gpu)
            ));
        }
        let of_group = self.group_profiles(node, gpu);
        match node
            .open_allocations()
            .find_map(|allocation| allocation.gpu(&gpu.info.uuid))
        {
            // A job's own profiles come first, and what it lacks is not the group's failing.
            Some(used) => used
                .warnings
                .first()
                .filter(|_| of_group.is_none())
                .map(|warning| format!("GPU {index}: {warning}")),
            None => {
                let wanted = of_group
                    .filter(|profiles| !profiles.is_empty())
                    .unwrap_or(node.preset_of(index).profiles);
                let wanted = libpower::policy::profiles_to_enforce(&gpu.info, wanted);
                let missing = wanted.without(gpu.state.reading?.enforced_profiles);
                (!missing.is_empty()).then(|| format!("GPU {index} does not enforce {missing}"))
            }
        }
    }
}
