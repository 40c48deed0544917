//! Admins' groups, as the sum of their changes. A strict change that fails is struck out, and no other with it.

use std::collections::BTreeMap;

use ledger::{Ledger, views};
use libpower::protocol::groups::{GroupChange, Terms};
use libpower::protocol::operation::{Operation, OperationId};
use libpower::units::{Priority, Watts};

use crate::site::NODES;

#[derive(Clone, Debug, PartialEq)]
pub enum GroupOrder {
    Change(GroupChange),
    /// The limits that `gpu-policy` has set on a node.
    Pin(String, Vec<Watts>),
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    order: GroupOrder,
    terms: Terms,
    /// A strict change's operation, until that has ended.
    open: Option<OperationId>,
}

#[derive(Debug, Default)]
pub struct Group {
    pub priority: Priority,
    bundle: String,
    is_active: bool,
    /// Its floor is its target, and its changes are strict.
    pub is_rigid: bool,
    /// Some of it may grow only into what no other group wants.
    pub may_yield: bool,
    /// Each with the limits of its GPUs, if those were set.
    pub nodes: BTreeMap<String, Option<Vec<Watts>>>,
}

impl Group {
    fn of(entries: &[Entry]) -> Group {
        let mut group = Group::default();
        for entry in entries {
            group.may_yield |= !entry.terms.allow_reprovision;
            match &entry.order {
                GroupOrder::Change(change) => group.change(change),
                GroupOrder::Pin(node, limits) => {
                    group.nodes.insert(node.clone(), Some(limits.clone()));
                }
            }
        }
        group
    }

    fn change(&mut self, change: &GroupChange) {
        match change {
            GroupChange::Create(spec) => {
                self.priority = spec.priority;
                self.bundle = spec.bundle.clone().unwrap();
                self.is_rigid = !spec.dpm_enable;
            }
            GroupChange::Add(entities) => {
                self.nodes.entry(entities[0].node.clone()).or_default();
            }
            GroupChange::Remove(entities) => drop(self.nodes.remove(&entities[0].node)),
            GroupChange::Activate => self.is_active = true,
            GroupChange::Update(update) => {
                self.priority = update.priority.unwrap_or(self.priority);
                if let Some(bundle) = &update.bundle {
                    self.bundle.clone_from(bundle);
                    self.nodes.values_mut().for_each(|pins| *pins = None);
                }
            }
            GroupChange::Delete => unreachable!("a deleted group has no entries"),
        }
    }
}

/// By name, oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Groups(BTreeMap<&'static str, Vec<Entry>>);

impl Groups {
    /// Takes a change that was not refused.
    pub fn add(&mut self, name: &'static str, order: GroupOrder, terms: Terms, answer: &Operation) {
        if order == GroupOrder::Change(GroupChange::Delete) {
            self.0.remove(name);
            return;
        }
        // Each change names one node, so one that leaves a node out does nothing.
        if answer.node_statuses.values().any(|status| !status.ok) {
            return;
        }
        let entries = self.0.entry(name).or_default();
        let asks_for_power = matches!(
            order,
            GroupOrder::Change(
                GroupChange::Add(_) | GroupChange::Activate | GroupChange::Update(_)
            )
        );
        let is_strict = asks_for_power && (terms.strict || Group::of(entries).is_rigid);
        let open = is_strict.then(|| answer.operation_id.clone());
        entries.push(Entry { order, terms, open });
    }

    pub fn has_open_undo(&self) -> bool {
        self.0.values().flatten().any(|entry| entry.open.is_some())
    }

    /// Asks how the strict changes have gone, as their admins do. Returns how many have just failed.
    pub fn follow(&mut self, ledger: &Ledger) -> usize {
        let mut failures = 0;
        for entries in self.0.values_mut() {
            entries.retain_mut(|entry| {
                let Some(id) = &entry.open else { return true };
                let operation = views::operation(ledger, id);
                let operation = operation.unwrap_or_else(|why| panic!("rule 7: {why}"));
                if operation.completed {
                    entry.open = None;
                }
                let has_failed = operation.completed && !operation.status.ok;
                failures += usize::from(has_failed);
                !has_failed
            });
        }
        failures
    }

    pub fn active_on(&self, node: usize) -> Option<(&'static str, Group)> {
        let mut groups = self.0.iter().map(|(name, it)| (*name, Group::of(it)));
        groups.find(|(_, group)| group.is_active && group.nodes.contains_key(NODES[node]))
    }

    pub fn check(&self, ledger: &Ledger, rule: &str) {
        let mut ordered = BTreeMap::new();
        for (name, entries) in &self.0 {
            let group = Group::of(entries);
            let nodes = Vec::from_iter(group.nodes.into_keys());
            let settings = (group.priority, group.bundle, group.is_active, nodes);
            ordered.insert((*name).to_owned(), settings);
        }
        let mut shown = BTreeMap::new();
        for group in views::groups(ledger, false) {
            if group.job_id.is_none() && group.activation_status != "deactivating" {
                let is_active = group.activation_status != "inactive";
                let (bundle, nodes) = (group.policy_bundle, group.resource_names);
                shown.insert(group.group_name, (group.priority, bundle, is_active, nodes));
            }
        }
        assert_eq!(shown, ordered, "{rule}: the groups");
    }
}
