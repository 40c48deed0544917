//! What admins set for the whole site: the topology, cuts of its limits, the mode and the pools.

mod budget;
mod cuts;
pub mod schedule;
#[cfg(test)]
mod tests;
mod unknown_loads;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::tz::TimeZone;
use libpower::accounts::AccountTree;
use libpower::clock::{ClockStep, NodeTime};
use libpower::policy::Policy;
use libpower::pool::{PoolChange, Pools};
use libpower::protocol::settings::CutView;
use libpower::protocol::sync::Mode;
use libpower::text::{nearest, quote};
use libpower::topology::{DomainId, Loads, NodeId, SlurmNodes, Topology, round_down};
use libpower::units::{Timestamp, Watts};
use serde::{Deserialize, Serialize};

use crate::change::Change;
use crate::nodes::Nodes;
use crate::shared::Shared;
use crate::{Refusal, Result};

pub use budget::{Budget, LARGEST_GPU_W, has_gpus};
pub use cuts::{CutWindow, Cuts};

/// What is stored of the site. The keys are a released format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SiteSettings {
    pub topology: Topology,
    #[serde(flatten)]
    pub cuts: Cuts,
    pub mode: Mode,
    pub pools: Pools,
    pub steering_is_off: bool,
    #[serde(default)]
    pub file_notes: FileNotes,
    /// Present where `gpupower budget set` has made the topology.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget: Option<Budget>,
    /// By domain, the load that its meter shows and the topology does not know.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unknown_loads: BTreeMap<String, Watts>,
}

/// What is known of the topology's file, beyond the topology itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FileNotes {
    /// Why a start did not load it.
    pub refusal: Option<String>,
    /// A hostlist.
    pub without_base_load: String,
}

#[derive(Clone, Debug)]
pub struct Site {
    settings: SiteSettings,
    /// Each domain's limit, with the cuts that are in force.
    limits_in_force: Vec<f64>,
    /// What the fit and the gate keep to. It also has the cuts that start within `cut_lead`, and leaves room for
    /// the unknown loads.
    limits: Vec<f64>,
    /// By domain, with those of the domains beneath it.
    unknown_loads: Vec<f64>,
    cut_lead: Duration,
    /// Since the server started.
    has_read_clock: bool,
    slurm_nodes: Option<Shared<SlurmNodes>>,
    changes: Vec<Change>,
}

impl Site {
    pub fn new(mut settings: SiteSettings, now: Timestamp) -> Site {
        settings.cuts.number();
        let mut site = Site {
            limits_in_force: Vec::new(),
            limits: Vec::new(),
            unknown_loads: unknown_loads::passed_up(&settings.topology, &settings.unknown_loads),
            cut_lead: Duration::ZERO,
            has_read_clock: false,
            slurm_nodes: None,
            settings,
            changes: vec![Change::Topology],
        };
        site.update_limits(now);
        site
    }

    pub fn settings(&self) -> &SiteSettings {
        &self.settings
    }

    pub fn topology(&self) -> &Topology {
        &self.settings.topology
    }

    pub fn has_topology(&self) -> bool {
        !self.topology().nodes().is_empty() || !self.topology().domains().is_empty()
    }

    /// Absent until Slurm has told.
    pub fn slurm_nodes(&self) -> Option<&SlurmNodes> {
        self.slurm_nodes.as_deref()
    }

    pub fn pools(&self) -> &Pools {
        &self.settings.pools
    }

    pub fn limits(&self) -> &[f64] {
        &self.limits
    }

    pub fn limits_in_force(&self) -> &[f64] {
        &self.limits_in_force
    }

    fn update_limits(&mut self, now: Timestamp) {
        let SiteSettings { topology, cuts, .. } = &self.settings;
        self.limits_in_force = cuts.limits(topology, now);
        self.limits = self.less_unknown_loads(cuts.limits_ahead(topology, now, self.cut_lead));
    }

    pub fn unknown_load(&self, domain: DomainId) -> f64 {
        self.unknown_loads[domain.index()]
    }

    /// What these limits leave for the load that the topology knows.
    pub fn less_unknown_loads(&self, mut limits: Vec<f64>) -> Vec<f64> {
        for (limit, unknown) in limits.iter_mut().zip(&self.unknown_loads) {
            *limit = (*limit - unknown).max(0.0);
        }
        limits
    }

    /// Losing a fall in a power cut is safe, so the row is stored only for a rise, or for the last step down.
    pub fn set_unknown_loads(&mut self, loads: BTreeMap<String, Watts>, now: Timestamp) {
        let old = std::mem::replace(&mut self.settings.unknown_loads, loads);
        let new = &self.settings.unknown_loads;
        if *new == old {
            return;
        }
        if new.len() < old.len() || new.iter().any(|(name, watts)| Some(watts) > old.get(name)) {
            self.changes.extend([Change::SiteRow, Change::NeedsFsync]);
        }
        self.unknown_loads = unknown_loads::passed_up(self.topology(), new);
        self.update_limits(now);
        self.changes.push(Change::Constraints);
    }

    /// The load on every domain, from each node's.
    pub fn loads(&self, node_loads: &[f64]) -> Loads {
        Loads::new(self.topology(), &self.limits, node_loads)
    }

    /// By how many watts these loads of the nodes would exceed a domain, if it had this limit.
    pub fn excess_at(&self, domain: DomainId, limit: f64, node_loads: &[f64]) -> f64 {
        let mut limits = self.limits.clone();
        limits[domain.index()] = limit - self.unknown_load(domain);
        -round_down(Loads::new(self.topology(), &limits, node_loads).headroom(domain))
    }

    pub fn cut_views(&self, now: Timestamp) -> Vec<CutView> {
        self.settings.cuts.views(self.topology(), now)
    }

    pub fn cut_windows(&self, from: Timestamp, until: Timestamp) -> Vec<CutWindow> {
        self.settings.cuts.windows(self.topology(), from, until)
    }

    pub fn domain_name(&self, domain: DomainId) -> &str {
        &self.settings.topology.domains()[domain.index()].name
    }

    pub fn known_domain(&self, name: &str) -> Result<DomainId> {
        if let Some(domain) = self.settings.topology.domain_id(name) {
            return Ok(domain);
        }
        let names = self.topology().domains().iter().map(|it| it.name.as_str());
        Err(Refusal(match nearest(name, names) {
            Some(nearest) => format!(
                "there is no domain {} (nearest: {nearest}); `gpupower topology show` lists them",
                quote(name)
            ),
            None => {
                "there are no domains yet; `gpupower budget set` makes one over the whole cluster"
                    .to_owned()
            }
        }))
    }

    /// The domains above these nodes that `limits` bounds.
    pub fn limited_domains_above(&self, nodes: &[NodeId], limits: &[f64]) -> BTreeSet<DomainId> {
        let above = nodes
            .iter()
            .flat_map(|node| self.settings.topology.ancestors(*node));
        above
            .filter(|domain| limits[domain.index()].is_finite())
            .collect()
    }

    pub fn lies_under(&self, node: Option<NodeId>, domains: &BTreeSet<DomainId>) -> bool {
        let mut above = node.iter().flat_map(|id| self.topology().ancestors(*id));
        !domains.is_empty() && above.any(|domain| domains.contains(&domain))
    }

    /// The cuts that would mean nothing under this topology: their domain is gone, or the limit that they
    /// are a share of.
    pub fn cuts_void_under(&self, topology: &Topology, now: Timestamp) -> Vec<CutView> {
        let rated = topology.limits();
        let mut cuts = self.cut_views(now);
        cuts.retain(
            |CutView { cut, .. }| match topology.domain_id(&cut.domain) {
                Some(domain) => cut.watts(rated[domain.index()]).is_infinite(),
                None => true,
            },
        );
        cuts
    }

    /// Takes a file's topology, or an empty one. Returns the cuts that it drops.
    pub fn set_topology(&mut self, topology: Topology, now: Timestamp) -> Vec<CutView> {
        self.settings.budget = None;
        self.replace_topology(topology, now)
    }

    fn replace_topology(&mut self, topology: Topology, now: Timestamp) -> Vec<CutView> {
        let dropped = self.cuts_void_under(&topology, now);
        let settings = &mut self.settings;
        settings.cuts.remove(&dropped);
        settings
            .unknown_loads
            .retain(|name, _| topology.domain_id(name).is_some());
        self.unknown_loads = unknown_loads::passed_up(&topology, &settings.unknown_loads);
        settings.topology = topology;
        self.update_limits(now);
        self.changes.extend([Change::Topology, Change::SiteRow]);
        dropped
    }

    pub fn set_budget(&mut self, budget: Budget, nodes: &Nodes, now: Timestamp) -> Result<()> {
        let topology = budget.topology(self.topology(), self.slurm_nodes(), nodes);
        let topology = topology.map_err(Refusal::of)?;
        if self.settings.budget != Some(budget) || topology != *self.topology() {
            self.settings.budget = Some(budget);
            self.replace_topology(topology, now);
            self.changes.push(Change::NeedsFsync);
        }
        Ok(())
    }

    /// Has the budget that needs no file take in new nodes, and drop forgotten ones.
    pub fn follow_nodes(&mut self, nodes: &Nodes, now: Timestamp) {
        if let Some(budget) = self.settings.budget {
            // A node whose name no topology can have stays outside, and the status says so.
            self.set_budget(budget, nodes, now).ok();
        }
    }

    pub fn set_file_notes(&mut self, notes: FileNotes) {
        if notes != self.settings.file_notes {
            self.settings.file_notes = notes;
            self.changes.push(Change::SiteRow);
        }
    }

    pub fn note_refusal(&mut self, why: &str) {
        self.settings.file_notes.refusal = Some(why.to_owned());
        self.changes.push(Change::SiteRow);
    }

    pub fn set_slurm_nodes(&mut self, nodes: SlurmNodes) {
        self.slurm_nodes = Some(Shared::new(nodes));
    }

    pub fn set_cuts(&mut self, cuts: Cuts, now: Timestamp) {
        self.settings.cuts = cuts;
        self.update_limits(now);
        self.changes.extend([Change::Constraints, Change::SiteRow]);
    }

    /// The limits follow with the schedule's next step.
    pub fn set_cut_lead(&mut self, lead: Duration) {
        self.cut_lead = lead;
    }

    /// The limits follow with the schedule's next step.
    pub fn add_time_zone(&mut self, name: Option<String>, zone: TimeZone) {
        self.settings.cuts.add_zone(name, zone);
    }

    /// Returns the step of the wall clock since the last reading, unless that was before the server started.
    pub fn follow_clock(&mut self, time: &NodeTime) -> Option<ClockStep> {
        let cuts = &mut self.settings.cuts;
        let step = cuts.follow_clock(time);
        let is_first = !std::mem::replace(&mut self.has_read_clock, true);
        if (is_first || step.is_some()) && !cuts.is_empty() {
            self.changes.extend([Change::SiteRow, Change::NeedsFsync]);
        }
        if is_first {
            self.update_limits(time.wall);
            self.changes.push(Change::Constraints);
            return None;
        }
        step
    }

    /// Starts and ends the cuts whose time has come. Returns a line for the log about each limit that moves.
    pub fn follow_schedule(&mut self, now: Timestamp) -> Vec<String> {
        let mut messages = Vec::new();
        if self.settings.cuts.is_empty() {
            return messages;
        }
        let (old_in_force, old) = (self.limits_in_force.clone(), self.limits.clone());
        self.update_limits(now);
        for (at, domain) in self.topology().domains().iter().enumerate() {
            let (name, in_force, ahead) = (&domain.name, self.limits_in_force[at], self.limits[at]);
            if in_force != old_in_force[at] {
                let limit = if in_force.is_finite() {
                    format!("{in_force} W")
                } else {
                    "lifted".to_owned()
                };
                messages.push(format!("the limit of {name} is now {limit}, as scheduled"));
            } else if ahead < old[at] {
                messages.push(format!(
                    "lowering {name} to {ahead} W for a cut that is about to start"
                ));
            }
        }
        if self.limits != old {
            self.changes.push(Change::Constraints);
        }
        if self.settings.cuts.pass_time(now) || !messages.is_empty() {
            self.changes.extend([Change::SiteRow, Change::NeedsFsync]);
        }
        messages
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.settings.mode = mode;
        self.changes.extend([Change::Constraints, Change::SiteRow]);
    }

    pub fn set_steering(&mut self, on: bool) {
        self.settings.steering_is_off = !on;
        self.changes.push(Change::SiteRow);
        if !on {
            self.changes.push(Change::SteeringOff);
        }
    }

    /// The config's policy has been replaced.
    pub fn note_new_policy(&mut self) {
        self.changes.push(Change::Policy);
    }

    pub fn set_account_tree(&mut self, tree: AccountTree) {
        if tree != self.settings.pools.account_tree {
            self.settings.pools.account_tree = tree;
            self.changes.push(Change::SiteRow);
        }
    }

    /// Returns what was done, in words.
    pub fn change_pools(&mut self, change: PoolChange, policy: &Policy) -> Result<String> {
        let new_budget = pool_with_new_budget(&change).map(str::to_owned);
        let pools = &mut self.settings.pools;
        let done = pools.change(change, policy).map_err(Refusal::of)?;
        self.changes.push(Change::SiteRow);
        if let Some(pool) = new_budget {
            self.changes.push(Change::PoolBudget(pool));
        }
        Ok(done)
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}

pub fn pool_with_new_budget(change: &PoolChange) -> Option<&str> {
    match change {
        PoolChange::Update { pool, settings } if settings.budget != Default::default() => {
            Some(pool)
        }
        _ => None,
    }
}
