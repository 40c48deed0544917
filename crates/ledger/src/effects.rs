//! What the ledger asks its caller to do.

use std::collections::BTreeSet;
use std::mem;

use libpower::protocol::operation::Event;
use libpower::protocol::sync::Generation;
use libpower::run::GroupId;
use libpower::units::Timestamp;

use crate::Ledger;
use crate::history::HistoryEntry;
use crate::node_index::NodeIndex;
use crate::operations::OperationRow;
use crate::rows::{self, GrantRow, GroupRow, NodeRow, SiteRow};

const DEFERRED_NODES_PER_TICK: usize = 32;

/// Store all of this in one transaction. Only then answer any caller, or wake the nodes in `reissued`.
#[derive(Debug, Default)]
pub struct Effects {
    pub history: Vec<HistoryEntry>,
    pub site: Option<SiteRow>,
    pub nodes: Vec<NodeRow>,
    /// Every node in `nodes` has one here too.
    pub grants: Vec<GrantRow>,
    /// A group without a row was deleted.
    pub groups: Vec<(GroupId, Option<GroupRow>)>,
    /// By number. An operation without a row was forgotten.
    pub operations: Vec<(u64, Option<OperationRow>)>,
    pub last_group_id: GroupId,
    /// The newest generation of any node, if that has advanced.
    pub newest_generation: Option<Generation>,
    /// Whether losing these changes in a power cut could break a limit or undo an admin's command.
    pub needs_fsync: bool,
    /// The nodes that have a new desired state, with its generation.
    pub reissued: Vec<(String, Generation)>,
}

/// What will be in the next effects.
#[derive(Debug, Default)]
pub struct Unsaved {
    events: Vec<Event>,
    site: bool,
    nodes: BTreeSet<NodeIndex>,
    grants: BTreeSet<NodeIndex>,
    /// These rows are stored a few at a time. Their stored charges are no lower than their real ones.
    deferred_nodes: BTreeSet<NodeIndex>,
    groups: BTreeSet<GroupId>,
    needs_fsync: bool,
    fit_required_at: Option<Timestamp>,
    reissued: BTreeSet<NodeIndex>,
    store_error: Option<String>,
}

impl Unsaved {
    /// Why the last effects could not be stored.
    pub fn store_error(&self) -> Option<&str> {
        self.store_error.as_deref()
    }

    pub fn snapshot(&self) -> Unsaved {
        Unsaved {
            store_error: self.store_error.clone(),
            ..Unsaved::default()
        }
    }

    pub fn set_store_error(&mut self, error: Option<String>) {
        self.store_error = error;
    }

    pub fn add_event(&mut self, at_ms: Timestamp, who: &str, what: String) {
        let who = who.to_owned();
        self.events.push(Event {
            id: 0,
            at_ms,
            who,
            what,
        });
    }

    pub fn take_events(&mut self) -> impl Iterator<Item = HistoryEntry> {
        self.events.drain(..).map(HistoryEntry::Event)
    }

    pub fn add_site(&mut self) {
        self.site = true;
    }

    pub fn add_node(&mut self, node: NodeIndex) {
        self.nodes.insert(node);
    }

    pub fn add_grants(&mut self, node: NodeIndex) {
        self.grants.insert(node);
    }

    pub fn defer_node(&mut self, node: NodeIndex) {
        self.deferred_nodes.insert(node);
    }

    pub fn take_up_deferred_nodes(&mut self) {
        let oldest = std::iter::from_fn(|| self.deferred_nodes.pop_first());
        self.nodes.extend(oldest.take(DEFERRED_NODES_PER_TICK));
    }

    pub fn add_reissued(&mut self, node: NodeIndex) {
        self.reissued.insert(node);
        self.defer_node(node);
    }

    pub fn add_group(&mut self, id: GroupId) {
        self.groups.insert(id);
    }

    pub fn require_fsync(&mut self) {
        self.needs_fsync = true;
    }

    /// The next answers must wait for a fit, also at a large site.
    pub fn require_fit(&mut self, now: Timestamp) {
        self.fit_required_at = Some(now);
    }

    pub fn fit_required_at(&self) -> Option<Timestamp> {
        self.fit_required_at
    }
}

pub fn take(ledger: &mut Ledger) -> Effects {
    let mut effects = Effects {
        history: ledger.take_history(),
        operations: ledger.operations.take_rows(&ledger.cluster.nodes),
        last_group_id: ledger.last_group_id,
        needs_fsync: mem::take(&mut ledger.unsaved.needs_fsync),
        ..Effects::default()
    };
    ledger.unsaved.fit_required_at = None;
    if mem::take(&mut ledger.unsaved.site) {
        effects.site = Some(rows::site(ledger));
    }
    for node in mem::take(&mut ledger.unsaved.nodes) {
        effects.nodes.push(rows::node(ledger, node));
        ledger.unsaved.deferred_nodes.remove(&node);
        ledger.unsaved.add_grants(node);
    }
    for node in mem::take(&mut ledger.unsaved.grants) {
        effects.grants.push(rows::grants(ledger, node));
    }
    for id in mem::take(&mut ledger.unsaved.groups) {
        effects.groups.push((id, rows::group(ledger, id)));
    }
    for node in mem::take(&mut ledger.unsaved.reissued) {
        let name = ledger.cluster.nodes[node].name.clone();
        effects.reissued.push((name, ledger.gate.generation(node)));
        effects.newest_generation = Some(ledger.gate.newest_generation());
    }
    effects
}
