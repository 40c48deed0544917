//! Dynamic nodes, whose `Gres=` comes from slurmd's `--conf`.
//!
//! Each gets a node line made from what the controller shows, so that all rules apply to it.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use libpower::hostlist;
use slurm::conf::document::Document;
use slurm::conf::settings::node_lines;
use slurm::conf::syntax::{SourceFile, statements};
use slurm::gres::parse_gres;

use super::Input;
use super::finding::Finding;

const SOURCE: &str = "slurmd --conf";

/// The lines that slurm.conf would need for its dynamic nodes.
pub fn lines(input: &Input) -> Document {
    let shown = input.evidence.shown.values();
    let mut dynamic = Vec::from_iter(shown.filter(|node| node.is("DYNAMIC_NORM")));
    if !dynamic.is_empty() {
        let defined = HashSet::<String>::from_iter(
            node_lines(input.slurm_conf).flat_map(|line| line.names.hosts()),
        );
        dynamic.retain(|node| input.slurm_conf.root.is_some() && !defined.contains(&node.name));
    }
    let mut by_gres = BTreeMap::<String, Vec<&str>>::new();
    for node in dynamic {
        let Some(gres) = &node.gres else { continue };
        let items = Vec::from_iter(parse_gres(gres).iter().map(|item| &gres[item.span.clone()]));
        let setting = if items.is_empty() {
            String::new()
        } else {
            format!(" Gres={}", items.join(","))
        };
        by_gres.entry(setting).or_default().push(&node.name);
    }
    let lines = by_gres
        .iter()
        .map(|(gres, names)| format!("NodeName={}{gres}\n", hostlist::fold(names)));
    let file = Arc::new(SourceFile {
        path: SOURCE.into(),
        text: lines.collect(),
    });
    Document {
        statements: statements(&file).collect(),
        ..Document::default()
    }
}

/// Points a finding about such a line at slurmd's command line.
pub fn reword(finding: &mut Finding) {
    let is_source = |path: &Path| path == Path::new(SOURCE);
    let is_about_it = finding.file.as_deref().is_some_and(is_source);
    if !is_about_it
        && !finding
            .related
            .as_ref()
            .is_some_and(|it| is_source(&it.file))
    {
        return;
    }
    for text in [&mut finding.message, &mut finding.fix] {
        for place in [
            "the node's line in slurm.conf",
            "their line in slurm.conf",
            "the NodeName line",
            "slurm.conf",
        ] {
            *text = text.replace(place, "slurmd's --conf");
        }
    }
    if let Some(edit) = finding.edits.iter().find(|edit| is_source(&edit.file.path))
        && let Some(gres) = edit
            .edited_line()
            .split_whitespace()
            .find(|word| word.starts_with("Gres="))
    {
        finding.fix =
            format!("Start slurmd with --conf \"{gres}\", beside whatever else --conf has.");
    }
    if finding.fix.contains("--conf") {
        finding.fix += " These are dynamic nodes, so first remove them with `scontrol delete NodeName=NODES`, or the \
                        controller keeps their old Gres.";
    }
    finding.edits.retain(|edit| !is_source(&edit.file.path));
    finding.related.take_if(|it| is_source(&it.file));
    if is_about_it {
        (finding.file, finding.line, finding.text) = (None, None, None);
        finding.other_lines.clear();
    }
}
