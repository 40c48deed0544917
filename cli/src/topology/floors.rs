//! Whether every GPU could have its floor at the same time.

use std::fmt;

use host::topology::TopologyFile;
use libpower::topology::{Excess, Loads, Topology, round_up};
use serde::Serialize;

/// The share of a GPU's maximum that the built-in bundles take as its floor.
const FLOOR_SHARE: f64 = 0.5;

/// A domain in which the floors do not fit.
#[derive(Serialize)]
pub struct Overload {
    domain: String,
    limit_w: Option<f64>,
    missing_w: u64,
}

impl Overload {
    pub fn all(topology: &Topology, excesses: &[Excess]) -> Vec<Overload> {
        let overloads = excesses.iter().map(|excess| {
            let domain = &topology.domains()[excess.domain.index()];
            Overload {
                domain: domain.name.clone(),
                limit_w: domain.limit_w,
                missing_w: round_up(excess.watts).max(1.0) as u64,
            }
        });
        overloads.collect()
    }
}

impl fmt::Display for Overload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "The floors do not fit in {}: {} W missing. Raise its limit, lower the floors or move \
             nodes.",
            self.domain, self.missing_w
        )
    }
}

#[derive(Serialize)]
pub struct FloorCheck {
    /// None if that depends on nodes whose GPUs are unknown.
    pub floors_fit: Option<bool>,
    overloaded: Vec<Overload>,
    nodes_with_unknown_floors: usize,
}

/// By node: the sum of its GPUs' floors, as far as the file tells.
pub fn from_specs(file: &TopologyFile) -> Vec<Option<f64>> {
    let gpus = file.gpus.iter();
    gpus.map(|gpus| gpus.map(|gpus| gpus.min_w.max(gpus.max_w * FLOOR_SHARE)))
        .collect()
}

/// Each node's load at its floors; its base load where they are unknown.
pub fn least_loads(topology: &Topology, floors: &[Option<f64>]) -> Vec<f64> {
    let nodes = topology.nodes().iter().zip(floors);
    nodes
        .map(|(node, floors)| node.base_w + floors.unwrap_or(0.0))
        .collect()
}

impl FloorCheck {
    /// `floors` has the sum of each node's GPUs' floors, where that is known.
    pub fn new(topology: &Topology, floors: &[Option<f64>]) -> FloorCheck {
        let limits = topology.limits();
        let least = least_loads(topology, floors);
        let most: Vec<f64> = (topology.nodes().iter().zip(floors).zip(&least))
            .map(|((node, floors), least)| match floors {
                Some(_) => *least,
                None => node.max_w.unwrap_or(f64::INFINITY),
            })
            .collect();
        let excesses = Loads::new(topology, &limits, &least).excesses();
        let overloaded = Overload::all(topology, &excesses);
        FloorCheck {
            floors_fit: if !overloaded.is_empty() {
                Some(false)
            } else if Loads::new(topology, &limits, &most).excesses().is_empty() {
                Some(true)
            } else {
                None
            },
            overloaded,
            nodes_with_unknown_floors: floors.iter().filter(|floors| floors.is_none()).count(),
        }
    }
}

impl fmt::Display for FloorCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.floors_fit {
            Some(true) => writeln!(f, "All floors fit."),
            Some(false) => self.overloaded.iter().try_for_each(|o| writeln!(f, "{o}")),
            None => writeln!(
                f,
                "The base loads fit. Only they could be checked for the nodes whose GPUs are \
                 unknown ({}).",
                self.nodes_with_unknown_floors
            ),
        }
    }
}
