//! `gpu-policy`: limits for single GPUs, within their group's budget.

use std::collections::{BTreeMap, BTreeSet};

use libpower::hostlist::fold;
use libpower::protocol::groups::GpuPolicy;
use libpower::protocol::operation::GpuPolicyResult;
use libpower::run::GroupId;
use libpower::topology::round_up;
use libpower::units::{Amount, GpuIndex, Watts};

use crate::cluster::Cluster;
use crate::gpu_ref::gpus_of;
use crate::groups::{AdminGroup, Phase};
use crate::loads::node_loads;
use crate::node_index::{GpuSlot, NodeIndex};
use crate::nodes::NodeEntry;
use crate::operations::{Awaited, PendingOperation};
use crate::{Ledger, Refusal, Result};

/// One GPU's new limit.
struct Pin<'a> {
    group: &'a AdminGroup,
    node: &'a NodeEntry,
    slot: GpuSlot,
    gpu: GpuIndex,
    minimum: Watts,
    asked: Watts,
    limit: Watts,
}

impl Pin<'_> {
    fn result(&self) -> GpuPolicyResult {
        let asked = self.asked;
        let mut diag_msg = String::new();
        if self.limit != asked {
            diag_msg = format!("{asked} was fitted to the GPU's range and the group's budget");
        }
        GpuPolicyResult {
            resource_name: self.node.name.clone(),
            gpu_id: self.gpu,
            ok: true,
            set_limit: self.limit,
            diag_msg,
        }
    }
}

pub fn set(ledger: &mut Ledger, policies: &[GpuPolicy], dry_run: bool) -> Result<PendingOperation> {
    let nodes = fold(policies.iter().map(|policy| &policy.node));
    let mut pending = PendingOperation::new("gpu-policy", format!("set GPU limits on {nodes}"));
    let mut pins = Vec::new();
    let mut seen = BTreeSet::new();
    for policy in policies {
        let node = ledger.cluster.nodes.known(&policy.node)?;
        if !seen.insert(node.index) {
            refuse!("{} is given twice; give each node once", node.name);
        }
        let own = pins_for(ledger, node, &policy.limits)?;
        pending.awaited.push(Awaited {
            node: node.index,
            gpus: Some(own.iter().map(|pin| pin.gpu).collect()),
        });
        pins.extend(own);
    }
    fit_to_group_budgets(&ledger.cluster, &mut pins);
    check_domains(ledger, &pins)?;

    let limits = Vec::from_iter(pins.iter().map(|pin| pin.limit.0.to_string()));
    pending.event += &format!(": {} W", limits.join(","));
    pending.operation.dry_run = dry_run;
    pending.operation.results = pins.iter().map(Pin::result).collect();
    if !dry_run {
        for group in groups_with(&pins) {
            ledger.cluster.put_group(group);
        }
    }
    Ok(pending)
}

fn pins_for<'a>(
    ledger: &'a Ledger,
    node: &'a NodeEntry,
    limits: &[Amount],
) -> Result<Vec<Pin<'a>>> {
    let mut gpus = Vec::new();
    for gpu in gpus_of(ledger, node) {
        if let Some(group) = gpu.admin_group()
            && group.phase == Phase::Active
            && let Some(bounds) = ledger.cluster.bounds_of(node, gpu.entry)
        {
            ledger.operations.refuse_while_undoable(group)?;
            gpus.push((gpu, group, bounds));
        }
    }
    let name = &node.name;
    if gpus.is_empty() {
        refuse!(
            "{name} has no GPU in an admin's active resource group; add it to one, and activate that"
        );
    }
    if gpus.len() != limits.len() {
        refuse!(
            "{name} has {} GPUs in active resource groups, and {} limits were given; list one for \
             each, in index order",
            gpus.len(),
            limits.len()
        );
    }
    let pins = gpus
        .into_iter()
        .zip(limits)
        .map(|((gpu, group, bounds), amount)| {
            let asked = amount.of(bounds.full);
            let limit = bounds.range.clamp(asked.min(bounds.ceiling));
            Pin {
                group,
                node,
                slot: gpu.slot,
                gpu: gpu.entry.info.index,
                minimum: bounds.range.min,
                asked,
                limit,
            }
        });
    Ok(pins.collect())
}

/// Copies of the groups, with these limits in them.
fn groups_with(pins: &[Pin]) -> Vec<AdminGroup> {
    let mut groups = BTreeMap::new();
    for pin in pins {
        let old = pin.group;
        let group = groups.entry(old.id).or_insert_with(|| old.clone());
        let member = group.members.entry(pin.node.name.clone()).or_default();
        member.pinned.insert(pin.gpu, pin.limit);
    }
    groups.into_values().collect()
}

/// Shrinks limits that together exceed their budget, each by the same share of its height above the minimum.
/// A group that shares its GPUs has one budget, and any other has one on each node.
fn fit_to_group_budgets(cluster: &Cluster, pins: &mut [Pin]) {
    let mut budgets: BTreeMap<(GroupId, Option<NodeIndex>), Vec<&mut Pin>> = BTreeMap::new();
    for pin in pins {
        let only_node = if pin.group.spec.shared_gpu {
            None
        } else {
            Some(pin.node.index)
        };
        let key = (pin.group.id, only_node);
        budgets.entry(key).or_default().push(pin);
    }
    for ((_, only_node), pins) in budgets {
        let updated = BTreeSet::from_iter(pins.iter().map(|pin| pin.node.index));
        let minimums: Watts = pins.iter().map(|pin| pin.minimum).sum();
        let room = budget_left(cluster, pins[0].group, only_node, &updated).above(minimums);
        let wanted: Watts = pins.iter().map(|pin| pin.limit.above(pin.minimum)).sum();
        if wanted > room {
            for pin in pins {
                let height = u64::from(pin.limit.above(pin.minimum).0) * u64::from(room.0)
                    / u64::from(wanted.0);
                pin.limit = Watts(pin.minimum.0 + height as u32);
            }
        }
    }
}

/// The bundle's targets over the group or one node of it, less what the nodes outside this update have.
fn budget_left(
    cluster: &Cluster,
    group: &AdminGroup,
    only_node: Option<NodeIndex>,
    updated: &BTreeSet<NodeIndex>,
) -> Watts {
    let mut budget = Watts(0);
    let mut taken = Watts(0);
    for (name, member) in &group.members {
        let Some(node) = cluster.nodes.named(name) else {
            continue;
        };
        if only_node.is_some_and(|only| only != node.index) {
            continue;
        }
        for gpu in node.gpus.iter().filter(|it| member.includes(it.info.index)) {
            let range = cluster.bundle_range(group, node, gpu);
            let target = range.map_or(Watts(0), |range| range.target);
            budget.0 += target.0;
            if !updated.contains(&node.index) {
                taken.0 += member.pinned.get(&gpu.info.index).unwrap_or(&target).0;
            }
        }
    }
    budget.above(taken)
}

/// An update takes nothing from any other GPU, so it must fit beside what they have.
fn check_domains(ledger: &Ledger, pins: &[Pin]) -> Result<()> {
    let site = &ledger.cluster.site;
    let before = site.loads(&node_loads(&ledger.cluster, |slot| planned_watts(ledger, slot)).watts);
    let mut after = before.clone();
    for pin in pins {
        if let Some(id) = pin.node.topology_id {
            let old = planned_watts(ledger, pin.slot);
            after.add(id, pin.limit.as_f64() - old.as_f64());
        }
    }
    let mut made_worse = after.excesses();
    made_worse.retain(|excess| after.headroom(excess.domain) < before.headroom(excess.domain));
    let Some(worst) = made_worse.iter().max_by(|a, b| a.watts.total_cmp(&b.watts)) else {
        return Ok(());
    };
    let domain = site.domain_name(worst.domain);
    let headline = if pins.iter().any(|pin| pin.group.spec.shared_gpu) {
        format!("shared-GPU update violates topology constraint at device:{domain}")
    } else {
        "response violates topology constraints".to_owned()
    };
    Err(Refusal(format!(
        "{headline}; {} W are missing at {domain}. Ask for less, lower other GPUs under {domain} in \
         the same call, or raise its limit",
        round_up(worst.watts)
    )))
}

fn planned_watts(ledger: &Ledger, slot: GpuSlot) -> Watts {
    let fitted = ledger.plan.of(slot).fitted;
    fitted.map_or(ledger.gate.of(slot).charge, |planned| planned.watts)
}
