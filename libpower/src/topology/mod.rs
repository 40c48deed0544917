//! The power supply of a cluster: a DAG of domains over nodes, and the loads on it.

mod coverage;
mod description;
mod fault;
mod feed_loss;
mod flow;
pub(crate) mod grid;
pub(crate) mod lists;
mod loads;
mod pooled;
pub(crate) mod sum;
mod wiring;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use grid::Grid;

pub use coverage::{Concern, SlurmGpus, SlurmNodes, concerns};
pub use description::{Description, DomainDescription, NodeDescription};
pub use fault::{Element, TopologyFault, TopologyFaults, TopologyProblem};
pub(crate) use loads::tolerance;
pub use loads::{Excess, Loads, round_down, round_up};
pub use pooled::Pooled;
pub use wiring::Wiring;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl $name {
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

id! {
    /// A position in [`Topology::domains`].
    DomainId
}
id! {
    /// A position in [`Topology::nodes`].
    NodeId
}

/// A feed, PDU, rack or power shelf.
#[derive(Clone, Debug, PartialEq)]
pub struct Domain {
    pub name: String,
    /// Bounds the sum of `base_w` and what the children pass up.
    pub limit_w: Option<f64>,
    pub efficiency: f64,
    pub parents: Vec<DomainId>,
    /// Load that belongs to no node, such as a rack's switches.
    pub base_w: f64,
    /// The limit must also hold when any one other domain is lost.
    pub redundant: bool,
    /// Domains of one feed are lost together, and every limit must hold when they are.
    pub feed: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TopologyNode {
    pub name: String,
    pub parents: Vec<DomainId>,
    pub base_w: f64,
    /// The whole node's charge, base load included, until it first reports.
    pub max_w: Option<f64>,
    /// Equal for nodes that are alike: those of one `[[nodes]]` entry, or of one DPS model.
    pub entry: u32,
}

/// A validated topology.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Description"))]
#[serde(try_from = "Description", into = "Description")]
pub struct Topology {
    wiring: Arc<Wiring>,
    grid: Arc<Grid>,
}

impl Topology {
    pub fn domains(&self) -> &[Domain] {
        &self.wiring.domains
    }

    pub fn nodes(&self) -> &[TopologyNode] {
        &self.wiring.nodes
    }

    pub fn domain_id(&self, name: &str) -> Option<DomainId> {
        self.wiring.domain_ids.get(name).copied().map(DomainId)
    }

    pub fn node_id(&self, name: &str) -> Option<NodeId> {
        self.wiring.node_id(name)
    }

    /// Each domain's limit; infinity where it has none.
    pub fn limits(&self) -> Vec<f64> {
        let limits = self.domains().iter().map(|domain| domain.limit_w);
        limits.map(|limit| limit.unwrap_or(f64::INFINITY)).collect()
    }

    /// Each node's base load.
    pub fn base_loads(&self) -> Vec<f64> {
        self.nodes().iter().map(|node| node.base_w).collect()
    }

    /// Every domain above a node, children before their parents.
    pub fn ancestors(&self, node: NodeId) -> Vec<DomainId> {
        self.grid.domains_above(self.grid.tap_of(node)).collect()
    }

    /// Whether a loss that this domain must survive would add to its load.
    pub fn carries_failover(&self, domain: DomainId) -> bool {
        self.grid.rows_of(domain).count() > 1
    }

    /// The load that one watt on a node puts on a domain.
    pub fn weight(&self, node: NodeId, domain: DomainId) -> f64 {
        let terms = self.grid.terms(self.grid.tap_of(node)).iter();
        let on_domain = terms.filter(|term| term.row == domain.index());
        on_domain.map(|term| term.weight).sum()
    }

    pub(crate) fn grid(&self) -> &Arc<Grid> {
        &self.grid
    }
}

impl TryFrom<Wiring> for Topology {
    type Error = TopologyFaults;

    fn try_from(wiring: Wiring) -> Result<Topology, TopologyFaults> {
        let grid = Grid::new(&wiring).map_err(|domain| {
            TopologyFaults(vec![TopologyFault {
                item: Element::Domain(domain.index()),
                problem: TopologyProblem::TooLarge,
            }])
        })?;
        let (wiring, grid) = (Arc::new(wiring), Arc::new(grid));
        Ok(Topology { wiring, grid })
    }
}

impl TryFrom<Description> for Topology {
    type Error = TopologyFaults;

    fn try_from(description: Description) -> Result<Topology, TopologyFaults> {
        Wiring::try_from(description)?.try_into()
    }
}

impl PartialEq for Topology {
    fn eq(&self, other: &Topology) -> bool {
        self.domains() == other.domains() && self.nodes() == other.nodes()
    }
}
