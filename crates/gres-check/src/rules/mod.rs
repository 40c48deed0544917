//! The rules. Each module with a `check` function is one, and [`check`] runs them all.
//!
//! They run from causes to symptoms: syntax, settings, single lines, each node's lines together,
//! and then the evidence. A later rule keeps quiet about what an earlier one explains.

// What the rules work with.
mod cluster;
mod devices;
mod dynamic;
mod finding;
mod generated;
mod gres_edits;
mod hostlists;
mod lint;
mod merge;
mod messages;
mod registered;
mod releases;

// The rules.
mod autodetect;
mod cards;
mod controller;
mod cores;
mod counts;
mod gres_lines;
mod gres_values;
mod hardware;
mod includes;
mod listed_files;
mod node_names;
mod peers;
mod records;
mod settings;
mod sharing;
mod slurmd;
mod spelling;
mod statements;
mod tres;

use std::path::Path;

use libpower::text;
use slurm::conf::document::Document;
use slurm::version::SlurmVersion;

use crate::evidence::Evidence;
use cluster::{ClusterConfig, NodeGroup};
use lint::Lints;

pub use finding::{Finding, Severity, SourceLine};

/// A node's position in the [`ClusterConfig`].
type ConfNodeId = usize;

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
pub struct CheckReport {
    pub findings: Vec<Finding>,
    /// The faults that were only counted, because there were too many.
    pub dropped: usize,
    pub nodes_checked: usize,
    /// The release whose rules were applied.
    pub version: SlurmVersion,
    /// Nothing said which release the cluster runs.
    pub version_assumed: bool,
    /// Nodes that were asked for, and that nothing defines.
    pub unknown_nodes: Vec<String>,
}

impl CheckReport {
    pub fn count(&self, severity: Severity) -> usize {
        let findings = self.findings.iter();
        findings.filter(|it| it.severity == severity).count()
    }
}

pub fn check(input: &Input) -> CheckReport {
    let shown = input.evidence.shown.values();
    if let Some(version) = input.version.or(shown.flat_map(|it| it.version).max()) {
        return check_for(input, version);
    }
    let mut report = check_for(input, SlurmVersion::NEWEST);
    releases::mark(&mut report.findings, |release| {
        check_for(input, release).findings
    });
    CheckReport {
        version_assumed: true,
        ..report
    }
}

fn check_for(input: &Input, version: SlurmVersion) -> CheckReport {
    let mut lints = Lints::default();
    let dynamic_lines = dynamic::lines(input);
    let mut cluster = ClusterConfig::new(input, &dynamic_lines, version, &mut lints);
    includes::check(&mut cluster, &mut lints);
    statements::check(&mut cluster, &mut lints);
    gres_values::check(&mut cluster, &mut lints);
    gres_lines::check(&mut cluster, &mut lints);
    node_names::check(&mut cluster, &mut lints);
    settings::check(&cluster, &mut lints);
    tres::check(&cluster, &mut lints);

    let mut groups = cluster.groups();
    let short = groups.iter().filter(|group| !group.is_supplied());
    let explained = lints.pardon(&short.flat_map(|group| &group.nodes).copied().collect());
    for group in &mut groups {
        group.sound &= !explained.contains(&group.nodes[0]);
    }
    for group in &groups {
        check_group(group, &mut lints);
    }
    controller::check(&cluster, &mut lints);
    spelling::check(&groups, &mut lints);
    peers::check(&cluster, &groups, &mut lints);

    let mut selected = vec![input.nodes.is_none(); cluster.node_count()];
    let mut unknown_nodes = Vec::new();
    for name in input.nodes.unwrap_or_default() {
        match cluster.find(name) {
            Some(node) => selected[node] = true,
            None => unknown_nodes.push(name.clone()),
        }
    }
    let dropped = lints.dropped;
    let mut findings = merge::findings(lints, &cluster, &selected);
    findings.iter_mut().for_each(dynamic::reword);
    CheckReport {
        nodes_checked: selected.iter().filter(|selected| **selected).count(),
        findings,
        dropped,
        version,
        version_assumed: false,
        unknown_nodes,
    }
}

fn check_group<'a>(group: &NodeGroup<'a>, lints: &mut Lints<'a>) {
    let mut of_files = Lints::default();
    autodetect::check(group, &mut of_files);
    let records_agree = records::check(group, &mut of_files);
    if group.sound && records_agree {
        counts::check(group, &mut of_files);
    }
    cores::check(group, &mut of_files);
    let is_described = registered::weigh(group, of_files, lints);
    for node in &group.nodes {
        if is_described {
            slurmd::check(group, *node, lints);
        }
        hardware::check(group, *node, is_described, lints);
        controller::compare(group, *node, lints);
    }
}

fn gpus(count: impl TryInto<usize>) -> String {
    text::count(count.try_into().unwrap_or(usize::MAX), "GPU")
}

/// The known word that a mistyped one stands for, if one is close enough to be sure.
fn nearest<'k>(word: &str, known: impl IntoIterator<Item = &'k str>) -> Option<&'k str> {
    let length = word.chars().count();
    let allowed = if length > 5 { 2 } else { 1 };
    let close = known.into_iter().filter(|known| {
        known.len().abs_diff(length) <= allowed
            && (text::edit_distance(word, known) <= allowed || letters(known) == letters(word))
    });
    text::nearest(word, close)
}

fn letters(word: &str) -> Vec<u8> {
    let mut letters = word.to_ascii_lowercase().into_bytes();
    letters.sort_unstable();
    letters
}
