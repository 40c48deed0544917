//! Nodes and their GPUs, as admins name them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::hostlist::{MAX_HOSTS, expand};
use crate::text::{join, quote};
use crate::units::GpuIndex;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct EntityError(String);

/// A node, or some of its GPUs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Entity {
    pub node: String,
    pub gpus: Option<BTreeSet<GpuIndex>>,
}

impl std::fmt::Display for Entity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Some(gpus) = &self.gpus else {
            return f.write_str(&self.node);
        };
        write!(f, "{}:{}", self.node, join(gpus, ","))
    }
}

impl Entity {
    /// Reads `node001,n[1-4],n5:0-3,n6:[0,2],n7:0,2`.
    pub fn parse_list(text: &str) -> Result<Vec<Entity>, EntityError> {
        let mut entities = Vec::new();
        for item in split_items(text) {
            let (nodes, gpus) = match item.split_once(':') {
                Some((nodes, list)) => match parse_indices(list) {
                    None => return Err(bad_entity(&item, "its GPU indices cannot be read")),
                    gpus => (nodes, gpus),
                },
                None => (&*item, None),
            };
            let nodes = expand(nodes).map_err(|error| bad_entity(&item, &error.to_string()))?;
            if nodes.is_empty() {
                return Err(bad_entity(&item, "it names no node"));
            }
            if (entities.len() + nodes.len()) as u64 > MAX_HOSTS {
                return Err(EntityError(format!(
                    "the entities name more than {MAX_HOSTS} nodes; narrow them"
                )));
            }
            for node in nodes {
                let gpus = gpus.clone();
                entities.push(Entity { node, gpus });
            }
        }
        if entities.is_empty() {
            return Err(bad_entity(text, "it names no node"));
        }
        Ok(entities)
    }
}

fn bad_entity(item: &str, why: &str) -> EntityError {
    let item = quote(item);
    EntityError(format!(
        "bad entity {item}: {why}; write node001, n[1-4] or n1:0-3"
    ))
}

fn parse_indices(list: &str) -> Option<BTreeSet<GpuIndex>> {
    const MOST_GPUS: usize = 256;
    let names = expand(&format!("[{}]", list.trim_matches(['[', ']']))).ok()?;
    if names.len() > MOST_GPUS {
        return None;
    }
    Option::from_iter(names.iter().map(|name| name.parse().ok().map(GpuIndex)))
}

/// Splits at commas outside brackets. Bare numbers after `node:` continue its list of GPUs.
fn split_items(text: &str) -> Vec<String> {
    let mut depth = 0;
    let parts = text.split(|c: char| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        depth == 0 && (c == ',' || c.is_whitespace())
    });
    let mut items: Vec<String> = Vec::new();
    for part in parts.filter(|part| !part.is_empty()) {
        let is_numbers = part.chars().all(|c| c.is_ascii_digit() || c == '-');
        match items.last_mut() {
            Some(last) if is_numbers && last.contains(':') => last.extend([",", part]),
            _ => items.push(part.to_owned()),
        }
    }
    items
}
