//! What the server's database would hold, as JSON in memory.

use std::collections::BTreeMap;

use serde_json::{from_str, to_string};

use crate::hold::{Hold, HoldId};
use crate::ledger::{Entry, Ledger, Past, Stored};
use crate::run::{GroupId, Run};

#[derive(Default)]
pub struct Disk {
    site: Option<String>,
    nodes: BTreeMap<String, String>,
    groups: BTreeMap<GroupId, String>,
    last_group_id: GroupId,
    newest_generation: crate::sync::Generation,
    runs: BTreeMap<GroupId, Run>,
    holds: BTreeMap<HoldId, (GroupId, Hold)>,
}

impl Disk {
    pub fn store_journal(&mut self, ledger: &mut Ledger) {
        for entry in ledger.take_journal() {
            if let Entry::Run(run) = entry {
                self.runs.insert(run.id, run);
            } else if let Entry::Hold(run, hold) = entry {
                self.holds.insert(hold.id.clone(), (run, hold));
            }
        }
    }

    /// Stores only what the ledger says has changed, so that a change that it forgets to name is lost.
    pub fn commit(&mut self, ledger: &mut Ledger) {
        self.store_journal(ledger);
        let changes = ledger.take_changes();
        if let Some(site) = changes.site {
            self.site = Some(to_string(site).unwrap());
        }
        for node in changes.nodes {
            self.nodes
                .insert(node.name.clone(), to_string(node).unwrap());
        }
        for (id, group) in changes.groups {
            match group {
                Some(group) => self.groups.insert(id, to_string(group).unwrap()),
                None => self.groups.remove(&id),
            };
        }
        self.last_group_id = changes.last_group_id;
        self.newest_generation = self.newest_generation.max(changes.newest_generation);
    }

    pub fn load(&self) -> Stored {
        let mut stored = Stored::default();
        if let Some(site) = &self.site {
            stored.site = from_str(site).unwrap();
        }
        stored.nodes = self
            .nodes
            .values()
            .map(|it| from_str(it).unwrap())
            .collect();
        stored.groups = self
            .groups
            .values()
            .map(|it| from_str(it).unwrap())
            .collect();
        stored.last_group_id = self.last_group_id;
        stored.newest_generation = self.newest_generation;
        stored
    }

    pub fn past_of(&self, hold: &Hold) -> Past {
        if let Some((run, stored)) = self.holds.get(&hold.id) {
            return Past::Stored {
                run: Box::new(self.runs[run].clone()),
                ended_by: stored.ending.map(|ending| ending.by),
            };
        }
        let has_node = |run: &Run| {
            let mut holds = self.holds.values();
            holds.any(|(id, other)| *id == run.id && other.node == hold.node)
        };
        let runs = self.runs.values().rev();
        let of_job = runs.filter(|run| run.job.id == hold.job.id && !has_node(run));
        Past::New(of_job.cloned().collect())
    }
}
