//! `gpupower topology show`.

use std::path::Path;

use host::topology::TopologyError;
use libpower::protocol::status::TopologyView;
use libpower::topology::{DomainId, Loads, Topology, round_down, round_up};
use serde_json::{Value, json};

use super::floors;
use super::tree::{self, DomainFigures, NodeFigures};
use crate::outcome::{Failure, Outcome};

/// Shows a file with every node charged its base load and the floors that the file tells.
pub fn file(path: &Path, devices: Option<&Path>) -> Result<Outcome, Failure> {
    let file = host::topology::read(path, devices).map_err(|error| match error {
        TopologyError::Faults(_) => Failure::Refused(error.to_string()),
        _ => Failure::bad_input(error),
    })?;
    let topology = &file.topology;
    let charges = floors::least_loads(topology, &floors::from_specs(&file));
    let limits = topology.limits();
    let loads = Loads::new(topology, &limits, &charges);
    let domains: Vec<DomainFigures> = ((0..).map(DomainId).zip(limits))
        .map(|(id, limit)| DomainFigures {
            limit,
            charge: loads.load(id),
            draw: None,
            headroom: loads.headroom(id),
        })
        .collect();
    let nodes = charges
        .into_iter()
        .map(|charge| NodeFigures { charge, draw: None });
    Ok(outcome(topology, &domains, &Vec::from_iter(nodes)))
}

/// Shows the server's topology, with what it charges and measures.
pub fn live(view: &TopologyView) -> Outcome {
    let domains = Vec::from_iter(view.domains.iter().map(|domain| DomainFigures {
        limit: domain.limit_w.unwrap_or(f64::INFINITY),
        charge: domain.charge_w,
        draw: domain.draw_w,
        headroom: domain.headroom_w.unwrap_or(f64::INFINITY),
    }));
    let nodes = Vec::from_iter(view.nodes.iter().map(|node| NodeFigures {
        charge: node.charge_w,
        draw: node.draw_w,
    }));
    outcome(&view.topology, &domains, &nodes)
}

fn whole(watts: f64) -> Option<i64> {
    if !watts.is_finite() {
        return None;
    }
    Some(watts as i64)
}

fn names(topology: &Topology, ids: &[DomainId]) -> Value {
    let domains = ids.iter().map(|id| &topology.domains()[id.index()]);
    domains.map(|domain| domain.name.as_str()).collect()
}

/// The figures are indexed as the topology's domains and nodes are.
fn outcome(topology: &Topology, domains: &[DomainFigures], nodes: &[NodeFigures]) -> Outcome {
    let json = json!({
        "domains": Value::from_iter(topology.domains().iter().zip(domains).map(|(domain, figures)| json!({
            "name": domain.name,
            "parents": names(topology, &domain.parents),
            "efficiency": domain.efficiency,
            "redundant": domain.redundant,
            "feed": domain.feed,
            "limit_w": whole(round_down(figures.limit)),
            "charge_w": whole(round_up(figures.charge)),
            "draw_w": figures.draw.map(round_up).and_then(whole),
            "headroom_w": whole(round_down(figures.headroom)),
        }))),
        "nodes": Value::from_iter(topology.nodes().iter().zip(nodes).map(|(node, figures)| json!({
            "name": node.name,
            "parents": names(topology, &node.parents),
            "charge_w": whole(round_up(figures.charge)),
            "draw_w": figures.draw.map(round_up).and_then(whole),
        }))),
    });
    if topology.nodes().is_empty() && topology.domains().is_empty() {
        let text =
            "There is no topology, so there is no budget. Set server.topology in gpupower.toml.";
        return Outcome::new(&json, text.into());
    }
    Outcome::new(&json, tree::draw(topology, domains, nodes))
}
