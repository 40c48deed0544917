//! Hostlists that miss the nodes they were meant for.

use std::collections::{HashMap, HashSet};

use libpower::hostlist::{self, Hostlist};
use slurm::conf::syntax::Pair;

use super::ConfNodeId;
use super::cluster::ClusterConfig;

use super::hostlists::{self, MAX_NODES};
use super::lint::{Lint, Lints};
use super::messages::COUNT_TOO_LOW;
use crate::edit::TextEdit;

/// A name without letter case, zero padding and domain.
fn loosely(name: &str) -> String {
    let mut loose = String::new();
    let mut in_number = false;
    for c in name.split('.').next().unwrap_or(name).chars() {
        if c != '0' || in_number {
            loose.push(c.to_ascii_lowercase());
            in_number = c.is_ascii_digit();
        }
    }
    loose
}

type LooseNames = HashMap<String, ConfNodeId>;

pub fn check<'a>(cluster: &mut ClusterConfig<'a>, lints: &mut Lints<'a>) {
    for line in &cluster.node_lines {
        if line.names.value == "ALL" {
            let lint = Lint::error("hostlist", "ALL is reserved and cannot name a node.");
            lints.add_for_all(lint.at(line.names).fix(
                "Name the nodes, or write NodeName=DEFAULT for values that later lines inherit.",
            ));
        }
    }
    let defined = cluster.defined().iter();
    let loose = LooseNames::from_iter(defined.map(|node| (loosely(cluster.name(*node)), *node)));
    check_partitions(cluster, &loose, lints);
    let mut strangers = Vec::new();
    for (list, undefined) in std::mem::take(&mut cluster.undefined) {
        if !cluster.trusts(list.statement) && list.value.contains(char::is_whitespace) {
            continue;
        }
        if list.value.eq_ignore_ascii_case("DEFAULT") || list.value.eq_ignore_ascii_case("ALL") {
            lints.add_for_all(keyword_as_node(list).if_gpus_are_lost());
            continue;
        }
        let meant = nodes_meant(cluster, list, &undefined, &loose);
        if !meant.is_empty() {
            let lint = misspelt(cluster, list, &undefined, &loose).if_gpus_are_lost();
            lints.add(&meant, lint.slurm_says(COUNT_TOO_LOW));
        } else if !cluster.slurm_conf_incomplete && cluster.setting("MaxNodeCount").is_none() {
            strangers.push((list, undefined));
        }
    }
    let names = hostlist::fold(strangers.iter().flat_map(|(_, names)| names));
    for (list, _) in strangers.iter().filter(|_| cluster.input.nodes.is_none()) {
        let message = "gres.conf names these nodes, but slurm.conf does not define them.";
        let fix = "Remove the names from gres.conf, or define the nodes in slurm.conf.";
        let mut lint = Lint::advice("unknown-node", message).at(*list).fix(fix);
        lint.finding.nodes.clone_from(&names);
        lints.add_for_all(lint);
    }
}

fn keyword_as_node(list: Pair) -> Lint {
    let message = format!(
        "gres.conf has no NodeName={}: the line is for a node of that name, and so for none.",
        list.value
    );
    let text = &list.statement.text;
    let next_word = text.len() - text[list.span().end..].trim_ascii_start().len();
    let edit = TextEdit::replace(list.statement, list.span().start..next_word, "");
    Lint::error("node-name", message)
        .at(list)
        .fix("Remove NodeName= to apply the line to every node, or name the nodes.")
        .edit(edit)
}

/// The nodes that a list would hold but for padding, case or a domain.
fn nodes_meant(
    cluster: &ClusterConfig,
    list: Pair,
    undefined: &[String],
    loose: &LooseNames,
) -> Vec<ConfNodeId> {
    let named: HashSet<&ConfNodeId> = cluster.readers(list.statement).iter().collect();
    let similar = undefined.iter().filter_map(|it| loose.get(&loosely(it)));
    similar.filter(|it| !named.contains(it)).copied().collect()
}

fn misspelt<'a>(
    cluster: &ClusterConfig,
    list: Pair<'a>,
    undefined: &[String],
    loose: &LooseNames,
) -> Lint<'a> {
    let (wrong, right): (Vec<&String>, Vec<&str>) = undefined
        .iter()
        .filter_map(|name| Some((name, cluster.name(*loose.get(&loosely(name))?))))
        .unzip();
    let message = format!(
        "The line names {}, but slurm.conf defines {}. Slurm compares node names exactly, zero \
         padding and letter case included, so the line misses these nodes.",
        hostlist::fold(&wrong),
        hostlist::fold(&right),
    );
    let names = hostlist::expand(list.value).unwrap_or_default();
    let corrected = hostlist::compress(names.iter().map(|name| {
        let node = cluster.find(name).or(loose.get(&loosely(name)).copied());
        node.map_or(name.as_str(), |node| cluster.name(node))
    }));
    let lint = Lint::error("node-name", message).at(list);
    if names.is_empty() {
        return lint.fix(format!("Write {}={corrected}.", list.key));
    }
    lint.rewrite(list, list.key, &corrected)
}

fn check_partitions<'a>(cluster: &ClusterConfig<'a>, loose: &LooseNames, lints: &mut Lints<'a>) {
    let sets = cluster.lines_of_kind(&["NodeSet"]);
    let sets: HashSet<&str> = sets.map(|set| set.value).collect();
    for line in cluster.lines_of_kind(&["PartitionName", "NodeSet"]) {
        let Some(list) = line.statement.get("Nodes") else {
            continue;
        };
        let mut room = MAX_NODES;
        if Hostlist::parse(list.value).is_ok_and(|names| names.count() > room) {
            continue;
        }
        let (mut names, lint) = hostlists::read(list, cluster.version, &mut room);
        if let Some(lint) = lint {
            lints.add_for_all(lint);
            continue;
        }
        names.retain(|name| cluster.find(name).is_none() && !sets.contains(name.as_str()));
        let meant = nodes_meant(cluster, list, &names, loose);
        if !meant.is_empty() {
            let lint = misspelt(cluster, list, &names, loose);
            lints.add(&meant, lint.slurm_says("Invalid node names in partition"));
        }
    }
}
