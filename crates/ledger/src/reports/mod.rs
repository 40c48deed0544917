//! Takes in a node's report, and hands each part its share: the GPUs, their readings and the allocations.

mod allocations;
mod site_limits;
#[cfg(test)]
mod tests;

use libpower::allocation::NodeAllocation;
use libpower::protocol::sync::NodeReport;
use libpower::units::Timestamp;

use crate::Ledger;
use crate::cluster::Cluster;
use crate::history::HistoryLookup;
use crate::node_index::NodeIndex;
use crate::propagate::propagate;
use crate::site::has_gpus;

pub fn take<E>(
    ledger: &mut Ledger,
    mut report: NodeReport,
    now: Timestamp,
    look_up: impl FnMut(&NodeAllocation) -> Result<HistoryLookup, E>,
) -> Result<(), E> {
    let index = ledger.cluster.nodes.enrol(&report.node);
    for allocation in &mut report.allocations {
        allocation.node.clone_from(&report.node);
    }
    // An agent sends this once, so it counts even where a hook's report has overtaken it.
    ledger.cluster.nodes.take_mig_inventory(index, &mut report);
    let node = &ledger.cluster.nodes[index];
    if node
        .uptime
        .as_ref()
        .is_some_and(|newest| report.uptime.is_before(newest))
    {
        ledger.gate.take_overtaken_readings(node, &report.gpus);
        return allocations::take_overtaken(ledger, index, report, now, look_up);
    }
    if node.uptime.is_none() {
        ledger
            .cluster
            .jobs
            .find_in_outbox(index, &report.allocations);
    }
    let is_up_to_date = report.generation == ledger.gate.generation(index);
    take_gpus(ledger, index, &mut report, now);
    let is_from_hook = !report.from_agent;
    let taken = allocations::take_all(ledger, index, report, is_up_to_date, now, look_up);
    if !is_from_hook {
        ledger.savings.take_signals(&ledger.cluster, index);
    }
    propagate(ledger, now);
    // No agent would follow a later fit. And a raise that is on its way may not fit beside watts that the node
    // has moved in an outage.
    let node = &ledger.cluster.nodes[index];
    let has_moved = node.gpus.iter().any(|it| it.state.offline_limit.is_some());
    if has_moved || is_from_hook && ledger.plan.is_budgeted(node) {
        ledger.unsaved.require_fit(now);
    }
    taken
}

fn take_gpus(ledger: &mut Ledger, node: NodeIndex, report: &mut NodeReport, now: Timestamp) {
    if ledger.gate.acknowledge(node, report.generation, now) {
        distrust_unheard_nodes(ledger, now);
    }
    let awake_until = now + ledger.cluster.timing.silent_after;
    ledger.cluster.nodes.hear(node, report, now, awake_until);
    if let Some(inventory) = report.inventory.take() {
        let Cluster { site, nodes, .. } = &mut ledger.cluster;
        nodes.take_inventory(node, inventory);
        let described = nodes[node]
            .topology_id
            .map(|id| &site.topology().nodes()[id.index()]);
        if has_gpus(&nodes[node]) && described.is_none_or(|it| it.max_w.is_some()) {
            site.follow_nodes(nodes, now);
        }
        // The gate and the plan need the new list of GPUs for what follows.
        propagate(ledger, now);
    }
    if report.has_new_record {
        site_limits::recall(ledger, node, &mut report.gpus);
    }
    site_limits::log_changes(ledger, node, &report.gpus, now);

    let Ledger { cluster, plan, .. } = ledger;
    cluster.nodes.take_states(node, report);
    let entry = &cluster.nodes[node];
    ledger
        .gate
        .take_readings(cluster, entry, plan.is_budgeted(entry), now);
    if report.from_agent {
        plan.take_draws(cluster, node, now);
        ledger.partitioning.hear_agent(&cluster.nodes[node], now);
    }
}

/// The database is older than what the nodes were told, so even one that it shows absent may be running.
pub fn distrust_unheard_nodes(ledger: &mut Ledger, now: Timestamp) {
    for node in ledger.gate.charge_unheard_in_full(&ledger.cluster.nodes) {
        ledger.cluster.nodes.mark_present(node);
    }
    let message = "the database comes from a backup, so nodes count as full until they report";
    ledger.log(now, message.to_owned());
}
