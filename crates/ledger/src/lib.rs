//! The server's ledger: which groups exist, what each GPU is charged, and what it is granted.
//!
//! A caller changes the ledger, calls [`Ledger::settle`], stores [`Ledger::take_changes`], and only then
//! hands out any [`Ledger::desired`] state. That order is what makes a grant stored before it is sent.
//! Only `settle` grants, so it may be put off for a while.

#![forbid(unsafe_code)]

mod admission;
mod adoption;
mod assignments;
mod claims;
mod gpu_policy;
mod grants;
mod group;
mod group_changes;
mod jobs;
mod mig;
mod node;
mod occupancy;
mod operations;
mod pools;
mod reconcile;
mod reports;
mod settings;
mod site;
mod site_limits;
mod solve;
mod steering;
mod trial;
pub mod views;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use libpower::allocation::NodeAllocation;
use libpower::hostlist::natural_cmp;
use libpower::policy::Policy;
use libpower::protocol::operation::Event;
use libpower::protocol::sync::{DesiredState, Generation};
use libpower::run::{GroupId, Run};
use libpower::units::{JobId, Timestamp};

pub use group::Group;
pub use node::NodeEntry;
pub use reconcile::ReconcileSnapshot;
pub use reports::HistoryLookup;
pub use site::Site;

/// After a start, raises wait this long for the agents, whose reports reveal a database restored from backup.
const START_UP_GRACE: Duration = Duration::from_secs(3);

const UNHURRIED_PER_TICK: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub lower_deadline: Duration,
    pub silent_after: Duration,
    /// Absent where the config turns steering off.
    pub steering_step: Option<Duration>,
}

/// Why the ledger did nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// Who acts, and when.
#[derive(Clone, Copy, Debug)]
pub struct Actor<'a> {
    pub name: &'a str,
    pub now: Timestamp,
}

/// Something for the history.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Run(Run),
    NodeAllocation(GroupId, NodeAllocation),
    Event(Event),
}

/// The ledger as it is stored.
#[derive(Clone, Debug, Default)]
pub struct Stored {
    /// It was put back from a copy.
    pub is_restored: bool,
    /// Of any node.
    pub newest_generation: Generation,
    pub site: Site,
    pub nodes: Vec<NodeEntry>,
    pub groups: Vec<Group>,
    pub last_group_id: GroupId,
}

/// What has changed since it was last stored.
#[derive(Debug, Default)]
pub struct Changes<'a> {
    pub site: Option<&'a Site>,
    pub nodes: Vec<&'a NodeEntry>,
    /// The nodes whose desired state has changed.
    pub reissued: Vec<&'a NodeEntry>,
    /// Zero unless a node's has advanced.
    pub newest_generation: Generation,
    /// A group that is absent was deleted.
    pub groups: Vec<(GroupId, Option<&'a Group>)>,
    pub last_group_id: GroupId,
    /// Whether losing these changes in a power cut could break a limit or undo an admin's command.
    pub needs_fsync: bool,
}

#[derive(Debug, Default)]
struct Unsaved {
    site: bool,
    nodes: BTreeSet<usize>,
    reissued: BTreeSet<usize>,
    groups: BTreeSet<GroupId>,
    needs_fsync: bool,
}

#[derive(Debug)]
pub struct Ledger {
    policy: Policy,
    timing: Timing,
    site: Site,
    nodes: Vec<NodeEntry>,
    node_places: HashMap<String, usize>,
    /// The places in `nodes`, in the natural order of the names.
    node_order: Vec<usize>,
    started: Timestamp,
    last_tick: Timestamp,
    groups: BTreeMap<GroupId, Group>,
    group_names: HashMap<String, GroupId>,
    /// Each job's runs that still have a group.
    job_groups: BTreeSet<(JobId, GroupId)>,
    last_group_id: GroupId,
    operations: VecDeque<operations::Tracked>,
    /// Each domain's limit, with the cuts that are in force.
    limits: Vec<f64>,
    raises_wait_until: Option<Timestamp>,
    /// A node that was forgotten by mistake gets this long to say that it is alive.
    forgetting_until: Option<Timestamp>,
    next_lower_deadline: Option<Timestamp>,
    steering: steering::Steering,
    needs_fit: bool,
    needs_grants: bool,
    unsaved: Unsaved,
    /// Nodes whose changes are safe to lose, because their stored charges are no lower than their real ones.
    unhurried: BTreeSet<usize>,
    newest_generation: Generation,
    journal: Vec<Entry>,
    /// Why the server's config file cannot be read any more.
    config_error: Option<String>,
}

impl Ledger {
    pub fn new(stored: Stored, policy: Policy, timing: Timing, now: Timestamp) -> Ledger {
        let mut node_order = Vec::from_iter(0..stored.nodes.len());
        node_order.sort_by(|a, b| natural_cmp(&stored.nodes[*a].name, &stored.nodes[*b].name));
        let mut ledger = Ledger {
            policy,
            node_order,
            started: now,
            last_tick: now,
            timing,
            site: stored.site,
            node_places: stored
                .nodes
                .iter()
                .zip(0..)
                .map(|(node, place)| (node.name.clone(), place))
                .collect(),
            nodes: stored.nodes,
            groups: BTreeMap::new(),
            group_names: HashMap::new(),
            job_groups: BTreeSet::new(),
            last_group_id: stored.last_group_id,
            operations: VecDeque::new(),
            limits: Vec::new(),
            raises_wait_until: Some(now + START_UP_GRACE),
            forgetting_until: None,
            next_lower_deadline: None,
            steering: steering::Steering::default(),
            needs_fit: true,
            needs_grants: true,
            unsaved: Unsaved::default(),
            unhurried: BTreeSet::new(),
            newest_generation: stored.newest_generation,
            journal: Vec::new(),
            config_error: None,
        };
        for node in &mut ledger.nodes {
            node.live.stored_generation = (node.generation > Generation(0))
                .then_some(node.generation.max(stored.newest_generation));
        }
        for group in stored.groups {
            ledger.put_group(group.id, Some(group), now);
        }
        ledger.place_nodes(now);
        if stored.is_restored {
            ledger.distrust_unheard_nodes(now);
        }
        ledger.resume_operations(now);
        ledger
    }

    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    pub fn note_config_error(&mut self, error: Option<String>) {
        self.config_error = error;
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    /// Lets time pass: deadlines, silences and scheduled cuts. Call it a few times a second.
    pub fn tick(&mut self, now: Timestamp) {
        self.unsaved
            .nodes
            .extend(std::iter::from_fn(|| self.unhurried.pop_first()).take(UNHURRIED_PER_TICK));
        self.last_tick = now;
        self.apply_cuts(now);
        self.forget_empty_runs(now);
        self.watch_appetites(now);
        self.watch_partitioning(now);
        for node in self
            .nodes
            .iter_mut()
            .filter(|node| node.live.awake_until.is_some_and(|until| until <= now))
        {
            node.live.awake_until = None;
            self.needs_fit |= node.is_fitted();
        }
        let all_agents_heard = || {
            self.nodes
                .iter()
                .all(|node| !node.has_agent || node.absent || node.live.uptime.is_some())
        };
        if self
            .raises_wait_until
            .is_some_and(|until| until <= now || all_agents_heard())
        {
            self.raises_wait_until = None;
            self.needs_grants = true;
        }
        self.needs_grants |= self
            .forgetting_until
            .take_if(|until| *until <= now)
            .is_some();
        if self
            .next_lower_deadline
            .is_some_and(|deadline| deadline <= now)
        {
            self.mark_overdue_gpus(now);
        }
    }

    /// The first half of [`Ledger::settle`]: works out every GPU's cap, and grants nothing.
    pub fn plan(&mut self, now: Timestamp) {
        self.refit(now);
        self.resteer();
    }

    /// Fits and grants, if anything that matters to them has changed.
    pub fn settle(&mut self, now: Timestamp) {
        loop {
            self.plan(now);
            if std::mem::take(&mut self.needs_grants) {
                self.issue_grants(now);
            }
            self.finish_operations(now);
            if !self.needs_fit {
                return;
            }
        }
    }

    /// What a node should do.
    pub fn desired(&self, node: &str) -> DesiredState {
        self.node_places
            .get(node)
            .map(|place| self.desired_of(&self.nodes[*place]))
            .unwrap_or_default()
    }

    pub fn take_journal(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.journal)
    }

    pub fn take_changes(&mut self) -> Changes<'_> {
        let unsaved = std::mem::take(&mut self.unsaved);
        Changes {
            site: unsaved.site.then_some(&self.site),
            nodes: unsaved
                .nodes
                .iter()
                .map(|place| &self.nodes[*place])
                .collect(),
            groups: unsaved
                .groups
                .iter()
                .map(|id| (*id, self.groups.get(id)))
                .collect(),
            last_group_id: self.last_group_id,
            reissued: unsaved
                .reissued
                .iter()
                .map(|place| &self.nodes[*place])
                .collect(),
            newest_generation: if unsaved.reissued.is_empty() {
                Generation(0)
            } else {
                self.newest_generation
            },
            needs_fsync: unsaved.needs_fsync,
        }
    }

    fn log(&mut self, actor: Actor, what: String) {
        self.unsaved.needs_fsync |= actor.name != SELF;
        self.journal.push(Entry::Event(Event {
            at_ms: actor.now,
            who: actor.name.to_owned(),
            what,
        }));
    }

    fn log_own(&mut self, now: Timestamp, what: String) {
        self.log(Actor { name: SELF, now }, what);
    }

    fn new_group_id(&mut self) -> GroupId {
        self.last_group_id.0 += 1;
        self.last_group_id
    }

    /// A node's place in `nodes`. It gets one if it has none.
    fn enrol(&mut self, name: &str) -> usize {
        self.node_places.get(name).copied().unwrap_or_else(|| {
            let is_before = |place: &usize| natural_cmp(&self.nodes[*place].name, name).is_lt();
            let at = self.node_order.partition_point(is_before);
            self.node_order.insert(at, self.nodes.len());
            self.nodes.push(NodeEntry {
                name: name.to_owned(),
                ..NodeEntry::default()
            });
            self.node_places
                .insert(name.to_owned(), self.nodes.len() - 1);
            self.nodes.len() - 1
        })
    }

    fn known_node(&self, name: &str) -> Result<usize, Refusal> {
        self.node_places.get(name).copied().ok_or_else(|| {
            Refusal(format!(
                "node {} is not in the topology and has never reported; check its name, or start \
                 `gpupower-hook agent` on it",
                libpower::text::quote(name)
            ))
        })
    }

    fn known_nodes(&self, names: &[String]) -> Result<Vec<usize>, Refusal> {
        names.iter().map(|name| self.known_node(name)).collect()
    }

    fn node_named(&self, name: &str) -> Option<&NodeEntry> {
        self.node_places.get(name).map(|place| &self.nodes[*place])
    }

    /// Notes that a node's desired state has changed.
    fn reissue(&mut self, place: usize, now: Timestamp) {
        self.nodes[place].advance_generation(now);
        self.newest_generation = self.newest_generation.max(self.nodes[place].generation);
        self.unsaved.reissued.insert(place);
        self.unhurried.insert(place);
    }
}

/// The name under which the ledger logs what it does by itself.
const SELF: &str = "gpupowerd";
