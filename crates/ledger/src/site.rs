//! What admins set for the whole site: the topology, cuts of its limits, the mode and the pools.

use std::collections::BTreeSet;

use libpower::policy::Policy;
use libpower::pool::{AccountTree, PoolChange, Pools};
use libpower::protocol::settings::Cut;
use libpower::protocol::sync::Mode;
use libpower::text::{nearest, quote};
use libpower::topology::{DomainId, Loads, NodeId, Topology};
use libpower::units::Timestamp;
use serde::{Deserialize, Serialize};

use crate::change::Change;
use crate::{Refusal, Result};

#[cfg(test)]
mod tests;

/// What is stored of the site. The keys are a released format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SiteSettings {
    pub topology: Topology,
    pub cuts: Vec<Cut>,
    pub mode: Mode,
    pub pools: Pools,
    pub steering_is_off: bool,
}

#[derive(Debug)]
pub struct Site {
    settings: SiteSettings,
    /// Each domain's limit, with the cuts that are in force.
    limits: Vec<f64>,
    changes: Vec<Change>,
}

impl Site {
    pub fn new(settings: SiteSettings, now: Timestamp) -> Site {
        Site {
            limits: limits_under(&settings.topology, &settings.cuts, now),
            settings,
            changes: vec![Change::Topology],
        }
    }

    pub fn settings(&self) -> &SiteSettings {
        &self.settings
    }

    pub fn topology(&self) -> &Topology {
        &self.settings.topology
    }

    pub fn pools(&self) -> &Pools {
        &self.settings.pools
    }

    pub fn limits(&self) -> &[f64] {
        &self.limits
    }

    /// The load on every domain, from each node's.
    pub fn loads(&self, node_loads: &[f64]) -> Loads {
        Loads::new(self.topology(), &self.limits, node_loads)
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
            None => "there are no domains; set server.topology in gpupower.toml, and run \
                     `gpupower topology reload`"
                .to_owned(),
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

    /// Returns the cuts that it drops, because their domains are gone.
    pub fn set_topology(&mut self, topology: Topology, now: Timestamp) -> Vec<Cut> {
        let cuts = &mut self.settings.cuts;
        let dropped = cuts.extract_if(.., |cut| topology.domain_id(&cut.domain).is_none());
        let dropped = dropped.collect();
        self.limits = limits_under(&topology, &self.settings.cuts, now);
        self.settings.topology = topology;
        self.changes.extend([Change::Topology, Change::SiteRow]);
        dropped
    }

    pub fn set_cuts(&mut self, cuts: Vec<Cut>, now: Timestamp) {
        self.limits = limits_under(&self.settings.topology, &cuts, now);
        self.settings.cuts = cuts;
        self.changes.extend([Change::Constraints, Change::SiteRow]);
    }

    /// Starts and ends the cuts whose time has come. Returns a line for the log about each limit that moves.
    pub fn follow_schedule(&mut self, now: Timestamp) -> Vec<String> {
        let mut messages = Vec::new();
        if self.settings.cuts.is_empty() {
            return messages;
        }
        let SiteSettings { topology, cuts, .. } = &mut self.settings;
        let limits = limits_under(topology, cuts, now);
        for ((domain, new), old) in topology.domains().iter().zip(&limits).zip(&self.limits) {
            if new != old {
                let limit = if new.is_finite() {
                    format!("{new} W")
                } else {
                    "lifted".to_owned()
                };
                let name = &domain.name;
                messages.push(format!("the limit of {name} is now {limit}, as scheduled"));
                self.changes.push(Change::Constraints);
            }
        }
        self.limits = limits;
        if cuts.extract_if(.., |cut| has_ended(cut, now)).count() > 0 {
            self.changes.push(Change::SiteRow);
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

fn has_ended(cut: &Cut, time: Timestamp) -> bool {
    cut.until_ms.is_some_and(|until| until <= time)
}

/// Each domain's limit at `time`. Where cuts overlap, the lowest holds.
pub fn limits_under(topology: &Topology, cuts: &[Cut], time: Timestamp) -> Vec<f64> {
    let rated = topology.limits();
    let mut limits = rated.clone();
    for cut in cuts {
        if let Some(domain) = topology.domain_id(&cut.domain)
            && cut.from_ms <= time
            && !has_ended(cut, time)
        {
            let at = domain.index();
            limits[at] = limits[at].min(cut.watts(rated[at]));
        }
    }
    limits
}
