//! The one node that differs from its peers: those whose names differ only in their numbers.

use std::collections::{BTreeMap, BTreeSet};

use slurm::gres::write_gres;

use super::cluster::{Cluster, Group, NodeId};
use super::finding::{Fault, Faults, Severity};
use crate::evidence::Hardware;

/// A series needs this many nodes alike before a lone configuration looks like a slip.
const MIN_CONFIGURED_ALIKE: usize = 3;

/// Nodes by a value that they have.
type Tally = BTreeMap<String, Vec<NodeId>>;
type Aspect = fn(&Hardware) -> Option<String>;

fn series(name: &str) -> String {
    name.replace(|c: char| c.is_ascii_digit(), "")
}

/// The value that most nodes have, taken out of the tally, and how many have it.
fn take_usual(tally: &mut Tally) -> Option<(String, usize)> {
    let all: usize = tally.values().map(Vec::len).sum();
    let usual = tally
        .iter()
        .find(|(_, nodes)| nodes.len() * 2 > all)?
        .0
        .clone();
    tally
        .remove_entry(&usual)
        .map(|(usual, nodes)| (usual, nodes.len()))
}

fn models(hardware: &Hardware) -> Option<String> {
    let names: BTreeSet<&str> = hardware.gpus.iter().map(|gpu| gpu.name.as_str()).collect();
    let count = |name: &str| hardware.gpus.iter().filter(|gpu| gpu.name == name).count();
    let parts: Vec<String> = names
        .into_iter()
        .map(|name| format!("{} x {name}", count(name)))
        .collect();
    (!parts.is_empty()).then(|| parts.join(" and "))
}

pub fn check<'a>(cluster: &Cluster<'a>, groups: &[Group<'a>], faults: &mut Faults<'a>) {
    let mut by_series: BTreeMap<String, Tally> = BTreeMap::new();
    for group in groups
        .iter()
        .filter(|group| !group.wanted_gpus.is_empty() && group.sound)
    {
        let gres = write_gres("gpu", &group.wanted_gpus);
        for node in &group.nodes {
            by_series
                .entry(series(cluster.name(*node)))
                .or_default()
                .entry(gres.clone())
                .or_default()
                .push(*node);
        }
    }
    let place = |node: NodeId| cluster.line_of(node).and_then(|line| line.get("Gres"));
    let hardware = |node: NodeId| cluster.input.evidence.hardware.get(cluster.name(node));
    for mut configured in by_series.into_values() {
        for alike in configured.values() {
            let aspects: [(_, Aspect, _); 2] = [
                (
                    "",
                    models,
                    "Check for a replaced or missing GPU; if the difference is meant, give the \
                     node a type of its own.",
                ),
                (
                    "driver ",
                    |hardware| hardware.driver.clone(),
                    "Install the same driver on all of them.",
                ),
            ];
            for (aspect, value_of, fix) in aspects {
                let mut tally = Tally::new();
                for node in alike {
                    if let Some(value) = hardware(*node).and_then(value_of) {
                        tally.entry(value).or_default().push(*node);
                    }
                }
                let Some((usual, count)) = take_usual(&mut tally) else {
                    if tally.len() > 1 {
                        let values: Vec<&str> = tally.keys().map(String::as_str).collect();
                        let fault = Fault::advice(
                            "odd-node",
                            format!(
                                "These nodes are configured alike, but have {aspect}{}.",
                                values.join(", or ")
                            ),
                        );
                        faults.add(
                            &tally.values().flatten().copied().collect::<Vec<_>>(),
                            fault.at(place(alike[0])).fix(fix),
                        );
                    }
                    continue;
                };
                for (value, nodes) in tally {
                    let fault = Fault::warning(
                        "odd-node",
                        format!(
                            "These nodes differ from their peers: they have {aspect}{value}, \
                             where {count} with the same Gres= have {aspect}{usual}."
                        ),
                    );
                    faults.add(&nodes, fault.at(place(nodes[0])).fix(fix));
                }
            }
        }
        if let Some((usual, count @ MIN_CONFIGURED_ALIKE..)) = take_usual(&mut configured)
            && let [(gres, nodes)] = Vec::from_iter(configured).as_slice()
            && let [node] = nodes[..]
            && !gres.eq_ignore_ascii_case(&usual)
        {
            let fault = Fault::new(
                Severity::Advice,
                "odd-node",
                format!(
                    "This node differs from its peers: it has Gres={gres}, where the other \
                     {count} of its series have {usual}."
                ),
            );
            faults.add(
                &[node],
                fault.at(place(node)).fix(format!(
                    "If that is left over from a repair or a slip, write Gres={usual}."
                )),
            );
        }
    }
}
