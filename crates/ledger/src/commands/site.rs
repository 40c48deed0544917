//! The commands for the whole site: its topology, cuts, modes and steering, and forgetting nodes.

use std::collections::BTreeSet;
use std::time::Duration;

use libpower::hostlist::fold;
use libpower::protocol::settings::Cut;
use libpower::protocol::sync::Mode;
use libpower::span::Span;
use libpower::text::count;
use libpower::topology::{DomainId, Topology};
use libpower::units::Timestamp;

use crate::operations::{Awaited, PendingOperation};
use crate::plan::{Trial, WhatIf};
use crate::site::limits_under;
use crate::{Actor, Ledger, Result};

/// A node that was forgotten by mistake gets this long to say that it is alive, before its watts go to others.
const TIME_TO_OBJECT: Duration = Duration::from_secs(2);

pub fn set_topology(ledger: &mut Ledger, topology: Topology, actor: Actor) {
    if topology == *ledger.cluster.site.topology() {
        return;
    }
    let domains = count(topology.domains().len(), "domain");
    let nodes = count(topology.nodes().len(), "node");
    ledger.log_admin_change(actor, format!("loaded a topology of {domains} and {nodes}"));
    for Cut { domain, limit, .. } in ledger.cluster.site.set_topology(topology, actor.now) {
        let message = format!(
            "dropped the cut of {domain} to {limit}, since the topology no longer has that domain"
        );
        ledger.log_admin_change(actor, message);
    }
}

pub fn cut_domain(
    ledger: &mut Ledger,
    mut cut: Cut,
    dry_run: bool,
    now: Timestamp,
) -> Result<PendingOperation> {
    let site = &ledger.cluster.site;
    let name = &cut.domain;
    let domain = site.known_domain(name)?;
    let rated = site.topology().limits()[domain.index()];
    let watts = cut.watts(rated);
    if watts.is_infinite() {
        refuse!("{name} has no limit to take a share of; give --limit in watts");
    }
    if watts > rated {
        refuse!(
            "{watts} W is above the {rated} W that the topology gives {name}; to raise that, edit the \
             topology and reload it"
        );
    }
    let from = cut.from_ms.max(now);
    if cut.until_ms.is_some_and(|until| until <= from) {
        refuse!("the cut would end before now; check --at and --for");
    }
    let mut message = format!("limited {name} to {watts} W");
    if from > now {
        message += &format!(" in {}", Span(from.since(now)));
    }
    if let Some(until) = cut.until_ms {
        message += &format!(" for {}", Span(until.since(from)));
    }
    let mut cuts = site.settings().cuts.clone();
    cuts.retain(|old| old.domain != *name || old.from_ms.max(now) != from);
    cut.from_ms = from;
    cuts.push(cut);

    let mut pending = try_cuts(ledger, &cuts, domain, from, "domain-set", message);
    if from > now {
        pending.awaited.clear();
    }
    pending.operation.dry_run = dry_run;
    if !dry_run {
        ledger.cluster.site.set_cuts(cuts, now);
    }
    Ok(pending)
}

pub fn reset_domain(
    ledger: &mut Ledger,
    name: &str,
    dry_run: bool,
    now: Timestamp,
) -> Result<PendingOperation> {
    let domain = ledger.cluster.site.known_domain(name)?;
    let mut cuts = ledger.cluster.site.settings().cuts.clone();
    cuts.retain(|cut| cut.domain != name);
    let message = format!("reset {name} to the topology's limit");
    let mut pending = try_cuts(ledger, &cuts, domain, now, "domain-reset", message);
    pending.operation.dry_run = dry_run;
    if !dry_run {
        ledger.cluster.site.set_cuts(cuts, now);
    }
    Ok(pending)
}

/// An operation that says who would lose what under these cuts at `time`, and awaits the nodes beneath the domain.
fn try_cuts(
    ledger: &Ledger,
    cuts: &[Cut],
    domain: DomainId,
    time: Timestamp,
    operation_type: &str,
    message: String,
) -> PendingOperation {
    let mut pending = PendingOperation::new(operation_type, message);
    let cluster = &ledger.cluster;
    let limits = limits_under(cluster.site.topology(), cuts, time);
    let trial = Trial::new(ledger, WhatIf::LimitsAre(limits));
    let domains = BTreeSet::from([domain]);
    let mut beneath = Vec::new();
    for node in cluster.nodes.iter() {
        if cluster.site.lies_under(node.topology_id, &domains) {
            beneath.push(node.index);
        }
    }
    pending.operation.losses = trial.losses(None);
    if let Some(warning) = trial.floor_excess(&beneath) {
        pending.operation.status.diag_msg += &format!("; {warning}");
    }
    pending.awaited = beneath.into_iter().map(Awaited::node).collect();
    pending
}

pub fn set_mode(
    ledger: &mut Ledger,
    mode: Mode,
    names: Option<&[String]>,
    now: Timestamp,
) -> Result<PendingOperation> {
    let cluster = &mut ledger.cluster;
    let (nodes, own_mode, subject) = match names {
        Some(names) => (cluster.nodes.all_known(names)?, Some(mode), fold(names)),
        None => {
            cluster.site.set_mode(mode);
            let all = cluster.nodes.iter().map(|node| node.index);
            (all.collect(), None, "the cluster".to_owned())
        }
    };
    let mut pending = PendingOperation::new("mode", format!("set {subject} to {mode} mode"));
    for index in nodes {
        cluster.nodes.set_mode(index, own_mode);
        let node = &cluster.nodes[index];
        if mode == Mode::Restore {
            ledger.gate.charge_for_restore(node, now);
        }
        // Without an agent, a node learns its mode before its next hook writes anything. Only a restore is left undone.
        let has_settings = node.gpus.iter().any(|gpu| gpu.state.found_limit.is_some());
        if node.has_agent || mode == Mode::Restore && has_settings {
            pending.awaited.push(Awaited::node(index));
        }
    }
    Ok(pending)
}

pub fn set_steering(ledger: &mut Ledger, on: bool) -> Result<PendingOperation> {
    if on && ledger.cluster.timing.steering_step.is_none() {
        refuse!(
            "steering is off in gpupowerd's config; set enabled = true under [steering] and restart it"
        );
    }
    ledger.cluster.site.set_steering(on);
    let message = format!("turned steering {}", if on { "on" } else { "off" });
    let mut pending = PendingOperation::new("steering", message);
    for node in ledger.cluster.nodes.iter() {
        let gpus = ledger.plan.on(node.index);
        if !on && gpus.iter().any(|gpu| gpu.steered.is_some()) {
            pending.awaited.push(Awaited::node(node.index));
        }
    }
    Ok(pending)
}

pub fn forget_nodes(
    ledger: &mut Ledger,
    names: &[String],
    now: Timestamp,
) -> Result<PendingOperation> {
    let cluster = &mut ledger.cluster;
    for node in cluster.nodes.all_known(names)? {
        if cluster.agent_is_alive(&cluster.nodes[node], now) {
            ledger.gate.pause_raises(now + TIME_TO_OBJECT);
        }
        cluster.mark_absent(node, now);
        cluster.nodes.forget_gpus(node);
    }
    let names = fold(names);
    let message = format!("forgot {names}: charged nothing until it reports again");
    Ok(PendingOperation::new("node-forget", message))
}
