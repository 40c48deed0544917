//! The simulated machine: GPUs on nodes, beneath a topology with the budget at its top.

use std::collections::{BTreeMap, BTreeSet};

use libpower::fit::{Demand, Fit, fit};
use libpower::gpu::LimitRange;
use libpower::topology::{
    Description, DomainDescription, DomainId, Loads, NodeDescription, NodeId, Topology,
    TopologyFaults, round_down, round_up,
};
use libpower::units::{Amount, Watts};

use crate::simulation::Hardware;

/// Shares are taken of this, so that they lose no digit.
const WHOLE: Watts = Watts(1_000_000);

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error(
        "{domain} lacks {missing_w} W even with every GPU at its minimum of {minimum}; raise the \
         limit or take fewer GPUs"
    )]
    TooTight {
        domain: String,
        missing_w: f64,
        minimum: String,
    },
    #[error(transparent)]
    Topology(#[from] TopologyFaults),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SimGpu {
    pub node: NodeId,
    pub range: LimitRange,
    /// What one of its watts weighs on the budget.
    pub weight: f64,
}

#[derive(Clone, Debug)]
pub struct SimCluster {
    /// The highest load that all limits together allow.
    pub budget_w: f64,
    /// The site's domains that make it less than the budget that was given.
    pub binding_domains: Vec<String>,
    /// The load on the budget without any GPU.
    pub base_w: f64,
    pub(super) topology: Topology,
    pub(super) limits: Vec<f64>,
    pub(super) gpus: Vec<SimGpu>,
}

impl SimCluster {
    /// A `budget` in watts bounds the whole load. As a share, it is the load with every GPU at that share of its maximum.
    pub fn new(hardware: &Hardware, budget: Amount) -> Result<SimCluster, ClusterError> {
        let topology = beneath_a_budget(hardware.site.as_ref())?;
        let top = DomainId(topology.domains().len() as u32 - 1);
        let mut limits = topology.limits();
        let gpus = Vec::from_iter(hardware.gpus.iter().map(|&(node, range)| SimGpu {
            node,
            range,
            weight: topology.weight(node, top),
        }));
        let base_w = Loads::new(&topology, &limits, &topology.base_loads()).load(top);
        let budget_w = match budget {
            Amount::Watts(watts) => watts.as_f64(),
            Amount::Share(_) => {
                let full: f64 = gpus
                    .iter()
                    .map(|gpu| gpu.weight * gpu.range.max.as_f64())
                    .sum();
                round_up(base_w + full * budget.of(WHOLE).as_f64() / WHOLE.as_f64())
            }
        };
        limits[top.index()] = round_down(budget_w);
        let mut cluster = SimCluster {
            budget_w,
            binding_domains: Vec::new(),
            base_w,
            topology,
            limits,
            gpus,
        };
        if let Some(excess) = cluster.loads(&cluster.caps_at(Watts(0))).excesses().first() {
            let minimums = BTreeSet::from_iter(cluster.gpus.iter().map(|gpu| gpu.range.min));
            return Err(ClusterError::TooTight {
                domain: cluster.topology.domains()[excess.domain.index()]
                    .name
                    .clone(),
                missing_w: round_up(excess.watts),
                minimum: Vec::from_iter(minimums.iter().map(Watts::to_string)).join(" or "),
            });
        }
        cluster.find_binding(top);
        Ok(cluster)
    }

    /// Raises every GPU as far as it goes, and sees what stops them.
    fn find_binding(&mut self, top: DomainId) {
        let demands = Vec::from_iter(self.gpus.iter().map(|gpu| Demand {
            node: gpu.node,
            group: 0,
            rank: 0,
            floor: gpu.range.min,
            target: gpu.range.max,
        }));
        let answer = self.fit(&self.topology.base_loads(), &demands);
        let mut full = BTreeSet::from_iter(answer.limited_by.into_iter().flatten());
        let is_top_full = full.remove(&top);
        let domains = self.topology.domains();
        self.binding_domains = full
            .iter()
            .map(|id| domains[id.index()].name.clone())
            .collect();
        if full.is_empty() || is_top_full {
            return;
        }
        // The fit rounds each GPU down to whole watts, which leaves a little of each full domain unused.
        let mut loads = self.loads(&answer.caps);
        for (gpu, cap) in self.gpus.iter().zip(answer.caps) {
            loads.add(
                gpu.node,
                loads
                    .room_for(gpu.node)
                    .min(gpu.range.max.above(cap))
                    .as_f64(),
            );
        }
        self.budget_w = round_up(loads.load(top));
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.len()
    }

    /// How many GPUs there are of each lowest and highest limit.
    pub fn models(&self) -> BTreeMap<(Watts, Watts), usize> {
        let mut models = BTreeMap::new();
        for gpu in &self.gpus {
            *models.entry((gpu.range.min, gpu.range.max)).or_default() += 1;
        }
        models
    }

    /// `fixed` is each node's load apart from the demands.
    pub(super) fn fit(&self, fixed: &[f64], demands: &[Demand]) -> Fit {
        fit(&self.topology, &self.limits, fixed, demands)
    }

    pub(super) fn node_loads(&self, caps: &[Watts]) -> Vec<f64> {
        let mut loads = self.topology.base_loads();
        for (gpu, cap) in self.gpus.iter().zip(caps) {
            loads[gpu.node.index()] += cap.as_f64();
        }
        loads
    }

    fn loads(&self, caps: &[Watts]) -> Loads {
        Loads::new(&self.topology, &self.limits, &self.node_loads(caps))
    }

    /// Every GPU at the same part of its maximum, of which `WHOLE` is all.
    fn caps_at(&self, part: Watts) -> Vec<Watts> {
        let cap = |max: Watts| Watts((max.as_f64() * part.as_f64() / WHOLE.as_f64()) as u32);
        self.gpus
            .iter()
            .map(|gpu| gpu.range.clamp(cap(gpu.range.max)))
            .collect()
    }

    /// The highest share of their maximum that all GPUs can have at once.
    pub(super) fn equal_caps(&self) -> Vec<Watts> {
        let parts = Vec::from_iter((0..=WHOLE.0).step_by(100).map(Watts));
        let fits = |part: &Watts| self.loads(&self.caps_at(*part)).excesses().is_empty();
        self.caps_at(parts[parts.partition_point(fits) - 1])
    }

    /// The same site with only as many GPUs as fit at full power. Each model keeps about the same share of its GPUs.
    pub(super) fn with_fewer_gpus(&self) -> SimCluster {
        let (models, mut seen) = (self.models(), BTreeMap::new());
        let mut order = Vec::new();
        for (index, gpu) in self.gpus.iter().enumerate() {
            let model = (gpu.range.min, gpu.range.max);
            let place: &mut usize = seen.entry(model).or_default();
            order.push((*place * self.gpus.len() / models[&model], index));
            *place += 1;
        }
        order.sort_unstable();
        let mut loads = self.loads(&[]);
        order.retain(|(_, index)| {
            let gpu = self.gpus[*index];
            loads.try_add(gpu.node, gpu.range.max.as_f64()).is_ok()
        });
        order.sort_unstable_by_key(|(_, index)| *index);
        SimCluster {
            gpus: order.iter().map(|(_, index)| self.gpus[*index]).collect(),
            ..self.clone()
        }
    }
}

/// The site, or one node, with a last domain above everything.
fn beneath_a_budget(site: Option<&Topology>) -> Result<Topology, TopologyFaults> {
    let mut site = match site {
        Some(site) => Description::from(site.clone()),
        None => Description {
            domains: Vec::new(),
            nodes: vec![NodeDescription {
                name: "cluster".to_owned(),
                ..NodeDescription::default()
            }],
        },
    };
    let mut name = "the budget".to_owned();
    while site.domains.iter().any(|domain| domain.name == name) {
        name.push('\'');
    }
    let of_domains = site.domains.iter_mut().map(|domain| &mut domain.parents);
    let of_nodes = site.nodes.iter_mut().map(|node| &mut node.parents);
    for parents in of_domains.chain(of_nodes).filter(|list| list.is_empty()) {
        parents.push(name.clone());
    }
    site.domains.push(DomainDescription {
        name,
        ..DomainDescription::default()
    });
    site.try_into()
}
