//! A topology with GPUs, written briefly.

use libpower::fit::{Demand, Fit, fit};
use libpower::topology::{
    Description, DomainDescription, Loads, NodeDescription, NodeId, Topology,
};
use libpower::units::Watts;

#[derive(Clone, Debug, Default)]
pub struct Case {
    pub description: Description,
    pub gpus: Vec<Demand>,
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|name| name.to_string()).collect()
}

impl Case {
    pub fn domain(&mut self, name: &str, limit_w: f64, parents: &[&str]) -> &mut DomainDescription {
        self.description.domains.push(DomainDescription {
            name: name.to_owned(),
            limit_w: limit_w.is_finite().then_some(limit_w),
            parents: names(parents),
            ..DomainDescription::default()
        });
        self.description.domains.last_mut().expect("just added")
    }

    pub fn node(&mut self, base_w: f64, parents: &[&str]) -> NodeId {
        let nodes = &mut self.description.nodes;
        nodes.push(NodeDescription {
            name: format!("n{}", nodes.len()),
            base_w,
            parents: names(parents),
            ..NodeDescription::default()
        });
        NodeId(nodes.len() as u32 - 1)
    }

    pub fn gpu(&mut self, node: NodeId, group: u32, rank: u64, floor: u32, target: u32) {
        self.gpus.push(Demand {
            node,
            group,
            rank,
            floor: Watts(floor),
            target: Watts(target),
        });
    }

    pub fn topology(&self) -> Topology {
        Topology::try_from(self.description.clone()).expect("a valid topology")
    }

    pub fn fit(&self) -> Fit {
        let topology = self.topology();
        fit(
            &topology,
            &topology.limits(),
            &topology.base_loads(),
            &self.gpus,
        )
    }

    pub fn caps(&self) -> Vec<u32> {
        self.fit().caps.iter().map(|cap| cap.0).collect()
    }

    pub fn loads_at_floors(&self) -> Loads {
        let topology = self.topology();
        let mut loads = Loads::new(&topology, &topology.limits(), &topology.base_loads());
        for gpu in &self.gpus {
            loads.add(gpu.node, gpu.floor.as_f64());
        }
        loads
    }
}
