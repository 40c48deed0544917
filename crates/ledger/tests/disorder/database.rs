//! What the server's database would hold, as a log that a crash, a power cut or a backup cuts short.

use std::collections::BTreeMap;

use ledger::{Effects, GroupRow, HistoryEntry, HistoryLookup, NodeRow, SiteRow, Stored};
use libpower::allocation::{AllocationId, EndedBy, NodeAllocation};
use libpower::protocol::sync::Generation;
use libpower::run::{GroupId, Run};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::site::{PerDomain, RATED_W};

enum Row {
    Site(Box<SiteRow>),
    Node(Box<NodeRow>),
    Group(GroupId, Option<GroupRow>),
    Run(Box<Run>),
    Allocation(AllocationId, StoredAllocation),
    /// The simulation's own note of the limits that admins have set.
    Limits(PerDomain),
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
}

#[derive(Default)]
pub struct Database {
    rows: Vec<Row>,
    runs: BTreeMap<GroupId, Run>,
    allocations: BTreeMap<AllocationId, StoredAllocation>,
    /// The lock file has counted flushed commits that the database lacks.
    lags_lock_file: bool,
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

    pub fn note_limits(&mut self, limits: PerDomain) {
        self.push(Row::Limits(limits));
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
        self.push(Row::Commit {
            last_group_id: effects.last_group_id,
            newest_generation: effects.newest_generation.unwrap_or_default(),
            needs_fsync: effects.needs_fsync,
        });
        self.lags_lock_file &= !effects.needs_fsync;
        effects.reissued
    }

    /// Gives what a new server loads, and the limits that it enforces.
    pub fn reopen(&mut self, loss: Loss) -> (Stored, PerDomain) {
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
        };
        // The first commit has the topology.
        let kept = last.or(rows.iter().position(is_commit)).unwrap() + 1;
        self.lags_lock_file |= rows.split_off(kept).iter().any(needs_fsync);
        (self.runs, self.allocations) = Default::default();
        rows.into_iter().for_each(|row| self.push(row));
        self.load()
    }

    fn load(&self) -> (Stored, PerDomain) {
        let mut stored = Stored {
            is_restored: self.lags_lock_file,
            ..Stored::default()
        };
        let (mut site, mut nodes, mut groups, mut limits) =
            (None, BTreeMap::new(), BTreeMap::new(), RATED_W);
        for row in &self.rows {
            match row {
                Row::Site(newer) => site = Some(&**newer),
                Row::Node(node) => drop(nodes.insert(&node.name, &**node)),
                Row::Group(id, group) => drop(groups.insert(id, group.as_ref())),
                Row::Limits(newer) => limits = *newer,
                Row::Commit {
                    last_group_id,
                    newest_generation,
                    ..
                } => {
                    stored.last_group_id = *last_group_id;
                    stored.newest_generation = stored.newest_generation.max(*newest_generation);
                }
                Row::Run(_) | Row::Allocation(..) => {}
            }
        }
        stored.site = through_json(site.unwrap());
        stored.nodes = nodes.into_values().map(through_json).collect();
        stored.groups = groups.into_values().flatten().map(through_json).collect();
        (stored, limits)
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
