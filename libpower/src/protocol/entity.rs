//! Nodes and their GPUs, as admins name them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::hostlist::{MAX_HOSTS, expand};
use crate::text::quote;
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
        let indices = Vec::from_iter(gpus.iter().map(ToString::to_string));
        write!(f, "{}:{}", self.node, indices.join(","))
    }
}

impl Entity {
    /// Reads `node001,n[1-4],n5:0-3,n6:[0,2],n7:0,2`.
    pub fn parse_list(text: &str) -> Result<Vec<Entity>, EntityError> {
        const MOST_GPUS: usize = 256;
        let bad = |item: &str, why: String| {
            EntityError(format!(
                "bad entity {}: {why}; write node001, n[1-4] or n1:0-3",
                quote(item)
            ))
        };
        let mut entities = Vec::new();
        for item in split_items(text) {
            let (nodes, gpus) = item
                .split_once(':')
                .map_or((&*item, None), |(nodes, gpus)| (nodes, Some(gpus)));
            let indices = |list: &str| {
                let names = expand(&format!("[{}]", list.trim_matches(['[', ']'])))
                    .ok()
                    .filter(|names| names.len() <= MOST_GPUS)?;
                names
                    .iter()
                    .map(|name| name.parse().ok().map(GpuIndex))
                    .collect::<Option<BTreeSet<_>>>()
            };
            let gpus = gpus
                .map(|list| {
                    indices(list).ok_or_else(|| bad(&item, "its GPU indices cannot be read".into()))
                })
                .transpose()?;
            let nodes = expand(nodes).map_err(|error| bad(&item, error.to_string()))?;
            if nodes.is_empty() {
                return Err(bad(&item, "it names no node".into()));
            }
            if (entities.len() + nodes.len()) as u64 > MAX_HOSTS {
                return Err(EntityError(format!(
                    "the entities name more than {MAX_HOSTS} nodes; narrow them"
                )));
            }
            entities.extend(nodes.into_iter().map(|node| Entity {
                node,
                gpus: gpus.clone(),
            }));
        }
        if entities.is_empty() {
            Err(bad(text, "it names no node".into()))
        } else {
            Ok(entities)
        }
    }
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
        match items.last_mut() {
            Some(last)
                if last.contains(':')
                    && part
                        .bytes()
                        .all(|byte| byte.is_ascii_digit() || byte == b'-') =>
            {
                last.extend([",", part]);
            }
            _ => items.push(part.to_owned()),
        }
    }
    items
}
