//! The commands that set and end the budget that needs no file.

#[cfg(test)]
mod tests;

use libpower::protocol::settings::BUDGET_DOMAIN;
use libpower::text::count;
use libpower::units::{Timestamp, Watts};

use super::topology;
use crate::cluster::Cluster;
use crate::operations::{Awaited, PendingOperation};
use crate::plan::Trial;
use crate::site::Budget;
use crate::{Ledger, Result, views};

pub fn set(
    ledger: &mut Ledger,
    budget: Budget,
    dry_run: bool,
    now: Timestamp,
) -> Result<PendingOperation> {
    let site = &ledger.cluster.site;
    if site.has_topology() && site.settings().budget.is_none() {
        refuse!(
            "a topology file gives this cluster its budget; edit that and run `gpupower topology \
             reload`, or end it with `gpupower topology remove`"
        );
    }
    // A trial needs the nodes tied to the new topology, so it gets a copy of them.
    let mut tried = ledger.cluster.clone();
    tried.site.set_budget(budget, &tried.nodes, now)?;
    tried.nodes.follow_topology(tried.site.topology());
    check_can_be_met(ledger, &tried, budget)?;

    let message = format!(
        "set a budget of {} over {}, with a base load of {} each",
        budget.limit_w,
        count(tried.site.topology().nodes().len(), "node"),
        budget.base_load_w
    );
    let mut pending = PendingOperation::new("budget-set", message);
    pending.operation.dry_run = dry_run;
    pending.operation.budget = views::budget_in(ledger, &tried, now);
    pending.operation.losses = Trial::of_cluster(ledger, &tried).losses(None);
    // The other nodes are charged in full, so the budget does not depend on them.
    for node in tried.nodes.iter().filter(|node| node.topology_id.is_some()) {
        if tried.agent_is_alive(node, now) || node.has_agent && ledger.gate.is_warming_up() {
            pending.awaited.push(Awaited::node(node.index));
        }
    }
    if !dry_run {
        let cluster = &mut ledger.cluster;
        cluster.site.set_budget(budget, &cluster.nodes, now)?;
    }
    Ok(pending)
}

/// Such a budget is nearly always a slip of a unit, and it would slow every job to a crawl.
fn check_can_be_met(ledger: &Ledger, cluster: &Cluster, budget: Budget) -> Result<()> {
    let (mut nodes, mut minimums) = (0, Vec::new());
    for node in cluster
        .nodes
        .present()
        .filter(|it| it.topology_id.is_some())
    {
        nodes += 1;
        for (slot, gpu) in node.slots() {
            let fixed = ledger.gate.of(slot).charge;
            minimums.push(gpu.info.range.map_or(fixed, |range| range.min));
        }
    }
    let minimums: Watts = minimums.into_iter().sum();
    let least = u64::from(budget.base_load_w.0) * nodes as u64 + u64::from(minimums.0);
    if least > u64::from(budget.limit_w.0) || budget.limit_w == Watts(0) {
        refuse!(
            "a budget of {} cannot be met: {} with a base load of {} each, and their GPUs at the \
             hardware minimum of {minimums} in all, need {least} W. Check both figures; the base \
             load is that of one node. For an emergency, cut a budget that can be met with \
             `gpupower domain set {BUDGET_DOMAIN}`",
            budget.limit_w,
            count(nodes, "node"),
            budget.base_load_w
        );
    }
    Ok(())
}

pub fn unset(ledger: &mut Ledger, now: Timestamp) -> Result<PendingOperation> {
    let site = &ledger.cluster.site;
    match site.settings().budget {
        Some(budget) => {
            let message = format!("ended the budget of {}", budget.limit_w);
            Ok(topology::clear(ledger, "budget-unset", message, now))
        }
        None if site.has_topology() => refuse!(
            "a topology file gives this cluster its budget; `gpupower topology remove` ends that"
        ),
        None => refuse!("there is no budget to unset"),
    }
}
