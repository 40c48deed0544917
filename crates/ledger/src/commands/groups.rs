//! `gpupower resource-group`: what each change makes of an admin's group.

use std::collections::BTreeMap;

use libpower::hostlist::fold;
use libpower::protocol::entity::Entity;
use libpower::protocol::groups::{GroupChange, GroupSpec, GroupUpdate, Terms};
use libpower::protocol::operation::OperationStatus;
use libpower::text::{is_plain_name, quote};

use super::group_change::{Proposal, carry_out};
use crate::groups::{AdminGroup, Member, Phase};
use crate::jobs::JOB_GROUP_PREFIX;
use crate::operations::PendingOperation;
use crate::{Ledger, Refusal, Result};

pub fn change(
    ledger: &mut Ledger,
    name: &str,
    change: GroupChange,
    terms: Terms,
) -> Result<PendingOperation> {
    let proposal = match change {
        GroupChange::Create(spec) => return create(ledger, name, spec, terms),
        GroupChange::Add(entities) => add(ledger, settled(ledger, name)?, entities, terms),
        GroupChange::Remove(entities) => remove(ledger, settled(ledger, name)?, entities),
        GroupChange::Activate => activate(ledger, settled(ledger, name)?, terms)?,
        GroupChange::Update(change) => update(ledger, settled(ledger, name)?, change, terms)?,
        GroupChange::Delete => delete(ledger.cluster.admin_group_named(name)?.clone())?,
    };
    carry_out(ledger, proposal, terms)
}

/// A copy of a group that is not between two phases.
fn settled(ledger: &Ledger, name: &str) -> Result<AdminGroup> {
    let group = ledger.cluster.admin_group_named(name)?;
    group.check_settled()?;
    Ok(group.clone())
}

fn create(
    ledger: &mut Ledger,
    name: &str,
    mut spec: GroupSpec,
    terms: Terms,
) -> Result<PendingOperation> {
    if !is_plain_name(name) || name.starts_with(JOB_GROUP_PREFIX) {
        refuse!(
            "{} cannot name a resource group; use up to 128 letters, digits, '-', '_' and '.', and \
             leave the prefix {JOB_GROUP_PREFIX} to jobs",
            quote(name)
        );
    }
    if ledger.cluster.groups.named(name).is_some() {
        refuse!("resource group {name} already exists");
    }
    let bundle = bundle_name(ledger, spec.bundle.as_deref())?;
    let message = format!(
        "created resource group {name} with bundle {bundle} and priority {}",
        spec.priority
    );
    spec.bundle = Some(bundle);
    let mut pending = PendingOperation::new("create", message);
    pending.operation.dry_run = terms.dry_run;
    if !terms.dry_run {
        let group = AdminGroup {
            id: ledger.new_group_id(),
            name: name.to_owned(),
            admitted: false,
            spec,
            phase: Phase::Inactive,
            members: BTreeMap::new(),
        };
        pending.group = Some(group.id);
        ledger.cluster.put_group(group);
    }
    Ok(pending)
}

fn add(ledger: &Ledger, mut group: AdminGroup, entities: Vec<Entity>, terms: Terms) -> Proposal {
    let is_active = group.phase == Phase::Active;
    let mut scope = by_node(entities);
    let rejected = reject(&mut scope, |node, member| {
        check_addition(ledger, &group, is_active, node, member)
    });
    for (node, added) in &scope {
        let mut member = added.clone();
        member.yielding = is_active && !terms.allow_reprovision;
        group.add(node, member);
    }
    let message = format!("added {} to resource group {}", listed(&scope), group.name);
    Proposal {
        group,
        operation_type: "add",
        message,
        scope,

        rejected,
    }
}

fn remove(ledger: &Ledger, mut group: AdminGroup, entities: Vec<Entity>) -> Proposal {
    let mut scope = by_node(entities);
    let rejected = reject(&mut scope, |node, removed| match group.members.get(node) {
        Some(member) if member.overlaps(removed) => Ok(()),
        _ => Err(Refusal(format!("not in resource group {}", group.name))),
    });
    for (name, removed) in &scope {
        let node = ledger.cluster.nodes.named(name);
        group.remove(name, node.map_or(&[], |node| &node.gpus), removed);
    }
    let message = format!(
        "removed {} from resource group {}",
        listed(&scope),
        group.name
    );
    Proposal {
        group,
        operation_type: "remove",
        message,
        scope,
        rejected,
    }
}

fn activate(ledger: &Ledger, mut group: AdminGroup, terms: Terms) -> Result<Proposal> {
    if group.phase == Phase::Active {
        refuse!("resource group {} is already active", group.name);
    }
    for (node, member) in &group.members {
        check_addition(ledger, &group, true, node, member)
            .map_err(|why| Refusal(format!("{node}: {why}")))?;
    }
    group.phase = Phase::Activating;
    for member in group.members.values_mut() {
        member.yielding = !terms.allow_reprovision;
    }
    let message = format!("activated resource group {}", group.name);
    Ok(Proposal::new(group, "activate", message))
}

fn update(
    ledger: &Ledger,
    mut group: AdminGroup,
    update: GroupUpdate,
    terms: Terms,
) -> Result<Proposal> {
    let spec = &mut group.spec;
    let has_new_bundle = update.bundle.is_some() || update.use_default_bundle;
    if has_new_bundle {
        spec.bundle = Some(bundle_name(ledger, update.bundle.as_deref())?);
    }
    spec.priority = update.priority.unwrap_or(spec.priority);
    spec.profiles = update.profiles.unwrap_or(spec.profiles);
    spec.shared_gpu = update.shared_gpu.unwrap_or(spec.shared_gpu);
    spec.prs_enabled = update.prs_enabled.unwrap_or(spec.prs_enabled);
    for member in group.members.values_mut() {
        member.yielding &= !terms.allow_reprovision;
        // Limits that were spread within the old bundle's budget say nothing of the new one.
        if has_new_bundle {
            member.pinned.clear();
        }
    }
    let message = format!(
        "updated resource group {}: bundle {}, priority {}, profiles [{}]",
        group.name,
        spec.bundle.as_deref().unwrap_or_default(),
        spec.priority,
        spec.profiles
    );
    Ok(Proposal::new(group, "update", message))
}

/// A deletion may interrupt an activation.
fn delete(mut group: AdminGroup) -> Result<Proposal> {
    if group.phase != Phase::Activating {
        group.check_settled()?;
    }
    group.phase = Phase::Deactivating;
    let message = format!("deleted resource group {}", group.name);
    Ok(Proposal::new(group, "delete", message))
}

/// The named bundle as the config spells it, or else the default one.
fn bundle_name(ledger: &Ledger, name: Option<&str>) -> Result<String> {
    let policy = &ledger.cluster.policy;
    let bundle = match name {
        Some(name) => policy.bundle(name).map_err(Refusal::of)?,
        None => policy.default_bundle(),
    };
    Ok(bundle.name.clone())
}

fn by_node(entities: Vec<Entity>) -> BTreeMap<String, Member> {
    let mut members = BTreeMap::<String, Member>::new();
    for Entity { node, gpus } in entities {
        let named = Member {
            gpus,
            ..Member::default()
        };
        members
            .entry(node)
            .and_modify(|member| member.join(&named))
            .or_insert(named);
    }
    members
}

/// Takes the nodes that fail `check` out of `members`, and returns why each failed.
fn reject(
    members: &mut BTreeMap<String, Member>,
    check: impl Fn(&str, &Member) -> Result<()>,
) -> BTreeMap<String, OperationStatus> {
    let mut rejected = BTreeMap::new();
    for (node, member) in members.iter() {
        if let Err(Refusal(why)) = check(node, member) {
            rejected.insert(node.clone(), OperationStatus::failed(why));
        }
    }
    members.retain(|node, _| !rejected.contains_key(node));
    rejected
}

fn check_addition(
    ledger: &Ledger,
    group: &AdminGroup,
    will_be_active: bool,
    name: &str,
    added: &Member,
) -> Result<()> {
    let node = ledger.cluster.nodes.known(name)?;
    if node.driver.is_some()
        && let Some(index) = node.first_missing(&added.gpus)
    {
        refuse!("the node has no GPU {index}; `gpupower gpus -n {name}` lists them");
    }
    if !will_be_active {
        return Ok(());
    }
    ledger.partitioning.refuse_while_changing(node)?;
    for tenant in ledger.cluster.groups.tenants(node) {
        let (other, member) = (tenant.group, tenant.member);
        let taken = if other.is_active() {
            member
        } else {
            &member.assigned_part()
        };
        if other.id != group.id && taken.overlaps(added) {
            let name = &other.name;
            return Err(Refusal(if other.phase == Phase::Inactive {
                format!("its GPUs are assigned to resource group {name}; unassign them first")
            } else {
                format!(
                    "its GPUs are in the active resource group {name}; remove them from that first"
                )
            }));
        }
    }
    Ok(())
}

fn listed(members: &BTreeMap<String, Member>) -> String {
    if members.is_empty() {
        "nothing".to_owned()
    } else {
        fold(members.keys())
    }
}
