//! The commands for the whole site: its modes and steering, and forgetting nodes.

use std::time::Duration;

use libpower::hostlist::fold;
use libpower::protocol::sync::Mode;
use libpower::units::Timestamp;

use crate::operations::{Awaited, PendingOperation};
use crate::{Ledger, Result};

/// A node that was forgotten by mistake gets this long to say that it is alive, before its watts go to others.
const TIME_TO_OBJECT: Duration = Duration::from_secs(2);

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
            "steering is off in gpupowerd's config; set enabled = true under [steering], and \
             run `gpupower config reload`"
        );
    }
    ledger.cluster.site.set_steering(on);
    let message = format!("turned steering {}", if on { "on" } else { "off" });
    let mut pending = PendingOperation::new("steering", message);
    if !on {
        pending.operation.losses = crate::views::losses_without_steering(ledger);
    }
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
    let nodes = cluster.nodes.all_known(names)?;
    if let Some(node) = nodes
        .iter()
        .find(|it| cluster.maintenance.of(**it).is_some())
    {
        let name = &cluster.nodes[*node].name;
        refuse!("{name} is in maintenance; run `gpupower maintenance end -n {name}` first");
    }
    for node in nodes {
        if cluster.agent_is_alive(&cluster.nodes[node], now) {
            ledger.gate.pause_raises(now + TIME_TO_OBJECT);
        }
        cluster.mark_absent(node, now);
        cluster.nodes.forget_gpus(node);
    }
    cluster.site.follow_nodes(&cluster.nodes, now);
    let names = fold(names);
    let message =
        format!("forgot {names}: the budget counts nothing for it until it reports again");
    Ok(PendingOperation::new("node-forget", message))
}
