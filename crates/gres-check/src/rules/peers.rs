//! The one node that differs from its peers: those whose names differ only in their numbers.

use std::collections::BTreeMap;

use slurm::conf::syntax::Pair;
use slurm::gres::write_gres;

use super::ConfNodeId;
use super::cluster::{ClusterConfig, NodeGroup};
use super::lint::{Lint, Lints};
use crate::evidence::Hardware;

/// A series needs this many nodes alike before a lone configuration looks like a slip.
const MIN_CONFIGURED_ALIKE: usize = 3;

/// Nodes by a value that they have.
type NodesByValue = BTreeMap<String, Vec<ConfNodeId>>;

/// One way in which nodes' hardware can differ.
struct Aspect {
    /// What stands before a value in a message.
    prefix: &'static str,
    value: fn(&Hardware) -> Option<String>,
    fix: &'static str,
}

const ASPECTS: [Aspect; 2] = [
    Aspect {
        prefix: "",
        value: models,
        fix: "Check for a replaced or missing GPU; if the difference is meant, give the node a \
              type of its own.",
    },
    Aspect {
        prefix: "driver ",
        value: |hardware| hardware.driver.clone(),
        fix: "Install the same driver on all of them.",
    },
];

fn series(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

/// Removes the value that most nodes have, and returns it with their number.
fn take_usual(by_value: &mut NodesByValue) -> Option<(String, usize)> {
    let all: usize = by_value.values().map(Vec::len).sum();
    let (usual, _) = by_value.iter().find(|(_, nodes)| nodes.len() * 2 > all)?;
    let usual = usual.clone();
    let count = by_value.remove(&usual)?.len();
    Some((usual, count))
}

fn models(hardware: &Hardware) -> Option<String> {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for gpu in &hardware.gpus {
        *counts.entry(&gpu.name).or_default() += 1;
    }
    let parts = counts.iter().map(|(name, n)| format!("{n} x {name}"));
    parts.reduce(|all, part| format!("{all} and {part}"))
}

fn gres_of<'a>(cluster: &ClusterConfig<'a>, node: ConfNodeId) -> Option<Pair<'a>> {
    cluster.line_of(node)?.get("Gres")
}

pub fn check<'a>(cluster: &ClusterConfig<'a>, groups: &[NodeGroup<'a>], lints: &mut Lints<'a>) {
    let mut by_series: BTreeMap<String, NodesByValue> = BTreeMap::new();
    for group in groups {
        if group.wanted_gpus.is_empty() || !group.sound {
            continue;
        }
        let gres = write_gres("gpu", &group.wanted_gpus);
        for node in &group.nodes {
            let by_gres = by_series.entry(series(cluster.name(*node))).or_default();
            by_gres.entry(gres.clone()).or_default().push(*node);
        }
    }
    for mut by_gres in by_series.into_values() {
        for alike in by_gres.values() {
            for aspect in &ASPECTS {
                compare_hardware(cluster, alike, aspect, lints);
            }
        }
        if let Some((usual, count @ MIN_CONFIGURED_ALIKE..)) = take_usual(&mut by_gres)
            && let [(gres, nodes)] = Vec::from_iter(by_gres).as_slice()
            && let [node] = nodes[..]
            && !gres.eq_ignore_ascii_case(&usual)
        {
            let cause = format!(
                "This node differs from its peers: it has Gres={gres}, where the other {count} of \
                 its series have {usual}."
            );
            let fix = format!("If that is left over from a repair or a slip, write Gres={usual}.");
            let lint = Lint::advice("odd-node", cause).at(gres_of(cluster, node));
            lints.add(&[node], lint.fix(fix));
        }
    }
}

/// `alike` are the nodes of one series that have the same `Gres=`.
fn compare_hardware<'a>(
    cluster: &ClusterConfig<'a>,
    alike: &[ConfNodeId],
    aspect: &Aspect,
    lints: &mut Lints<'a>,
) {
    let Aspect { prefix, value, fix } = *aspect;
    let mut by_value = NodesByValue::new();
    for node in alike {
        let hardware = cluster.input.evidence.hardware.get(cluster.name(*node));
        if let Some(value) = hardware.and_then(value) {
            by_value.entry(value).or_default().push(*node);
        }
    }
    if let Some((usual, count)) = take_usual(&mut by_value) {
        for (value, nodes) in by_value {
            let cause = format!(
                "These nodes differ from their peers: they have {prefix}{value}, where {count} \
                 with the same Gres= have {prefix}{usual}."
            );
            let lint = Lint::warning("odd-node", cause).at(gres_of(cluster, nodes[0]));
            lints.add(&nodes, lint.fix(fix));
        }
    } else if by_value.len() > 1 {
        let (values, nodes): (Vec<String>, Vec<Vec<ConfNodeId>>) = by_value.into_iter().unzip();
        let values = values.join(", or ");
        let cause = format!("These nodes are configured alike, but have {prefix}{values}.");
        let lint = Lint::advice("odd-node", cause).at(gres_of(cluster, alike[0]));
        lints.add(&nodes.concat(), lint.fix(fix));
    }
}
