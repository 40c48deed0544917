//! `gpupower maintenance start` and `end`.

use std::collections::BTreeSet;
use std::time::Duration;

use libpower::hostlist::fold;
use libpower::protocol::maintenance::MaintenanceStage;
use libpower::span::Span;
use libpower::text::count;
use libpower::topology::round_up;
use libpower::units::Timestamp;

use crate::handover::{self, can_be_lowered, least_loads};
use crate::node_index::NodeIndex;
use crate::operations::{Awaited, MAINTENANCE_END, MAINTENANCE_START, PendingOperation};
use crate::plan::{Trial, WhatIf};
use crate::{Actor, Ledger, Result};

pub fn start(
    ledger: &mut Ledger,
    names: &[String],
    length: Option<Duration>,
    dry_run: bool,
    actor: Actor,
) -> Result<PendingOperation> {
    let nodes = chosen(ledger, names)?;
    if length == Some(Duration::ZERO) {
        refuse!("the maintenance would end at once; give it a length above zero, or none");
    }
    let cluster = &ledger.cluster;
    let mut new = nodes.clone();
    new.retain(|node| cluster.maintenance.of(*node).is_none());
    refuse_while_partitioning(ledger, &new)?;
    refuse_without_room(ledger, &new)?;

    let end = match length {
        Some(length) => format!("for {}", Span(length)),
        None => "until `gpupower maintenance end`".to_owned(),
    };
    let message = format!("put {} into maintenance {end}", fold(names));
    let mut pending = PendingOperation::new(MAINTENANCE_START, message);
    let operation = &mut pending.operation;
    let trial = Trial::new(ledger, WhatIf::NodesAreFull(new.clone()));
    operation.losses = trial.losses(None);
    if trial.floor_excess(&Vec::from_iter(new)).is_some() {
        operation.status.diag_msg += "; it fits only with some GPUs beneath their floors";
    }
    let allocations = nodes
        .iter()
        .flat_map(|it| cluster.jobs.on(*it).allocations());
    let jobs = BTreeSet::from_iter(allocations.map(|allocation| allocation.job.id));
    if !jobs.is_empty() {
        operation.status.diag_msg += &format!(
            "; no power options apply meanwhile to the {} running there",
            count(jobs.len(), "job")
        );
    }
    operation.dry_run = dry_run;
    if !dry_run {
        let until = length.map(|length| actor.now + length);
        for node in nodes {
            let maintenance = &mut ledger.cluster.maintenance;
            maintenance.start(node, actor.name, actor.now, until);
            pending.awaited.push(Awaited::node(node));
        }
    }
    Ok(pending)
}

pub fn end(ledger: &mut Ledger, names: &[String], now: Timestamp) -> Result<PendingOperation> {
    let cluster = &ledger.cluster;
    let (ended, others): (Vec<_>, Vec<_>) = chosen(ledger, names)?
        .into_iter()
        .partition(|node| cluster.maintenance.of(*node).is_some());
    let mut parts = Vec::new();
    if !ended.is_empty() {
        let names = cluster.nodes.hostlist(&ended);
        parts.push(format!("ended the maintenance of {names}"));
    }
    if !others.is_empty() {
        let names = cluster.nodes.hostlist(&others);
        parts.push(format!("found no maintenance to end on {names}"));
    }
    let mut pending = PendingOperation::new(MAINTENANCE_END, parts.join(", and "));
    for node in ended {
        handover::end(ledger, node, now);
        pending.awaited.push(Awaited::node(node));
    }
    Ok(pending)
}

fn chosen(ledger: &Ledger, names: &[String]) -> Result<BTreeSet<NodeIndex>> {
    if names.is_empty() {
        refuse!("no node is named; give at least one");
    }
    Ok(BTreeSet::from_iter(ledger.cluster.nodes.all_known(names)?))
}

fn refuse_while_partitioning(ledger: &Ledger, nodes: &BTreeSet<NodeIndex>) -> Result<()> {
    let partitioning = &ledger.partitioning;
    for node in nodes.iter().map(|node| &ledger.cluster.nodes[*node]) {
        if partitioning.open_change().is_some() && partitioning.stage_of(node).is_some() {
            refuse!(
                "the GPUs of {} are being partitioned; try again when `gpupower mig status` shows \
                 that finished",
                node.name
            );
        }
    }
    Ok(())
}

fn refuse_without_room(ledger: &Ledger, new: &BTreeSet<NodeIndex>) -> Result<()> {
    let cluster = &ledger.cluster;
    let (site, maintenance) = (&cluster.site, &cluster.maintenance);
    let mut full = maintenance.nodes_in(MaintenanceStage::HandedOver);
    full.extend(maintenance.making_room());
    full.extend(new);
    let least = least_loads(ledger, &full);
    let ids = Vec::from_iter(new.iter().filter_map(|it| cluster.nodes[*it].topology_id));
    let above = site.limited_domains_above(&ids, site.limits());
    let names = cluster.nodes.hostlist(new);

    let unknown = least.unknown.iter();
    let unknown = unknown.filter(|id| site.lies_under(Some(**id), &above));
    let unknown = fold(unknown.map(|id| &site.topology().nodes()[id.index()].name));
    if !unknown.is_empty() {
        refuse!(
            "no room can be made for {names}, because the load of {unknown} is not known; start \
             `gpupower-hook agent` there, or set max_load in the topology"
        );
    }
    let mut excesses = site.loads(&least.watts).excesses();
    excesses.retain(|excess| above.contains(&excess.domain));
    let Some(worst) = excesses.iter().max_by(|a, b| a.watts.total_cmp(&b.watts)) else {
        return Ok(());
    };
    let domain = BTreeSet::from([worst.domain]);
    let stuck = cluster.nodes.present().filter(|node| {
        let mut slots = node.slots();
        site.lies_under(node.topology_id, &domain)
            && !new.contains(&node.index)
            && (node.driver.is_none()
                || full.contains(&node.index)
                || slots.any(|(slot, _)| !can_be_lowered(ledger, slot)))
    });
    let mut why = format!(
        "there is no room for {names} at the GPUs' maximum: {} W are missing in {}, with all other \
         GPUs as low as they can go",
        round_up(worst.watts),
        site.domain_name(worst.domain)
    );
    let stuck = fold(stuck.map(|node| &node.name));
    if !stuck.is_empty() {
        why += &format!(" (those of {stuck} cannot be lowered; `gpupower status` says why)");
    }
    refuse!("{why}. Take fewer nodes at once, power others down, or wait for a cut to end")
}
