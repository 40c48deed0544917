//! Hands nodes to an engineer once there is room for their GPUs' maximum, and takes them back.
//!
//! A domain's limit outranks a maintenance. Where it cannot be kept with all other GPUs at their minimum, as under
//! a deep cut, the maintenance is suspended, and it goes on once there is room again.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use libpower::protocol::maintenance::MaintenanceStage;
use libpower::protocol::sync::Mode;
use libpower::topology::Loads;
use libpower::units::Timestamp;

use crate::Ledger;
use crate::loads::{NodeLoads, loads_with_full_nodes};
use crate::node_index::{GpuSlot, NodeIndex};

/// Whether the budget could bring a GPU down, if need be by taking it back from the engineer.
pub fn can_be_lowered(ledger: &Ledger, slot: GpuSlot) -> bool {
    let cluster = &ledger.cluster;
    let (node, state) = (&cluster.nodes[slot.0], &cluster.nodes[slot].state);
    (!node.is_silent() || node.has_agent && ledger.gate.is_warming_up())
        && cluster.chosen_mode_of(node) == Mode::Enforce
        && (state.reading.is_some() || state.is_handed_over)
        && !ledger.gate.of(slot).is_overdue
}

/// The `full` nodes at their maximum, and all other GPUs as low as they can go.
pub fn least_loads(ledger: &Ledger, full: &BTreeSet<NodeIndex>) -> NodeLoads {
    let cluster = &ledger.cluster;
    loads_with_full_nodes(cluster, full, |slot| match cluster.nodes[slot].info.range {
        Some(range) if can_be_lowered(ledger, slot) => range.min,
        _ => ledger.gate.of(slot).charge,
    })
}

/// The nodes in maintenance that these limits have no room for. Those that are handed over have the first claim,
/// and among equals the earliest.
pub fn without_room(ledger: &Ledger, limits: &[f64]) -> BTreeSet<NodeIndex> {
    let cluster = &ledger.cluster;
    let mut claims = Vec::from_iter(cluster.maintenance.iter());
    if claims.is_empty() {
        return BTreeSet::new();
    }
    claims.sort_by_key(|(_, entry)| (entry.stage, entry.since));
    let low = least_loads(ledger, &BTreeSet::new()).watts;
    let full = least_loads(ledger, &claims.iter().map(|(node, _)| *node).collect());
    let blocked = cluster.site.limited_domains_above(&full.unknown, limits);
    let mut loads = Loads::new(cluster.site.topology(), limits, &low);
    let mut left_out = BTreeSet::new();
    for (node, entry) in claims {
        let Some(id) = cluster.nodes[node].topology_id else {
            continue;
        };
        let is_blocked = entry.stage != MaintenanceStage::HandedOver
            && cluster.site.lies_under(Some(id), &blocked);
        let extra = full.watts[id.index()] - low[id.index()];
        if is_blocked || loads.try_add(id, extra).is_err() {
            left_out.insert(node);
        }
    }
    left_out
}

/// Suspends what has lost its room, and resumes what has it again. Call it before a fit.
pub fn follow_limits(ledger: &mut Ledger, now: Timestamp) {
    // Until the agents are back, their stored charges may be too high.
    if ledger.cluster.maintenance.is_empty() || ledger.gate.is_warming_up() {
        return;
    }
    let left_out = without_room(ledger, ledger.cluster.site.limits());
    let (mut resumed, mut suspended, mut dropped) = (Vec::new(), Vec::new(), Vec::new());
    for (node, entry) in ledger.cluster.maintenance.iter() {
        let is_suspended = entry.stage == MaintenanceStage::Suspended;
        match (left_out.contains(&node), is_suspended) {
            (false, true) => resumed.push(node),
            (true, false) if entry.has_begun => suspended.push(node),
            (true, false) => dropped.push(node),
            _ => {}
        }
    }
    for node in &resumed {
        let maintenance = &mut ledger.cluster.maintenance;
        maintenance.set_stage(*node, MaintenanceStage::MakingRoom);
    }
    for node in &suspended {
        take_back(ledger, *node, now);
        let maintenance = &mut ledger.cluster.maintenance;
        maintenance.set_stage(*node, MaintenanceStage::Suspended);
    }
    for node in &dropped {
        end(ledger, *node, now);
    }
    log(ledger, &resumed, "goes on, since there is room again", now);
    let why = "is suspended, because the budget has no room for it";
    log(ledger, &suspended, why, now);
    let why = "did not begin, because no room could be made for it";
    log(ledger, &dropped, why, now);
}

/// Hands over the nodes for which the others have been read back low enough.
pub fn hand_over(ledger: &mut Ledger, now: Timestamp) {
    let waiting = ledger.cluster.maintenance.making_room();
    if waiting.is_empty() {
        return;
    }
    let charged = ledger.gate.charge_in_full(&ledger.cluster, &waiting);
    for node in &charged {
        // The engineer may power it on at any time.
        ledger.cluster.nodes.mark_present(*node);
        let maintenance = &mut ledger.cluster.maintenance;
        maintenance.set_stage(*node, MaintenanceStage::HandedOver);
    }
    let what = "has its room, so the GPUs may be set up to their maximum";
    log(ledger, &charged, what, now);
}

pub fn end(ledger: &mut Ledger, node: NodeIndex, now: Timestamp) {
    take_back(ledger, node, now);
    ledger.cluster.maintenance.end(node);
}

/// The node keeps its charges until it has heard of this and has read its GPUs.
fn take_back(ledger: &mut Ledger, node: NodeIndex, now: Timestamp) {
    if ledger.cluster.maintenance.is_handed_over(node) {
        ledger.gate.hold_charges(&ledger.cluster.nodes[node], now);
    }
}

pub fn end_expired(ledger: &mut Ledger, now: Timestamp) {
    let entries = ledger.cluster.maintenance.iter();
    let expired = entries.filter(|(_, entry)| entry.until.is_some_and(|until| until <= now));
    let expired = Vec::from_iter(expired.map(|(node, _)| node));
    for node in &expired {
        end(ledger, *node, now);
    }
    log(ledger, &expired, "has ended, as scheduled", now);
}

fn log(ledger: &mut Ledger, nodes: &[NodeIndex], what: &str, now: Timestamp) {
    if !nodes.is_empty() {
        let names = ledger.cluster.nodes.hostlist(nodes);
        ledger.log(now, format!("the maintenance of {names} {what}"));
    }
}
