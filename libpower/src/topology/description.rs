//! A topology as plain data that refers to domains by name. Nothing here is checked yet.

use serde::{Deserialize, Serialize};

use super::{Domain, DomainId, Topology};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Description {
    pub domains: Vec<DomainDescription>,
    pub nodes: Vec<NodeDescription>,
}

/// A feed, PDU, rack or power shelf, with its parents by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a domain object")]
pub struct DomainDescription {
    pub name: String,
    pub limit_w: Option<f64>,
    pub efficiency: f64,
    pub parents: Vec<String>,
    pub base_w: f64,
    pub redundant: bool,
    pub feed: Option<String>,
}

impl Default for DomainDescription {
    fn default() -> Self {
        DomainDescription {
            name: String::new(),
            limit_w: None,
            efficiency: 1.0,
            parents: Vec::new(),
            base_w: 0.0,
            redundant: false,
            feed: None,
        }
    }
}

/// A compute node, with its parents by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields, expecting = "a node object")]
pub struct NodeDescription {
    pub name: String,
    pub parents: Vec<String>,
    pub base_w: f64,
    pub max_w: Option<f64>,
    pub entry: u32,
}

fn names(domains: &[Domain], ids: &[DomainId]) -> Vec<String> {
    Vec::from_iter(ids.iter().map(|id| domains[id.index()].name.clone()))
}

impl From<Topology> for Description {
    fn from(Topology { wiring, .. }: Topology) -> Description {
        let domains = wiring.domains.iter().map(|domain| DomainDescription {
            name: domain.name.clone(),
            limit_w: domain.limit_w,
            efficiency: domain.efficiency,
            parents: names(&wiring.domains, &domain.parents),
            base_w: domain.base_w,
            redundant: domain.redundant,
            feed: domain.feed.clone(),
        });
        let nodes = wiring.nodes.iter().map(|node| NodeDescription {
            parents: names(&wiring.domains, &node.parents),
            name: node.name.clone(),
            base_w: node.base_w,
            max_w: node.max_w,
            entry: node.entry,
        });
        Description {
            domains: domains.collect(),
            nodes: nodes.collect(),
        }
    }
}
