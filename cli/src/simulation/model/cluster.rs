//! The simulated machine: GPUs on nodes, beneath a topology with the budget at its top.

use libpower::fit::{Demand, Fit, fit};
use libpower::gpu::LimitRange;
use libpower::topology::{
    Description, DomainDescription, DomainId, Loads, NodeDescription, NodeId, Topology,
    TopologyFaults, round_down, round_up,
};
use libpower::units::{Amount, Watts};

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error(
        "{domain} lacks {missing_w} W even with every GPU at its minimum of {minimum}; raise the \
         limit or take fewer GPUs"
    )]
    TooTight {
        domain: String,
        missing_w: f64,
        minimum: Watts,
    },
    #[error(transparent)]
    Topology(#[from] TopologyFaults),
}

#[derive(Clone, Debug)]
pub struct SimCluster {
    pub range: LimitRange,
    pub budget_w: f64,
    /// The load on the budget without any GPU.
    pub base_w: f64,
    pub(super) topology: Topology,
    pub(super) limits: Vec<f64>,
    /// By GPU: its node, and what one of its watts weighs on the budget.
    pub(super) gpus: Vec<(NodeId, f64)>,
}

impl SimCluster {
    /// Spreads the GPUs evenly over the site's nodes. A `budget` in watts bounds the whole load.
    /// As a share, it is the load with every GPU at that share of its maximum.
    pub fn new(
        site: Option<&Topology>,
        gpu_count: usize,
        range: LimitRange,
        budget: Amount,
    ) -> Result<SimCluster, ClusterError> {
        let topology = beneath_a_budget(site)?;
        let top = DomainId(topology.domains().len() as u32 - 1);
        let mut limits = topology.limits();
        let mut gpus = Vec::new();
        for gpu in 0..gpu_count {
            let node = NodeId((gpu * topology.nodes().len() / gpu_count) as u32);
            gpus.push((node, topology.weight(node, top)));
        }
        let base_w = Loads::new(&topology, &limits, &topology.base_loads()).load(top);
        let budget_w = match budget {
            Amount::Watts(watts) => watts.as_f64(),
            Amount::Share(_) => {
                const WHOLE: Watts = Watts(1_000_000);
                let full: f64 = gpus.iter().map(|gpu| gpu.1 * range.max.as_f64()).sum();
                let watts = base_w + full * budget.of(WHOLE).as_f64() / WHOLE.as_f64();
                round_up(watts)
            }
        };
        limits[top.index()] = round_down(budget_w);
        let cluster = SimCluster {
            range,
            budget_w,
            base_w,
            topology,
            limits,
            gpus,
        };
        match cluster.loads_at(range.min).excesses().first() {
            None => Ok(cluster),
            Some(excess) => Err(ClusterError::TooTight {
                domain: cluster.topology.domains()[excess.domain.index()]
                    .name
                    .clone(),
                missing_w: round_up(excess.watts),
                minimum: range.min,
            }),
        }
    }

    pub fn gpu_count(&self) -> usize {
        self.gpus.len()
    }

    /// `fixed` is each node's load apart from the demands.
    pub(super) fn fit(&self, fixed: &[f64], demands: &[Demand]) -> Fit {
        fit(&self.topology, &self.limits, fixed, demands)
    }

    fn loads_at(&self, cap: Watts) -> Loads {
        let mut loads = self.topology.base_loads();
        for (node, _) in &self.gpus {
            loads[node.index()] += cap.as_f64();
        }
        Loads::new(&self.topology, &self.limits, &loads)
    }

    /// The highest limit that all GPUs can have at once.
    pub fn equal_cap(&self) -> Watts {
        let caps = Vec::from_iter((self.range.min.0..=self.range.max.0).map(Watts));
        caps[caps.partition_point(|cap| self.loads_at(*cap).excesses().is_empty()) - 1]
    }

    /// The same site with only as many GPUs as fit at full power.
    pub(super) fn with_fewer_gpus(&self) -> SimCluster {
        let mut loads = self.loads_at(Watts(0));
        let mut fewer = self.clone();
        (fewer.gpus).retain(|(node, _)| loads.try_add(*node, self.range.max.as_f64()).is_ok());
        fewer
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
