//! Evidence outranks the files: a node that shows its GPUs is sound, whatever this copy of gres.conf says.

use slurm::gres::wanted;

use super::cluster::{NodeGroup, gres_items};
use super::finding::Severity;
use super::lint::{Lint, Lints};

/// Many sites keep one gres.conf for each node, whose lines need not name it.
pub fn has_own_copy(group: &NodeGroup) -> bool {
    let cluster = group.cluster;
    let mut others = cluster
        .node_lines
        .iter()
        .map(|line| wanted(&gres_items(line), "gpu"));
    group.shows_its_gpus
        && !cluster.is_named_in_gres_conf(group.nodes[0])
        && (group.lines.records("gpu").is_empty()
            || others.any(|other| !other.is_empty() && other != group.wanted_gpus))
}

pub fn not_described<'a>(group: &NodeGroup<'a>) -> Lint<'a> {
    let cause = "This gres.conf does not describe these nodes. They have their GPUs all the same, so they read a \
                 gres.conf of their own.";
    let fix = "Nothing needs to change. To check a node's own file, name it with --gres-conf.";
    let lint = Lint::advice("not-described", cause);
    lint.at(group.place()).fix(fix)
}

/// Adds what the files alone say of the group. Returns whether they describe its nodes.
pub fn weigh<'a>(group: &NodeGroup<'a>, of_files: Lints<'a>, lints: &mut Lints<'a>) -> bool {
    if !group.shows_its_gpus || !of_files.explains(group.nodes[0]) {
        lints.extend(&group.nodes, of_files.all);
        return true;
    }
    if has_own_copy(group) {
        lints.add(&group.nodes, not_described(group));
        return false;
    }
    for mut lint in of_files.all {
        // Before 23.11 a node registers with a type in another case, and its jobs fail.
        if lint.finding.severity == Severity::Error && lint.finding.kind != "type-case" {
            lint.finding.severity = Severity::Warning;
            lint.finding.message += " These nodes have their GPUs now, so this strikes only once they start with \
                                     these files.";
        }
        lints.add(&group.nodes, lint);
    }
    false
}
