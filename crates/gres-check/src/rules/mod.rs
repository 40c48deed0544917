//! Finds what is wrong with a cluster's GPU configuration, and how to put it right.
//!
//! The checks run from causes to symptoms: syntax, settings, single lines, each node's lines
//! together, and then the evidence. A later check keeps quiet about what an earlier one explains.

mod autodetect;
mod cards;
mod cluster;
mod controller;
mod cores;
mod counts;
mod finding;
mod generated;
mod gres_edits;
mod gres_lines;
mod gres_values;
mod hardware;
mod node_names;
mod peers;
mod records;
mod settings;
mod sharing;
mod slurmd;
mod spelling;
mod statements;

use std::path::Path;

use libpower::text;
use slurm::conf::document::Document;
use slurm::version::SlurmVersion;

use crate::evidence::Evidence;
use cluster::Cluster;
use finding::Faults;

pub use finding::{Finding, Place, Severity};

pub struct Input<'a> {
    pub slurm_conf: &'a Document,
    pub gres_conf: &'a Document,
    /// Where gres.conf is, or would be.
    pub gres_conf_path: &'a Path,
    pub evidence: &'a Evidence,
    /// Without it: the newest release that the evidence shows, else the newest known.
    pub version: Option<SlurmVersion>,
    /// Report on these nodes only.
    pub nodes: Option<&'a [String]>,
}

#[derive(Clone, Debug)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub nodes_checked: usize,
    /// The release whose rules were applied.
    pub version: SlurmVersion,
    /// Nothing said which release the cluster runs.
    pub version_assumed: bool,
    /// Nodes that were asked for, and that nothing defines.
    pub unknown_nodes: Vec<String>,
}

impl Report {
    pub fn count(&self, severity: Severity) -> usize {
        self.findings
            .iter()
            .filter(|finding| finding.severity == severity)
            .count()
    }
}

pub fn check(input: &Input) -> Report {
    let shown = input
        .evidence
        .shown
        .values()
        .filter_map(|node| node.version);
    let known_version = input.version.or(shown.max());
    let mut faults = Faults::default();
    let mut cluster = Cluster::new(
        input,
        known_version.unwrap_or(SlurmVersion::NEWEST),
        &mut faults,
    );
    statements::check(&mut cluster, &mut faults);
    gres_values::check(&mut cluster, &mut faults);
    gres_lines::check(&mut cluster, &mut faults);
    node_names::check(&mut cluster, &mut faults);
    settings::check(&cluster, &mut faults);

    let groups = cluster.groups();
    for group in &groups {
        autodetect::check(&cluster, group, &mut faults);
        let records_agree = records::check(group, &mut faults);
        if group.sound && records_agree {
            counts::check(&cluster, group, &mut faults);
        }
        cores::check(&cluster, group, &mut faults);
        for node in &group.nodes {
            slurmd::check(&cluster, group, *node, &mut faults);
            hardware::check(&cluster, group, *node, &mut faults);
            controller::compare(&cluster, group, *node, &mut faults);
        }
    }
    controller::check(&cluster, &mut faults);
    spelling::check(&groups, &mut faults);
    peers::check(&cluster, &groups, &mut faults);

    let mut selected = vec![input.nodes.is_none(); cluster.node_count()];
    let mut unknown_nodes = Vec::new();
    for name in input.nodes.unwrap_or_default() {
        match cluster.find(name) {
            Some(node) => selected[node] = true,
            None => unknown_nodes.push(name.clone()),
        }
    }
    Report {
        nodes_checked: selected.iter().filter(|selected| **selected).count(),
        findings: faults.finish(&cluster, &selected),
        version: cluster.version,
        version_assumed: known_version.is_none(),
        unknown_nodes,
    }
}

fn gpus(count: impl TryInto<usize>) -> String {
    text::count(count.try_into().unwrap_or(usize::MAX), "GPU")
}

/// The known word that a mistyped one stands for, if one is close enough to be sure.
fn nearest<'k>(word: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    let length = word.chars().count();
    let allowed = if length > 5 { 2 } else { 1 };
    let letters = |word: &str| {
        let mut letters = word.to_ascii_lowercase().into_bytes();
        letters.sort_unstable();
        letters
    };
    let is_close = |known: &&str| {
        known.len().abs_diff(length) <= allowed
            && (text::edit_distance(word, known) <= allowed || letters(known) == letters(word))
    };
    text::nearest(word, known.into_iter().filter(is_close))
}
