//! Hostlists that are malformed, or that miss the nodes they were meant for.

use std::collections::{HashMap, HashSet};

use libpower::hostlist::{self, Hostlist, HostlistError};
use slurm::conf::syntax::Pair;
use slurm::version::SlurmVersion;

use super::cluster::{Cluster, MAX_NODES, NodeId};
use super::finding::{Fault, Faults, Severity};
use crate::patch::Edit;

/// The names that a list means, and its fault if it has one. A list with an obvious slip is read
/// as it was meant, so that the slip is reported once and not through all its effects.
pub fn read<'a>(
    list: Pair<'a>,
    version: SlurmVersion,
    room: &mut u64,
) -> (Vec<String>, Option<Fault<'a>>) {
    let written = list.value;
    let parsed = version.parse_hostlist(written);
    let mut take = |names: &Hostlist| {
        *room = room.checked_sub(names.count())?;
        names.names().ok()
    };
    let slip = match &parsed {
        Ok(names) => match oddity(written) {
            Some(slip) => slip,
            None => {
                return take(names).map_or_else(
                    || (Vec::new(), Some(too_large(list))),
                    |names| (names, None),
                );
            }
        },
        Err(HostlistError::TooLarge(_)) => return (Vec::new(), Some(too_large(list))),
        Err(error) => Fault::error("hostlist", format!("The hostlist is malformed: {error}."))
            .slurm_says("Invalid range, or Unable to create NodeName list"),
    };
    let meant = match parsed {
        Err(HostlistError::Suffix(_)) => Hostlist::parse(written)
            .ok()
            .filter(|names| names.count() <= 64)
            .and_then(|names| names.names().ok())
            .map(|names| names.join(",")),
        _ => repair(written),
    };
    let names = Hostlist::parse(meant.as_deref().unwrap_or(written))
        .ok()
        .and_then(|names| take(&names));
    let fault = match meant {
        Some(meant) => slip
            .fix(format!("Write {}={meant}.", list.key))
            .edit(Edit::set_value(list, &meant)),
        None => slip.fix("Write the list in the form gpu[01-08,12]."),
    };
    (names.unwrap_or_default(), Some(fault.at(list)))
}

fn too_large(list: Pair) -> Fault {
    let message = format!(
        "The hostlist is too large: it takes the file beyond {MAX_NODES} nodes, so it was not \
         expanded."
    );
    Fault::error("hostlist", message)
        .at(list)
        .fix("Narrow its ranges to the nodes that exist.")
}

/// What Slurm accepts, although nobody means it.
fn oddity<'a>(written: &str) -> Option<Fault<'a>> {
    let outside = |item: &str| {
        item.split('[')
            .map(|part| {
                part.split_once(']')
                    .map_or(part, |(_, after)| after)
                    .to_owned()
            })
            .collect::<String>()
    };
    if written.matches(']').count() > written.matches('[').count() {
        let message = format!(
            "{written} has a ] with no opening bracket, so Slurm takes it as a literal node name \
             and the nodes that were meant are not defined by it."
        );
        return Some(
            Fault::error("hostlist", message)
                .slurm_says("Unable to determine this slurmd's NodeName"),
        );
    }
    if written.contains(['{', '(', '*', '\''])
        && outside(written).contains(['{', '(', '*', '\''])
        && list_is_plain(written)
    {
        let message = format!(
            "{written} is no hostlist: Slurm knows only square brackets, and takes other \
             characters as part of the name."
        );
        return Some(Fault::error("hostlist", message));
    }
    let mut brackets = written
        .split('[')
        .skip(1)
        .filter_map(|part| part.split(']').next());
    brackets
        .any(|inner| {
            inner
                .split(',')
                .any(|range| range.ends_with('-') || range.contains([' ', '+']))
        })
        .then(|| {
            let read = hostlist::expand(written)
                .map(hostlist::compress)
                .unwrap_or_default();
            Fault::warning(
                "hostlist",
                format!(
                    "Slurm reads the hostlist {written} as {read}, which is unlikely to be meant."
                ),
            )
        })
}

/// Not one of the controller's functions, such as `blockwith{n1}`, which only partitions may use.
fn list_is_plain(written: &str) -> bool {
    !["block", "switch", "feature"]
        .iter()
        .any(|function| written.starts_with(function) && written.contains('{'))
}

/// The well-formed list that a malformed one most likely stands for.
fn repair(written: &str) -> Option<String> {
    let mut text = written
        .replace(['{', '('], "[")
        .replace(['}', ')'], "]")
        .replace("..", "-")
        .replace(['\'', '+'], "");
    text = text
        .replace(['\u{2013}', '\u{2014}', ':'], "-")
        .replace(", ", ",")
        .replace(",]", "]")
        .replace(",,", ",");
    let in_range = |c: char| c.is_ascii_digit() || c == '-' || c == ',';
    let (opening, closing) = (text.matches('[').count(), text.matches(']').count());
    if opening > closing {
        let start = text.rfind('[')? + 1;
        let inner = text[start..]
            .split(|c| !in_range(c))
            .next()?
            .trim_end_matches([',', '-']);
        text.insert(start + inner.len(), ']');
    } else if closing > opening {
        let end = text.rfind(']')?;
        let head = text[..end].trim_end_matches(in_range);
        let hyphens = text[head.len()..]
            .bytes()
            .take_while(|c| *c == b'-')
            .count();
        text.insert(head.len() + hyphens, '[');
    }
    (text != written && Hostlist::parse(&text).is_ok() && oddity(&text).is_none()).then_some(text)
}

pub fn repeated<'a>(names: Pair<'a>, first: Pair<'a>) -> Fault<'a> {
    Fault::error(
        "duplicate-node",
        "slurm.conf defines these nodes twice, which stops every Slurm daemon.",
    )
    .at(names)
    .related(first)
    .slurm_says("fatal: Duplicated NodeHostName in config file")
    .fix("Keep each node in one NodeName= line.")
}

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

type LooseNames = HashMap<String, NodeId>;

pub fn check<'a>(cluster: &mut Cluster<'a>, faults: &mut Faults<'a>) {
    for line in &cluster.node_lines {
        if line.names.value == "ALL" {
            let fault = Fault::error("hostlist", "ALL is reserved and cannot name a node.");
            faults.add_for_all(fault.at(line.names).fix(
                "Name the nodes, or write NodeName=DEFAULT for values that later lines inherit.",
            ));
        }
    }
    let loose: LooseNames = cluster
        .defined()
        .iter()
        .map(|node| (loosely(cluster.name(*node)), *node))
        .collect();
    check_partitions(cluster, &loose, faults);
    for (list, strangers) in std::mem::take(&mut cluster.strangers) {
        if !cluster.trusts(list.statement) && list.value.contains(char::is_whitespace) {
            continue;
        }
        if ["DEFAULT", "ALL"]
            .iter()
            .any(|word| list.value.eq_ignore_ascii_case(word))
        {
            let message = format!(
                "gres.conf has no NodeName={}: the line is for a node of that name, and so for \
                 none.",
                list.value
            );
            let blanks = list.statement.text[list.span().end..]
                .bytes()
                .take_while(u8::is_ascii_whitespace)
                .count();
            let edit = Edit::replace(
                list.statement,
                list.span().start..list.span().end + blanks,
                "",
            );
            let fix = "Remove NodeName= to apply the line to every node, or name the nodes.";
            faults.add_for_all(
                Fault::error("node-name", message)
                    .at(list)
                    .fix(fix)
                    .edit(edit),
            );
            cluster.gres_conf_incomplete = true;
            continue;
        }
        let meant = nodes_meant(cluster, list, &strangers, &loose);
        if !meant.is_empty() {
            // With lines of their own, the nodes may work regardless.
            let deprived = meant
                .iter()
                .any(|node| !cluster.is_named_in_gres_conf(*node));
            let severity = if deprived {
                Severity::Error
            } else {
                Severity::Warning
            };
            let fault = misspelt(cluster, severity, list, &strangers, &loose);
            faults.add(
                &meant,
                fault.slurm_says("gres/gpu count reported lower than configured"),
            );
            cluster.distrust_nodes(&meant);
        } else if !cluster.slurm_conf_incomplete && cluster.setting("MaxNodeCount").is_none() {
            let names = hostlist::fold(&strangers);
            let message = format!("gres.conf names {names}, which slurm.conf does not define.");
            let fault = Fault::advice("unknown-node", message).at(list);
            faults.add_for(
                cluster,
                list.statement,
                fault.fix("Remove the names from gres.conf, or define the nodes in slurm.conf."),
            );
        }
    }
}

/// The nodes that a list would hold but for padding, case or a domain.
fn nodes_meant(
    cluster: &Cluster,
    list: Pair,
    strangers: &[String],
    loose: &LooseNames,
) -> Vec<NodeId> {
    let named: HashSet<&NodeId> = cluster.readers(list.statement).iter().collect();
    let similar = strangers
        .iter()
        .filter_map(|name| loose.get(&loosely(name)));
    similar
        .filter(|node| !named.contains(node))
        .copied()
        .collect()
}

fn misspelt<'a>(
    cluster: &Cluster,
    severity: Severity,
    list: Pair<'a>,
    strangers: &[String],
    loose: &LooseNames,
) -> Fault<'a> {
    let real = |name: &str| loose.get(&loosely(name)).map(|node| cluster.name(*node));
    let wrong: Vec<&String> = strangers
        .iter()
        .filter(|name| real(name).is_some())
        .collect();
    let message = format!(
        "The line names {}, but slurm.conf defines {}. Slurm compares node names exactly, zero \
         padding and letter case included, so the line misses these nodes.",
        hostlist::fold(&wrong),
        hostlist::fold(wrong.iter().filter_map(|name| real(name))),
    );
    let names = hostlist::expand(list.value).unwrap_or_default();
    let corrected = hostlist::compress(names.iter().map(|name| match cluster.find(name) {
        Some(_) => name.as_str(),
        None => real(name).unwrap_or(name),
    }));
    let edit = (!names.is_empty()).then(|| Edit::set_value(list, &corrected));
    Fault::new(severity, "node-name", message)
        .at(list)
        .fix(format!("Write {}={corrected}.", list.key))
        .edit(edit)
}

fn check_partitions<'a>(cluster: &Cluster<'a>, loose: &LooseNames, faults: &mut Faults<'a>) {
    let statements = &cluster.input.slurm_conf.statements;
    let opens_with = |statement: &'a slurm::conf::syntax::Statement, key| {
        statement.pairs().next().filter(|pair| pair.is(key))
    };
    let sets: HashSet<&str> = statements
        .iter()
        .filter_map(|statement| opens_with(statement, "NodeSet"))
        .map(|set| set.value)
        .collect();
    for statement in statements {
        let Some(list) = opens_with(statement, "PartitionName")
            .or(opens_with(statement, "NodeSet"))
            .and_then(|_| statement.get("Nodes"))
        else {
            continue;
        };
        let (mut names, fault) = read(list, cluster.version, &mut MAX_NODES.clone());
        if let Some(fault) = fault {
            faults.add_for_all(fault);
            continue;
        }
        names.retain(|name| cluster.find(name).is_none() && !sets.contains(name.as_str()));
        let meant = nodes_meant(cluster, list, &names, loose);
        if !meant.is_empty() {
            let fault = misspelt(cluster, Severity::Error, list, &names, loose);
            faults.add(&meant, fault.slurm_says("Invalid node names in partition"));
        }
    }
}
