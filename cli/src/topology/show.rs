//! `gpupower topology show`.

use std::collections::BTreeMap;
use std::path::Path;

use host::topology::{DpsFiles, TopologyError};
use libpower::protocol::status::{DomainView, NodeCharge, TopologyView};
use libpower::topology::{DomainId, Loads, Topology, round_down, round_up};
use serde_json::{Value, json};

use super::{concern_lines, floors, tree};
use crate::display::printable;
use crate::meters;
use crate::outcome::{Failure, Outcome};

/// Shows a file with every node charged its base load and the floors that the file tells.
pub fn file(path: &Path, others: DpsFiles) -> Result<Outcome, Failure> {
    let file = host::topology::read(path, others).map_err(|error| match error {
        TopologyError::Faults(_) => Failure::Refused(error.to_string()),
        _ => Failure::bad_input(error),
    })?;
    let charges = floors::least_loads(&file.topology, &floors::from_specs(&file));
    let topology = file.topology;
    let limits = topology.limits();
    let loads = Loads::new(&topology, &limits, &charges);
    let domains = topology.domains().iter().zip((0..).map(DomainId));
    let domains = domains.map(|(domain, id)| DomainView {
        name: domain.name.clone(),
        limit_w: Some(limits[id.index()]),
        rated_w: domain.limit_w,
        charge_w: loads.load(id),
        draw_w: None,
        headroom_w: Some(loads.headroom(id)),
    });
    let nodes = topology.nodes().iter().zip(charges);
    let nodes = nodes.map(|(node, charge_w)| NodeCharge {
        name: node.name.clone(),
        charge_w,
        draw_w: None,
    });
    Ok(view(&TopologyView {
        domains: domains.collect(),
        nodes: nodes.collect(),
        topology,
        gpu_floors_w: BTreeMap::new(),
        concerns: Vec::new(),
        meters: Vec::new(),
    }))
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

/// Shows a topology with what is charged and measured in it.
pub fn view(view: &TopologyView) -> Outcome {
    let (topology, domains, nodes) = (&view.topology, &view.domains, &view.nodes);
    let json = json!({
        "domains": Value::from_iter(topology.domains().iter().zip(domains).map(|(domain, figures)| json!({
            "name": domain.name,
            "parents": names(topology, &domain.parents),
            "efficiency": domain.efficiency,
            "redundant": domain.redundant,
            "feed": domain.feed,
            "limit_w": figures.limit_w.map(round_down).and_then(whole),
            "charge_w": whole(round_up(figures.charge_w)),
            "draw_w": figures.draw_w.map(round_up).and_then(whole),
            "headroom_w": figures.headroom_w.map(round_down).and_then(whole),
        }))),
        "nodes": Value::from_iter(topology.nodes().iter().zip(nodes).map(|(node, figures)| json!({
            "name": node.name,
            "parents": names(topology, &node.parents),
            "charge_w": whole(round_up(figures.charge_w)),
            "draw_w": figures.draw_w.map(round_up).and_then(whole),
        }))),
        "concerns": view.concerns,
        "meters": view.meters,
    });
    if topology.nodes().is_empty() && topology.domains().is_empty() {
        let text = "There is no topology, so there is no budget. Run `gpupower budget set`, or set \
                    server.topology in gpupower.toml.";
        return Outcome::new(&json, text.into());
    }
    let mut text = tree::draw(view);
    for meter in &view.meters {
        text += &format!("{}\n", printable(&meters::line(meter)));
    }
    Outcome::new(&json, text + &concern_lines(&view.concerns))
}
