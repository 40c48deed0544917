//! What the server's database would hold, as a log that a crash, a power cut or a backup cuts short.

use std::collections::BTreeMap;

use ledger::{Effects, GrantRow, GroupRow, HistoryEntry, HistoryLookup, NodeRow, SiteRow, Stored};
use libpower::allocation::{AllocationId, EndedBy, NodeAllocation};
use libpower::protocol::sync::{Generation, Term};
use libpower::run::{GroupId, Run};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::orders::Orders;

enum Row {
    Site(Box<SiteRow>),
    Node(Box<NodeRow>),
    Grants(GrantRow),
    Group(GroupId, Option<GroupRow>),
    Run(Box<Run>),
    Allocation(AllocationId, StoredAllocation),
    Operation(u64, Option<Vec<u8>>),
    /// The simulation's own note of what admins may expect of a backup that ends here.
    Orders(Box<Orders>),
    Commit {
        last_group_id: GroupId,
        newest_generation: Generation,
        needs_fsync: bool,
    },
}

#[derive(Clone)]
struct StoredAllocation {
    run: GroupId,
    node: String,
    ended_by: Option<EndedBy>,
}

/// How much of the database a restart finds.
#[derive(Clone, Copy, Debug)]
pub enum Loss {
    Killed,
    PowerCut,
    /// A backup that lacks this many rows.
    Backup(usize),
    /// The admin starts afresh.
    Everything,
}

#[derive(Default)]
pub struct Database {
    rows: Vec<Row>,
    runs: BTreeMap<GroupId, Run>,
    allocations: BTreeMap<AllocationId, StoredAllocation>,
    /// The lock file has counted flushed commits that the database lacks.
    lags_lock_file: bool,
    pub term: Term,
}

/// Drops what is not stored.
fn through_json<T: Serialize + DeserializeOwned>(value: &T) -> T {
    serde_json::from_slice(&serde_json::to_vec(value).unwrap()).unwrap()
}

impl Database {
    fn push(&mut self, row: Row) {
        match &row {
            Row::Run(run) => drop(self.runs.insert(run.id, (**run).clone())),
            Row::Allocation(id, allocation) => {
                let stored = self
                    .allocations
                    .entry(id.clone())
                    .or_insert_with(|| allocation.clone());
                stored.ended_by = allocation.ended_by;
            }
            _ => {}
        }
        self.rows.push(row);
    }

    pub fn note_orders(&mut self, orders: &Orders) {
        self.push(Row::Orders(Box::new(orders.clone())));
    }

    /// Absent in a new database.
    pub fn orders(&self) -> Option<Orders> {
        self.rows.iter().rev().find_map(|row| match row {
            Row::Orders(orders) => Some((**orders).clone()),
            _ => None,
        })
    }

    pub fn store_history(&mut self, history: Vec<HistoryEntry>) {
        for entry in history {
            if let HistoryEntry::Run(run) = entry {
                self.push(Row::Run(Box::new(run)));
            } else if let HistoryEntry::Allocation(run, allocation) = entry {
                let (ended_by, node) = (allocation.ended_by(), allocation.node);
                self.push(Row::Allocation(
                    allocation.id,
                    StoredAllocation {
                        run,
                        node,
                        ended_by,
                    },
                ));
            }
        }
    }

    /// Stores only what the ledger says has changed, so that a change that it forgets to name is lost.
    /// Gives the nodes whose desired state has changed, with their generations.
    pub fn commit(&mut self, effects: Effects) -> Vec<(String, Generation)> {
        self.store_history(effects.history);
        let site = effects.site.map(|site| Row::Site(Box::new(site)));
        let nodes = effects
            .nodes
            .into_iter()
            .map(|node| Row::Node(Box::new(node)));
        let groups = effects
            .groups
            .into_iter()
            .map(|(id, group)| Row::Group(id, group));
        self.rows
            .extend(site.into_iter().chain(nodes).chain(groups));
        self.rows
            .extend(effects.grants.into_iter().map(Row::Grants));
        for (number, operation) in effects.operations {
            let json = operation.map(|it| serde_json::to_vec(&it).unwrap());
            self.push(Row::Operation(number, json));
        }
        self.push(Row::Commit {
            last_group_id: effects.last_group_id,
            newest_generation: effects.newest_generation.unwrap_or_default(),
            needs_fsync: effects.needs_fsync,
        });
        self.lags_lock_file &= !effects.needs_fsync;
        effects.reissued
    }

    pub fn lose(&mut self, loss: Loss) {
        let is_commit = |row: &Row| matches!(row, Row::Commit { .. });
        let needs_fsync = |row: &Row| {
            matches!(
                row,
                Row::Commit {
                    needs_fsync: true,
                    ..
                }
            )
        };
        let mut rows = std::mem::take(&mut self.rows);
        let last = match loss {
            Loss::Killed => rows.iter().rposition(is_commit),
            Loss::PowerCut => rows.iter().rposition(needs_fsync),
            Loss::Backup(lacking) => rows[..rows.len().saturating_sub(lacking)]
                .iter()
                .rposition(is_commit),
            Loss::Everything => return *self = Database::default(),
        };
        // The first commit has the topology.
        let last = last.or(rows.iter().position(is_commit));
        let kept = last.map_or(0, |last| last + 1);
        self.lags_lock_file |= rows.split_off(kept).iter().any(needs_fsync);
        (self.runs, self.allocations) = Default::default();
        rows.into_iter().for_each(|row| self.push(row));
    }

    pub fn load(&self) -> Stored {
        let mut stored = Stored {
            is_restored: self.lags_lock_file,
            term: self.term,
            ..Stored::default()
        };
        let (mut site, mut nodes, mut groups, mut operations) =
            (None, BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        let mut grants = BTreeMap::new();
        for row in &self.rows {
            match row {
                Row::Site(newer) => site = Some(&**newer),
                Row::Node(node) => drop(nodes.insert(&node.name, &**node)),
                Row::Grants(row) => drop(grants.insert(&row.name, row)),
                Row::Group(id, group) => drop(groups.insert(id, group.as_ref())),
                Row::Operation(number, row) => drop(operations.insert(number, row.as_deref())),
                Row::Commit {
                    last_group_id,
                    newest_generation,
                    ..
                } => {
                    stored.last_group_id = *last_group_id;
                    stored.newest_generation = stored.newest_generation.max(*newest_generation);
                }
                Row::Run(_) | Row::Allocation(..) | Row::Orders(_) => {}
            }
        }
        stored.site = site.map(through_json).unwrap_or_default();
        stored.nodes = nodes.into_values().map(through_json).collect();
        stored.grants = grants.into_values().map(through_json).collect();
        stored.groups = groups.into_values().flatten().map(through_json).collect();
        let operations = operations.into_values().flatten();
        stored.operations = operations
            .map(|json| serde_json::from_slice(json).unwrap())
            .collect();
        stored
    }

    pub fn has_ended(&self, allocation: &AllocationId) -> bool {
        self.allocations
            .get(allocation)
            .is_some_and(|allocation| allocation.ended_by.is_some())
    }

    pub fn past_of(&self, allocation: &NodeAllocation) -> HistoryLookup {
        if let Some(stored) = self.allocations.get(&allocation.id) {
            return HistoryLookup::Stored {
                run: Box::new(self.runs[&stored.run].clone()),
                started: allocation.started,
                ended_by: stored.ended_by,
            };
        }
        let has_node = |run: &Run| {
            self.allocations
                .values()
                .any(|other| other.run == run.id && other.node == allocation.node)
        };
        let runs = self.runs.values().rev();
        let of_job = runs.filter(|run| run.job.id == allocation.job.id && !has_node(run));
        HistoryLookup::New(of_job.cloned().collect())
    }
}
