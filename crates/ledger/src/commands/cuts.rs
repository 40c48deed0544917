//! The commands that cut a domain's limit, and that drop cuts.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::Duration;

use libpower::hostlist::fold;
use libpower::protocol::settings::{Cut, CutId, CutView};
use libpower::protocol::sync::Mode;
use libpower::text::{join, quote};
use libpower::topology::{DomainId, round_down};
use libpower::units::Timestamp;

use crate::loads::node_loads;
use crate::node_index::{GpuSlot, NodeIndex};
use crate::nodes::NodeEntry;
use crate::operations::{Awaited, PendingOperation};
use crate::plan::{Trial, WhatIf};
use crate::site::{Site, schedule};
use crate::{Ledger, Result, handover};

pub fn cut_domain(
    ledger: &mut Ledger,
    cut: Cut,
    dry_run: bool,
    now: Timestamp,
) -> Result<PendingOperation> {
    let site = &ledger.cluster.site;
    let name = cut.domain.clone();
    let domain = site.known_domain(&name)?;
    let watts = checked_watts(site, &cut, domain)?;
    let cut = with_checked_times(site, cut, now)?;
    let mut cuts = site.settings().cuts.clone();
    let id = cuts.add(cut);
    let mut views = cuts.views(site.topology(), now).into_iter();
    let Some(CutView { cut, .. }) = views.find(|view| view.id == id) else {
        refuse!("the cut would never start; check its start and its days");
    };
    let from = cut.from_ms.max(now);
    let mut message = format!("limited {name} to {watts} W{}", times_of(site, &cut, now));
    if !dry_run {
        message += &format!(" (cut {id})");
    }
    let mut lower = site.settings().cuts.views(site.topology(), from);
    lower.retain(|old| old.cut.domain == name && old.in_force && old.limit_w < watts);

    let mut pending = PendingOperation::new("domain-set", message);
    pending.operation.dry_run = dry_run;
    let limits = cuts.limits(site.topology(), from);
    let suspended = handover::without_room(ledger, &site.less_unknown_loads(limits.clone()));
    let floors_fit = preview(ledger, &mut pending, limits, domain);
    judge(ledger, &mut pending, domain, watts, floors_fit, from <= now);
    if !suspended.is_empty() {
        let nodes = ledger.cluster.nodes.hostlist(&suspended);
        pending.operation.status.diag_msg += &format!("; it suspends the maintenance of {nodes}");
    }
    for old in lower {
        pending.operation.status.diag_msg += &format!(
            "; the lower {} stays in force, and `gpupower domain reset {name} --cut {}` drops it",
            describe(site, &old, now),
            old.id
        );
    }
    if from > now {
        pending.awaited.clear();
        pending.operation.from_ms = Some(from);
    }
    if !dry_run {
        pending.operation.cut_id = Some(id);
        ledger.cluster.site.set_cuts(cuts, now);
    }
    Ok(pending)
}

fn checked_watts(site: &Site, cut: &Cut, domain: DomainId) -> Result<f64> {
    let name = &cut.domain;
    let rated = site.topology().limits()[domain.index()];
    let watts = cut.watts(rated);
    if watts.is_infinite() {
        refuse!("{name} has no limit to take a share of; give the limit in watts");
    }
    if watts > rated {
        refuse!(
            "{watts} W is above the {rated} W that the topology gives {name}; to raise that, edit the \
             topology and reload it"
        );
    }
    Ok(watts)
}

fn with_checked_times(site: &Site, mut cut: Cut, now: Timestamp) -> Result<Cut> {
    if let Some(every) = &cut.every {
        schedule::check(every)?;
        if cut.length_ms.is_some() || cut.until_ms.is_some() {
            refuse!("a recurring cut lasts until it is reset; give its length in every.length_ms");
        }
        if let Some(name) = &every.time_zone
            && !site.settings().cuts.zones().has(&every.time_zone)
        {
            refuse!(
                "the server does not know the time zone {}; install tzdata there, or set TZ to \
                 another zone for this command",
                quote(name)
            );
        }
        return Ok(cut);
    }
    if let Some(length) = cut.length_ms {
        if cut.from_ms > now || cut.until_ms.is_some() {
            refuse!("length_ms is for a cut that starts now; give a later one until_ms alone");
        }
        cut.until_ms = Some(now + Duration::from_millis(length));
    }
    cut.from_ms = cut.from_ms.max(now);
    if cut.until_ms.is_some_and(|until| until <= cut.from_ms) {
        refuse!("the cut would end before now; check its start and its length");
    }
    Ok(cut)
}

/// Without `only`, it drops all of the domain's cuts.
pub fn reset_domain(
    ledger: &mut Ledger,
    name: &str,
    only: Option<CutId>,
    dry_run: bool,
    now: Timestamp,
) -> Result<PendingOperation> {
    let site = &ledger.cluster.site;
    let domain = site.known_domain(name)?;
    let mut dropped = site.cut_views(now);
    dropped.retain(|view| view.cut.domain == name && only.is_none_or(|id| id == view.id));
    let mut cuts = site.settings().cuts.clone();
    cuts.remove(&dropped);
    let limits = cuts.limits(site.topology(), now);
    let limit = limits[domain.index()];
    let listed = join(dropped.iter().map(|view| describe(site, view, now)), ", ");
    let message = match only {
        Some(id) if dropped.is_empty() => {
            refuse!("{name} has no cut {id}; `gpupower domain list` shows the cuts")
        }
        Some(_) if limit.is_finite() => {
            format!("dropped {listed}, which leaves {name} at {limit} W")
        }
        Some(_) => format!("dropped {listed}, which leaves {name} without a limit"),
        None if dropped.is_empty() => format!("reset {name}, which had no cuts"),
        None => format!("reset {name} to the topology's limit, and dropped {listed}"),
    };
    let mut pending = PendingOperation::new("domain-reset", message);
    if !preview(ledger, &mut pending, limits, domain) {
        pending.operation.status.diag_msg += "; some GPUs stay beneath their floors";
    }
    pending.operation.dry_run = dry_run;
    pending.operation.cuts = dropped;
    if !dry_run {
        ledger.cluster.site.set_cuts(cuts, now);
    }
    Ok(pending)
}

pub fn describe(site: &Site, view: &CutView, now: Timestamp) -> String {
    let times = times_of(site, &view.cut, now);
    format!("cut {} to {} W{times}", view.id, view.limit_w)
}

/// The events keep this text, so it gives dates, and nothing that counts from now.
fn times_of(site: &Site, cut: &Cut, now: Timestamp) -> String {
    let zones = site.settings().cuts.zones();
    let mut text = String::new();
    if let Some(every) = &cut.every {
        let which = if cut.from_ms > now { "next" } else { "now" };
        text += &format!(" {every}, {which}");
    }
    if cut.from_ms > now {
        text += &format!(" from {}", zones.show(cut.from_ms));
    }
    if let Some(until) = cut.until_ms {
        text += &format!(" until {}", zones.show(until));
    }
    text
}

fn nodes_beneath(ledger: &Ledger, domain: DomainId) -> impl Iterator<Item = &NodeEntry> {
    let (cluster, domains) = (&ledger.cluster, BTreeSet::from([domain]));
    let nodes = cluster.nodes.iter();
    nodes.filter(move |node| cluster.site.lies_under(node.topology_id, &domains))
}

/// Notes who would lose what under these limits, and awaits the nodes beneath the domain. Returns whether
/// their floors would fit.
fn preview(
    ledger: &Ledger,
    pending: &mut PendingOperation,
    limits: Vec<f64>,
    domain: DomainId,
) -> bool {
    let trial = Trial::new(ledger, WhatIf::LimitsAre(limits));
    let beneath: Vec<NodeIndex> = nodes_beneath(ledger, domain).map(|it| it.index).collect();
    pending.operation.losses = trial.losses(None);
    pending.awaited = beneath.iter().copied().map(Awaited::node).collect();
    trial.floor_excess(&beneath).is_none()
}

/// Says whether the domain can be brought down to these watts. The operation fails if it cannot.
fn judge(
    ledger: &Ledger,
    pending: &mut PendingOperation,
    domain: DomainId,
    watts: f64,
    floors_fit: bool,
    starts_now: bool,
) {
    let cluster = &ledger.cluster;
    let least = node_loads(cluster, |slot| match cluster.nodes[slot].info.range {
        Some(range) if !is_stuck(ledger, slot, starts_now) => range.min,
        _ => ledger.gate.of(slot).charge,
    });
    let limit = cluster.site.limits_in_force()[domain.index()];
    let missing = cluster.site.excess_at(domain, watts, &least.watts);
    let operation = &mut pending.operation;
    if missing <= 0.0 {
        if !floors_fit && watts <= limit {
            operation.status.diag_msg += "; it can be met, with some GPUs beneath their floors";
        }
        return;
    }
    let mut why = format!(
        "; it cannot be met, and {missing} W are missing with the GPUs as low as they can go"
    );
    let stuck = nodes_beneath(ledger, domain).filter(|node| {
        let mut slots = node.slots();
        !node.absent
            && (node.driver.is_none() || slots.any(|(slot, _)| is_stuck(ledger, slot, starts_now)))
    });
    let stuck = fold(stuck.map(|node| &node.name));
    if !stuck.is_empty() {
        why += &format!(" (those of {stuck} cannot be lowered; `gpupower status` says why)");
    }
    why += if operation.dry_run {
        ". It would be applied as far as it can be; power nodes down to save the rest"
    } else {
        ". It is applied as far as it can be; power nodes down to save the rest"
    };
    pending.event += &why;
    operation.status.diag_msg += &why;
    operation.status.ok = false;
    operation.missing_w = Some(round_down(missing) as u64);
}

/// Whether a GPU stays at its charge. A node that is silent today may be back for a later cut.
fn is_stuck(ledger: &Ledger, slot: GpuSlot, starts_now: bool) -> bool {
    let cluster = &ledger.cluster;
    let is_fixed_load = if cluster.maintenance.of(slot.0).is_some() {
        !handover::can_be_lowered(ledger, slot)
    } else {
        ledger.plan.of(slot).fitted.is_none() && !ledger.gate.is_warming_up()
    };
    cluster.chosen_mode_of(&cluster.nodes[slot.0]) != Mode::Enforce || starts_now && is_fixed_load
}
