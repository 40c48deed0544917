//! What follows from each kind of change. The ledger calls this after every command.

use std::collections::BTreeSet;

use libpower::protocol::sync::Mode;
use libpower::units::Timestamp;

use crate::Ledger;
use crate::change::Change;
use crate::node_index::NodeIndex;

pub fn propagate(ledger: &mut Ledger, now: Timestamp) {
    loop {
        let changes = take_changes(ledger);
        if changes.is_empty() {
            return;
        }
        let mut stale_demands = BTreeSet::new();
        for change in changes {
            follow(ledger, change, &mut stale_demands, now);
        }
        for node in stale_demands {
            refresh_demands(ledger, node, now);
        }
    }
}

fn take_changes(ledger: &mut Ledger) -> Vec<Change> {
    // The nodes come first, so that the other parts have the new list of GPUs before anything reads it.
    let mut changes = ledger.cluster.nodes.take_changes();
    changes.extend(ledger.cluster.site.take_changes());
    changes.extend(ledger.cluster.jobs.take_changes());
    changes.extend(ledger.cluster.groups.take_changes());
    changes.extend(ledger.cluster.maintenance.take_changes());
    changes.extend(ledger.partitioning.take_changes());
    changes.extend(ledger.savings.take_changes());
    changes.extend(ledger.plan.take_changes());
    changes.extend(ledger.gate.take_changes());
    changes
}

fn follow(
    ledger: &mut Ledger,
    change: Change,
    stale_demands: &mut BTreeSet<NodeIndex>,
    now: Timestamp,
) {
    let (cluster, unsaved) = (&mut ledger.cluster, &mut ledger.unsaved);
    let (plan, gate) = (&mut ledger.plan, &mut ledger.gate);
    match change {
        Change::Gpus(node, old_slots) => {
            gate.replace_gpus(&cluster.nodes[node], &old_slots);
            plan.replace_gpus(node, &old_slots);
            stale_demands.insert(node);
        }
        Change::Demands(node) => {
            stale_demands.insert(node);
        }
        Change::FixedLoad(node) => {
            if plan.is_budgeted(&cluster.nodes[node]) {
                gate.reconsider(node);
                plan.invalidate();
            }
        }
        Change::Charge(node) => {
            let entry = &cluster.nodes[node];
            if plan.is_budgeted(entry) {
                gate.reconsider(node);
                if plan.has_fixed_load(node) || cluster.mode_of(entry) != Mode::Enforce {
                    plan.invalidate();
                }
            }
            unsaved.defer_node(node);
        }
        Change::Reading(node) => {
            if plan.is_budgeted(&cluster.nodes[node]) {
                gate.reconsider(node);
            }
            unsaved.defer_node(node);
        }
        Change::DesiredState(node) => {
            gate.reissue(node, now);
        }
        Change::Generation(node) => unsaved.add_reissued(node),
        Change::NodeRow(node) => unsaved.add_node(node),
        Change::GrantRow(node) => unsaved.add_grants(node),
        Change::DeferredNodeRow(node) => unsaved.defer_node(node),
        Change::GroupRow(id) => unsaved.add_group(id),
        Change::SiteRow => unsaved.add_site(),
        Change::NeedsFsync => unsaved.require_fsync(),
        Change::Topology => {
            cluster.nodes.follow_topology(cluster.site.topology());
            plan.forget_limits();
            gate.reconsider_all();
            gate.follow_topology(&cluster.nodes);
            for node in cluster.nodes.iter().filter(|it| it.last_report.is_some()) {
                stale_demands.insert(node.index);
                gate.reissue(node.index, now);
            }
        }
        Change::Policy => {
            cluster.nodes.forget_configs();
            for node in cluster.nodes.iter().filter(|it| it.last_report.is_some()) {
                stale_demands.insert(node.index);
                gate.reissue(node.index, now);
            }
        }
        Change::Constraints => {
            gate.reconsider_all();
            plan.invalidate();
        }
        Change::PoolBudget(pool) => {
            stale_demands.extend(cluster.jobs.in_pool(&pool).flat_map(|job| &job.nodes));
        }
        Change::SteeringOff => plan.stop_steering(),
        Change::PlannedLimits(node) => gate.reconsider(node),
    }
}

fn refresh_demands(ledger: &mut Ledger, node: NodeIndex, now: Timestamp) {
    let (cluster, unsaved) = (&mut ledger.cluster, &mut ledger.unsaved);
    let (plan, gate) = (&mut ledger.plan, &mut ledger.gate);
    for slot in plan.refresh_demands(cluster, node) {
        gate.mark_waiting(slot);
    }
    unsaved.add_node(node);
    let entry = &cluster.nodes[node];
    let is_governed = plan.is_budgeted(entry)
        || cluster.groups.active_on(entry).next().is_some()
        || gate.has_grants(node);
    if is_governed {
        gate.reconsider(node);
        plan.invalidate();
    }
    if is_governed || cluster.jobs.policies_on(node).next().is_some() {
        gate.reissue(node, now);
    }
}
