//! What admins do to resource groups.

use std::collections::BTreeMap;

use libpower::hostlist::fold;
use libpower::protocol::entity::Entity;
use libpower::protocol::groups::{GroupChange, GroupSpec, Terms};
use libpower::protocol::operation::{Operation, OperationStatus};
use libpower::run::GroupId;
use libpower::text::{is_plain_name, quote};
use libpower::units::Watts;

use crate::group::{AdminGroup, Group, Member, Owner, Phase};
use crate::jobs::JOB_GROUP_PREFIX;
use crate::node::{GpuEntry, NodeEntry};
use crate::operations::Made;
use crate::{Actor, Ledger, Refusal};

/// A group as a change would leave it.
pub(super) struct Proposal {
    pub group: AdminGroup,
    pub kind: &'static str,
    pub message: String,
    /// The GPUs that the change is about.
    pub scope: BTreeMap<String, Member>,
    /// Whether those GPUs are to get power, not to give it up.
    pub asks_for_power: bool,
    pub rejected: BTreeMap<String, OperationStatus>,
}

impl Ledger {
    pub fn change_group(
        &mut self,
        name: &str,
        change: GroupChange,
        terms: Terms,
        actor: Actor,
    ) -> Result<Operation, Refusal> {
        if let GroupChange::Create(spec) = change {
            return self.create_group(name, spec, terms, actor);
        }
        let (id, old) = self.admin_group_named(name)?;
        let proposal = self.propose(id, name, old.clone(), change, terms)?;
        self.carry_out(name, proposal, terms, actor)
    }

    /// Puts a proposal in its group's place, unless the budget or the terms forbid it.
    pub(super) fn carry_out(
        &mut self,
        name: &str,
        mut proposal: Proposal,
        terms: Terms,
        actor: Actor,
    ) -> Result<Operation, Refusal> {
        let (id, old) = self.admin_group_named(name)?;
        let terms = Terms {
            strict: terms.strict || !old.spec.dpm_enable,
            ..terms
        };
        let was_active = old.phase != Phase::Inactive;
        if proposal.asks_for_power
            && terms.strict
            && let Some((node, status)) = proposal.rejected.first_key_value()
        {
            return Err(Refusal(format!("{node}: {}", status.diag_msg)));
        }

        self.refit(actor.now);
        let is_live = was_active || proposal.group.phase == Phase::Activating;
        let nodes = if is_live {
            self.places_of(&proposal.scope)
        } else {
            Vec::new()
        };
        let places: Vec<usize> = nodes.iter().map(|(place, _)| *place).collect();
        let floors_before = self.floors_of(id, &places);
        let old = self.amend_admin_group(id, actor.now, |admin| *admin = proposal.group.clone());

        let trial = self.trial();
        let is_its =
            |_: &NodeEntry, gpu: &GpuEntry| gpu.live.claim.is_some_and(|claim| claim.group == id);
        let losses = self.losses(&trial, is_its);
        let objection = proposal.asks_for_power.then(|| {
            let floors = (self.floors_of(id, &places) > floors_before)
                .then(|| self.floor_excess(&trial, &places))
                .flatten();
            let in_scope = |node: &NodeEntry, gpu: &GpuEntry| {
                is_its(node, gpu) && proposal.scope[&node.name].includes(gpu.info.index)
            };
            let target = || {
                terms
                    .strict
                    .then(|| self.shortfall(&trial, &places, in_scope))
                    .flatten()
            };
            let victim = || losses.first().filter(|_| !terms.allow_reprovision);
            floors
                .map(|why| {
                    format!(
                        "{why}. Remove GPUs, choose a bundle with a lower floor, or raise the \
                         limit"
                    )
                })
                .or_else(|| {
                    target().map(|why| {
                        format!(
                            "the strict policy cannot be met: {why}. Drop --strict-policy, choose \
                             a lower bundle, or give the group a smaller --priority number"
                        )
                    })
                })
                .or_else(|| {
                    victim().map(|loss| {
                        format!(
                            "it would take {} from {}, and reprovisioning is not allowed. Drop \
                             --allow-reprovision=false, or free power first",
                            loss.lost_w, loss.group
                        )
                    })
                })
        });
        let objection = objection.flatten();
        if objection.is_some() || terms.dry_run {
            self.put_group(id, old.clone(), actor.now);
        }
        if let Some(objection) = objection {
            return Err(Refusal(format!(
                "resource group {name} is unchanged: {objection}"
            )));
        }

        if !is_live {
            proposal.rejected.extend(
                proposal
                    .scope
                    .into_keys()
                    .map(|node| (node, OperationStatus::ok("recorded; the group is inactive"))),
            );
        }
        if !terms.dry_run {
            self.log(actor, proposal.message.clone());
        }
        let mut made = Made {
            group: Some(id),
            nodes,
            ..Made::new(proposal.kind, proposal.message)
        };
        made.undo = old.filter(|_| terms.strict && proposal.asks_for_power);
        made.operation = Operation {
            dry_run: terms.dry_run,
            node_statuses: proposal.rejected,
            losses,
            ..made.operation
        };
        Ok(self.track(made, actor.now))
    }

    fn floors_of(&self, id: GroupId, places: &[usize]) -> Watts {
        let claims = places
            .iter()
            .flat_map(|place| &self.nodes[*place].gpus)
            .filter_map(|gpu| gpu.live.claim);
        claims
            .filter(|claim| claim.group == id)
            .map(|claim| claim.floor)
            .sum()
    }

    fn bundle_name(&self, name: Option<&str>) -> Result<Option<String>, Refusal> {
        let bundle = name.map_or(Ok(self.policy.default_bundle()), |name| {
            self.policy.bundle(name)
        });
        Ok(Some(
            bundle
                .map_err(|error| Refusal(error.to_string()))?
                .name
                .clone(),
        ))
    }

    fn create_group(
        &mut self,
        name: &str,
        spec: GroupSpec,
        terms: Terms,
        actor: Actor,
    ) -> Result<Operation, Refusal> {
        if !is_plain_name(name) || name.starts_with(JOB_GROUP_PREFIX) {
            return Err(Refusal(format!(
                "{} cannot name a resource group; use up to 128 letters, digits, '-', '_' and \
                 '.', and leave the prefix {JOB_GROUP_PREFIX} to jobs",
                quote(name)
            )));
        }
        if self.group_names.contains_key(name) {
            return Err(Refusal(format!("resource group {name} already exists")));
        }
        let spec = GroupSpec {
            bundle: self.bundle_name(spec.bundle.as_deref())?,
            ..spec
        };
        let message = format!(
            "created resource group {name} with bundle {} and priority {}",
            spec.bundle.as_deref().unwrap_or_default(),
            spec.priority
        );
        let mut made = Made::new("create", message.clone());
        made.operation.dry_run = terms.dry_run;
        if !terms.dry_run {
            let id = self.new_group_id();
            let owner = Owner::Admin(AdminGroup {
                spec,
                phase: Phase::Inactive,
                members: BTreeMap::new(),
            });
            self.put_group(
                id,
                Some(Group {
                    id,
                    name: name.to_owned(),
                    admitted: false,
                    owner,
                }),
                actor.now,
            );
            self.log(actor, message);
            made.group = Some(id);
        }
        Ok(self.track(made, actor.now))
    }

    fn propose(
        &self,
        id: GroupId,
        name: &str,
        mut group: AdminGroup,
        change: GroupChange,
        terms: Terms,
    ) -> Result<Proposal, Refusal> {
        let may_interrupt = change == GroupChange::Delete && group.phase == Phase::Activating;
        if !may_interrupt {
            group.check_settled(name)?;
        }
        let mut rejected = BTreeMap::new();
        let mut scope = group.members.clone();
        let (kind, message, asks_for_power) = match change {
            GroupChange::Add(entities) => {
                (scope, rejected) = self.sort_entities(entities, |node, member| {
                    self.check_addition(id, group.phase, node, member)
                });
                for (node, added) in &scope {
                    let new = Member {
                        yielding: !terms.allow_reprovision && group.phase == Phase::Active,
                        ..added.clone()
                    };
                    group
                        .members
                        .entry(node.clone())
                        .and_modify(|member| member.join(added))
                        .or_insert(new);
                }
                (
                    "add",
                    format!("added {} to resource group {name}", listed(&scope)),
                    true,
                )
            }
            GroupChange::Remove(entities) => {
                let is_member = |node: &str, gpus: &Member| match group.members.get(node) {
                    Some(member) if member.overlaps(gpus) => Ok(()),
                    _ => Err(Refusal(format!("not in resource group {name}"))),
                };
                (scope, rejected) = self.sort_entities(entities, is_member);
                for (node, removed) in &scope {
                    self.remove_member(&mut group, node, removed);
                }
                (
                    "remove",
                    format!("removed {} from resource group {name}", listed(&scope)),
                    false,
                )
            }
            GroupChange::Activate if group.phase == Phase::Active => {
                return Err(Refusal(format!("resource group {name} is already active")));
            }
            GroupChange::Activate => {
                group.phase = Phase::Activating;
                for (node, member) in &mut group.members {
                    member.yielding = !terms.allow_reprovision;
                    self.check_addition(id, Phase::Active, node, member)
                        .map_err(|why| Refusal(format!("{node}: {why}")))?;
                }
                ("activate", format!("activated resource group {name}"), true)
            }
            GroupChange::Update(update) => {
                let spec = &mut group.spec;
                if update.bundle.is_some() || update.use_default_bundle {
                    spec.bundle = self.bundle_name(update.bundle.as_deref())?;
                    // Limits that were spread within the old bundle's budget say nothing of the new one.
                    group
                        .members
                        .values_mut()
                        .for_each(|member| member.pinned.clear());
                }
                spec.priority = update.priority.unwrap_or(spec.priority);
                spec.profiles = update.profiles.unwrap_or(spec.profiles);
                spec.shared_gpu = update.shared_gpu.unwrap_or(spec.shared_gpu);
                spec.prs_enabled = update.prs_enabled.unwrap_or(spec.prs_enabled);
                group
                    .members
                    .values_mut()
                    .for_each(|member| member.yielding &= !terms.allow_reprovision);
                let bundle = spec.bundle.as_deref().unwrap_or_default();
                (
                    "update",
                    format!(
                        "updated resource group {name}: bundle {bundle}, priority {}, profiles \
                         [{}]",
                        spec.priority, spec.profiles
                    ),
                    true,
                )
            }
            GroupChange::Delete => {
                group.phase = Phase::Deactivating;
                ("delete", format!("deleted resource group {name}"), false)
            }
            GroupChange::Create(_) => {
                return Err(Refusal(format!("resource group {name} already exists")));
            }
        };
        self.drop_pins_beyond_budget(&mut group);
        Ok(Proposal {
            group,
            kind,
            message,
            scope,
            asks_for_power,
            rejected,
        })
    }

    /// Joins the entities by node, and sorts the nodes into those that pass `check` and those that do not.
    fn sort_entities(
        &self,
        entities: Vec<Entity>,
        check: impl Fn(&str, &Member) -> Result<(), Refusal>,
    ) -> (BTreeMap<String, Member>, BTreeMap<String, OperationStatus>) {
        let mut members: BTreeMap<String, Member> = BTreeMap::new();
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
        let failures = members.iter().filter_map(|(node, member)| {
            Some((
                node.clone(),
                OperationStatus::failed(check(node, member).err()?.0),
            ))
        });
        let rejected: BTreeMap<String, OperationStatus> = failures.collect();
        members.retain(|node, _| !rejected.contains_key(node));
        (members, rejected)
    }

    fn check_addition(
        &self,
        id: GroupId,
        phase: Phase,
        name: &str,
        member: &Member,
    ) -> Result<(), Refusal> {
        let node = &self.nodes[self.known_node(name)?];
        let is_missing = |index: &&_| {
            node.driver.is_some() && node.gpus.iter().all(|gpu| gpu.info.index != **index)
        };
        if let Some(index) = member.gpus.iter().flatten().find(is_missing) {
            return Err(Refusal(format!(
                "the node has no GPU {index}; `gpupower gpus -n {name}` lists them"
            )));
        }
        if phase != Phase::Active {
            return Ok(());
        }
        self.refuse_while_partitioning(node)?;
        let mut others = self.tenants(node).filter(|(other, ..)| other.id != id);
        let in_the_way =
            others.find(
                |(other, _, taken)| match node.live.admin_groups.contains(&other.id) {
                    true => taken.overlaps(member),
                    false => taken.assigned_part().overlaps(member),
                },
            );
        match in_the_way {
            Some((other, Phase::Inactive, _)) => Err(Refusal(format!(
                "its GPUs are assigned to resource group {}; unassign them first",
                other.name
            ))),
            Some((other, ..)) => Err(Refusal(format!(
                "its GPUs are in the active resource group {}; remove them from that first",
                other.name
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn remove_member(&self, group: &mut AdminGroup, name: &str, removed: &Member) {
        let Some(mut member) = group.members.remove(name) else {
            return;
        };
        let all = || {
            self.node_named(name)
                .into_iter()
                .flat_map(|node| &node.gpus)
                .map(|gpu| gpu.info.index)
                .collect()
        };
        let mut gpus = member.gpus.take().unwrap_or_else(all);
        gpus.retain(|index| !removed.includes(*index));
        member.pinned.retain(|index, _| gpus.contains(index));
        member.assigned.retain(|index| gpus.contains(index));
        member
            .partitions
            .retain(|part| !removed.includes(part.gpu) && !removed.partitions.contains(part));
        if !gpus.is_empty() || !member.partitions.is_empty() {
            group.members.insert(
                name.to_owned(),
                Member {
                    gpus: Some(gpus),
                    ..member
                },
            );
        }
    }
}

fn listed(members: &BTreeMap<String, Member>) -> String {
    if members.is_empty() {
        "nothing".to_owned()
    } else {
        fold(members.keys())
    }
}
