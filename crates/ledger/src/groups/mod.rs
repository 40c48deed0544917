//! The resource groups that admins have made. Jobs' groups are in `jobs`.

mod group;
mod member;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};

use libpower::run::GroupId;

use crate::change::Change;
use crate::node_index::PerNode;
use crate::nodes::{NodeEntry, Nodes};

pub use group::{AdminGroup, Phase, Tenant};
pub use member::{Member, Partition};

#[derive(Clone, Debug, Default)]
pub struct Groups {
    groups: BTreeMap<GroupId, AdminGroup>,
    by_name: HashMap<String, GroupId>,
    /// The active groups on each node, then the others that were assigned a part of it.
    tenants: PerNode<Vec<GroupId>>,
    changes: Vec<Change>,
}

impl Groups {
    pub fn get(&self, id: GroupId) -> Option<&AdminGroup> {
        self.groups.get(&id)
    }

    pub fn named(&self, name: &str) -> Option<&AdminGroup> {
        self.get(*self.by_name.get(name)?)
    }

    pub fn iter(&self) -> impl Iterator<Item = &AdminGroup> {
        self.groups.values()
    }

    /// The active groups on a node, then the others that were assigned a part of it.
    pub fn tenants(&self, node: &NodeEntry) -> impl Iterator<Item = Tenant<'_>> {
        self.tenants[node.index]
            .iter()
            .filter_map(|id| self.get(*id)?.on(node))
    }

    pub fn active_on(&self, node: &NodeEntry) -> impl Iterator<Item = Tenant<'_>> {
        self.tenants(node).filter(|it| it.group.is_active())
    }

    /// Adds a group, or replaces the one with its id.
    pub fn put(&mut self, group: AdminGroup, nodes: &Nodes) {
        self.remove(group.id, nodes);
        for (name, member) in &group.members {
            let Some(node) = nodes.named(name) else {
                continue;
            };
            if group.is_active() {
                let at = self.active_on(node).count();
                self.tenants[node.index].insert(at, group.id);
                self.changes.push(Change::Demands(node.index));
            } else if member.has_assignments() {
                self.tenants[node.index].push(group.id);
            }
        }
        self.by_name.insert(group.name.clone(), group.id);
        self.groups.insert(group.id, group);
    }

    pub fn remove(&mut self, id: GroupId, nodes: &Nodes) {
        self.changes.push(Change::GroupRow(id));
        let Some(group) = self.groups.remove(&id) else {
            return;
        };
        self.by_name.remove(&group.name);
        for node in nodes.among(group.members.keys()) {
            self.tenants[node.index].retain(|tenant| *tenant != id);
            if group.is_active() {
                self.changes.push(Change::Demands(node.index));
            }
        }
    }

    pub fn amend(&mut self, id: GroupId, nodes: &Nodes, amend: impl FnOnce(&mut AdminGroup)) {
        if let Some(mut group) = self.get(id).cloned() {
            amend(&mut group);
            self.put(group, nodes);
        }
    }

    pub fn mark_admitted(&mut self, id: GroupId) {
        if let Some(group) = self.groups.get_mut(&id) {
            group.admitted = true;
            self.changes.push(Change::GroupRow(id));
        }
    }

    pub fn stop_yielding(&mut self, id: GroupId, nodes: &Nodes) {
        self.amend(id, nodes, |group| {
            for member in group.members.values_mut() {
                member.yielding = false;
            }
        });
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}
