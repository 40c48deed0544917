//! What a domain's meter should read, by the topology and the GPUs' draw.

use libpower::protocol::settings::BUDGET_DOMAIN;
use libpower::topology::{DomainId, Loads};
use libpower::units::{Timestamp, Watts};

use crate::Ledger;
use crate::loads::node_loads;
use crate::nodes::NodeEntry;

/// The figures of one domain.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    pub load: f64,
    /// Without the nodes' base loads. Absent unless every GPU beneath is measured.
    pub without_base_loads: Option<f64>,
    /// What one watt on each of its nodes adds up to.
    pub nodes: f64,
}

impl Expected {
    pub fn implied_base_load(&self, reading: f64) -> Option<Watts> {
        let rest = reading - self.without_base_loads?;
        (self.nodes > 0.0).then(|| Watts((rest / self.nodes).ceil() as u32))
    }
}

pub struct Model {
    loads: Loads,
    measured: Loads,
    with_one_watt_each: Loads,
    with_no_nodes: Loads,
}

fn measured_draw(ledger: &Ledger, node: &NodeEntry, now: Timestamp) -> Option<f64> {
    if !ledger.cluster.agent_is_alive(node, now) {
        return None;
    }
    node.gpus.iter().map(|gpu| gpu.draw()).sum()
}

impl Model {
    pub fn new(ledger: &Ledger, now: Timestamp) -> Model {
        let cluster = &ledger.cluster;
        let loads = node_loads(cluster, |slot| match cluster.nodes[slot].draw() {
            Some(draw) if cluster.agent_is_alive(&cluster.nodes[slot.0], now) => Watts(draw as u32),
            _ => ledger.gate.of(slot).charge,
        });
        let none = vec![0.0; loads.watts.len()];
        let (mut measured, mut ones) = (none.clone(), none.clone());
        for node in cluster.nodes.present() {
            if let Some(id) = node.topology_id {
                measured[id.index()] = measured_draw(ledger, node, now).unwrap_or(f64::INFINITY);
                ones[id.index()] = 1.0;
            }
        }
        Model {
            loads: cluster.site.loads(&loads.watts),
            measured: cluster.site.loads(&measured),
            with_one_watt_each: cluster.site.loads(&ones),
            with_no_nodes: cluster.site.loads(&none),
        }
    }

    pub fn of(&self, domain: DomainId) -> Expected {
        Expected {
            load: self.loads.load(domain),
            without_base_loads: Some(self.measured.load(domain)).filter(|it| it.is_finite()),
            nodes: self.with_one_watt_each.load(domain) - self.with_no_nodes.load(domain),
        }
    }
}

/// Before there is a budget, the meter of the domain that `gpupower budget set` would make gives its base load.
pub fn before_budget(ledger: &Ledger, domain: &str, now: Timestamp) -> Option<Expected> {
    let cluster = &ledger.cluster;
    if domain != BUDGET_DOMAIN || cluster.site.has_topology() {
        return None;
    }
    let with_gpus = cluster.nodes.present().filter(|it| !it.gpus.is_empty());
    let draws = Vec::from_iter(with_gpus.map(|node| measured_draw(ledger, node, now)));
    Some(Expected {
        load: draws.iter().flatten().sum(),
        nodes: draws.len() as f64,
        without_base_loads: draws.into_iter().sum(),
    })
}
