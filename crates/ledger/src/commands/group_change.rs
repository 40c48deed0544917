//! Tries a changed copy of an admin's group against the budget, and puts it in the group's place.

use std::collections::BTreeMap;

use libpower::protocol::groups::Terms;
use libpower::protocol::operation::{Loss, OperationStatus};

use crate::cluster::Cluster;
use crate::groups::{AdminGroup, Member, Phase};
use crate::operations::{Awaited, PendingOperation};
use crate::plan::{Trial, WhatIf};
use crate::{Ledger, Refusal, Result};

/// A group as a change would leave it.
pub struct Proposal {
    pub group: AdminGroup,
    pub operation_type: &'static str,
    pub message: String,
    /// The GPUs that the change is about.
    pub scope: BTreeMap<String, Member>,

    /// The nodes that the change leaves out, and why.
    pub rejected: BTreeMap<String, OperationStatus>,
}

impl Proposal {
    /// A change that is about the whole group.
    pub fn new(group: AdminGroup, operation_type: &'static str, message: String) -> Proposal {
        Proposal {
            scope: group.members.clone(),
            group,
            operation_type,
            message,
            rejected: BTreeMap::new(),
        }
    }

    /// Whether the GPUs are to get power, not to give it up.
    fn asks_for_power(&self) -> bool {
        !matches!(self.operation_type, "remove" | "unassign" | "delete")
    }
}

pub fn carry_out(
    ledger: &mut Ledger,
    mut proposal: Proposal,
    terms: Terms,
) -> Result<PendingOperation> {
    drop_pins_beyond_budget(&ledger.cluster, &mut proposal.group);
    let pending = try_out(ledger, &proposal, terms)?;
    if !terms.dry_run {
        ledger.cluster.put_group(proposal.group);
    }
    Ok(pending)
}

fn try_out(ledger: &Ledger, proposal: &Proposal, mut terms: Terms) -> Result<PendingOperation> {
    let cluster = &ledger.cluster;
    let new = &proposal.group;
    let old = cluster.admin_group_named(&new.name)?;
    // A deletion overrules an undo.
    if new.phase != Phase::Deactivating {
        ledger.operations.refuse_while_undoable(old)?;
    }
    terms.strict = proposal.asks_for_power() && (terms.strict || !old.spec.dpm_enable);
    if terms.strict
        && let Some((node, status)) = proposal.rejected.first_key_value()
    {
        refuse!("{node}: {}", status.diag_msg);
    }

    let mut pending = PendingOperation::new(proposal.operation_type, proposal.message.clone());
    pending.group = Some(new.id);
    pending.operation.dry_run = terms.dry_run;
    pending.operation.node_statuses = proposal.rejected.clone();
    if old.phase != Phase::Inactive || new.phase == Phase::Activating {
        pending.awaited = Awaited::members(&cluster.nodes, &proposal.scope);
    } else {
        for node in proposal.scope.keys() {
            let status = OperationStatus::ok("recorded; the group is inactive");
            pending.operation.node_statuses.insert(node.clone(), status);
        }
    }
    if terms.strict && !pending.awaited.is_empty() {
        pending.undo = Some(old.clone());
    }

    let trial = Trial::new(ledger, WhatIf::GroupBecomes(new));
    pending.operation.losses = trial.losses(Some(new.id));
    if proposal.asks_for_power() {
        check_power(proposal, terms, &trial, &pending)
            .map_err(|why| Refusal(format!("resource group {} is unchanged: {why}", new.name)))?;
    }
    Ok(pending)
}

fn check_power(
    proposal: &Proposal,
    terms: Terms,
    trial: &Trial,
    pending: &PendingOperation,
) -> Result<()> {
    let id = proposal.group.id;
    let nodes = Vec::from_iter(pending.awaited.iter().map(|awaited| awaited.node));
    if trial.raises_floors_of(id, &nodes)
        && let Some(why) = trial.floor_excess(&nodes)
    {
        refuse!("{why}. Remove GPUs, choose a bundle with a lower floor, or raise the limit");
    }
    if terms.strict
        && let Some(why) = trial.shortfall(&nodes, |node, gpu, demand| {
            demand.group == id && proposal.scope[&node.name].includes(gpu.info.index)
        })
    {
        refuse!(
            "the strict policy cannot be met: {why}. Drop --strict-policy, choose a lower bundle, or \
             give the group a smaller --priority number"
        );
    }
    if !terms.allow_reprovision
        && let Some(Loss { group, lost_w, .. }) = pending.operation.losses.first()
    {
        refuse!(
            "it would take {lost_w} from {group}, and reprovisioning is not allowed. Drop \
             --allow-reprovision=false, or free power first"
        );
    }
    Ok(())
}

/// When a group shrinks or stops sharing, limits that only the old budget allowed go back to the bundle's.
fn drop_pins_beyond_budget(cluster: &Cluster, group: &mut AdminGroup) {
    let members = group.members.iter();
    let surpluses =
        Vec::from_iter(members.map(|(node, member)| pinned_surplus(cluster, group, node, member)));
    if group.spec.shared_gpu && surpluses.iter().sum::<i64>() <= 0 {
        return;
    }
    for (member, surplus) in group.members.values_mut().zip(surpluses) {
        if surplus > 0 {
            member.pinned.clear();
        }
    }
}

/// By how many watts a member's pinned limits together lie above the bundle's targets.
fn pinned_surplus(cluster: &Cluster, group: &AdminGroup, node: &str, member: &Member) -> i64 {
    let Some(node) = cluster.nodes.named(node) else {
        return 0;
    };
    let surpluses = member.pinned.iter().filter_map(|(index, limit)| {
        let target = cluster.bundle_range(group, node, node.gpu(*index)?)?.target;
        Some(i64::from(limit.0) - i64::from(target.0))
    });
    surpluses.sum()
}
