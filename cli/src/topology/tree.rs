//! Draws a topology as a tree with its figures.
//!
//! Whatever has several parents is drawn once, beneath the last of them. Nodes with the same
//! parents share a line, and so do domains that differ only in name.

use std::collections::{BTreeMap, HashMap};

use libpower::hostlist;
use libpower::protocol::status::TopologyView;
use libpower::topology::{DomainId, Topology, round_down, round_up};

use crate::table::table;

/// Deeper levels are not indented further.
const DEEPEST_INDENT: usize = 24;

/// Everything that has one set of parents.
#[derive(Default)]
struct Siblings<'a> {
    parents: &'a [DomainId],
    domains: Vec<usize>,
    nodes: Vec<usize>,
}

/// One line of the tree.
enum TreeLine {
    Domains(Vec<usize>),
    /// The nodes of these siblings.
    Nodes(usize),
}

struct Tree<'a> {
    topology: &'a Topology,
    view: &'a TopologyView,
    /// The first are those with no parents.
    siblings: Vec<Siblings<'a>>,
    /// By domain: the siblings that it supplies.
    children: Vec<Vec<usize>>,
}

pub fn draw(view: &TopologyView) -> String {
    let rows = Tree::new(view).rows();
    table(["", "LIMIT", "ALLOTTED", "DRAW", "HEADROOM", ""], rows)
}

impl<'a> Tree<'a> {
    fn new(view: &'a TopologyView) -> Self {
        let topology = &view.topology;
        let mut by_parents = BTreeMap::from([(&[][..], Siblings::default())]);
        for (index, domain) in topology.domains().iter().enumerate() {
            let siblings = by_parents.entry(&domain.parents).or_default();
            siblings.domains.push(index);
        }
        for (index, node) in topology.nodes().iter().enumerate() {
            let siblings = by_parents.entry(&node.parents).or_default();
            siblings.nodes.push(index);
        }
        let mut children = vec![Vec::new(); topology.domains().len()];
        let mut siblings = Vec::new();
        for (parents, members) in by_parents {
            for parent in parents {
                children[parent.index()].push(siblings.len());
            }
            siblings.push(Siblings { parents, ..members });
        }
        Tree {
            topology,
            view,
            siblings,
            children,
        }
    }

    fn rows(&self) -> Vec<[String; 6]> {
        let mut rows = Vec::new();
        let mut undrawn_parents: Vec<usize> =
            self.siblings.iter().map(|s| s.parents.len()).collect();
        // For each level: its indent, and the branches still to draw.
        let mut levels = vec![(String::new(), self.branches(&[0]).into_iter())];
        while let depth @ 1.. = levels.len() {
            let (indent, branches) = &mut levels[depth - 1];
            let Some(branch) = branches.next() else {
                levels.pop();
                continue;
            };
            let (joint, trunk) = match (depth, branches.len()) {
                (1, _) => ("", ""),
                (_, 0) => ("└─ ", "   "),
                _ => ("├─ ", "│  "),
            };
            let mut row = match &branch {
                TreeLine::Domains(alike) => self.domain_row(alike),
                TreeLine::Nodes(siblings) => self.node_row(&self.siblings[*siblings]),
            };
            row[0].insert_str(0, &format!("{indent}{joint}"));
            rows.push(row);
            if let TreeLine::Domains(domains) = branch {
                let mut ready = Vec::new();
                for &siblings in domains.iter().flat_map(|domain| &self.children[*domain]) {
                    undrawn_parents[siblings] -= 1;
                    if undrawn_parents[siblings] == 0 {
                        ready.push(siblings);
                    }
                }
                let trunk = if depth < DEEPEST_INDENT { trunk } else { "" };
                let indent = format!("{indent}{trunk}");
                levels.push((indent, self.branches(&ready).into_iter()));
            }
        }
        rows
    }

    fn branches(&self, ready: &[usize]) -> Vec<TreeLine> {
        let mut branches = Vec::new();
        for &index in ready {
            let mut alike = HashMap::new();
            let mut lines: Vec<Vec<usize>> = Vec::new();
            for &domain in &self.siblings[index].domains {
                let [_, rest @ ..] = self.domain_row(&[domain]);
                let line = *alike
                    .entry((&self.children[domain], rest))
                    .or_insert(lines.len());
                lines.resize(lines.len().max(line + 1), Vec::new());
                lines[line].push(domain);
            }
            branches.extend(lines.into_iter().map(TreeLine::Domains));
            if !self.siblings[index].nodes.is_empty() {
                branches.push(TreeLine::Nodes(index));
            }
        }
        branches
    }

    fn domain_row(&self, alike: &[usize]) -> [String; 6] {
        let domain = &self.topology.domains()[alike[0]];
        let figures = &self.view.domains[alike[0]];
        let mut notes = Vec::new();
        if figures.headroom_w.is_some_and(|watts| watts < 0.0) {
            notes.push("OVER ITS LIMIT".to_owned());
        }
        if alike.len() > 1 {
            notes.push(format!("each of {}", alike.len()));
        }
        if domain.efficiency < 1.0 {
            notes.push(format!("efficiency {}", domain.efficiency));
        }
        if domain.redundant {
            notes.push("redundant".to_owned());
        }
        notes.extend(domain.feed.as_ref().map(|feed| format!("feed {feed}")));
        notes.extend(self.parents_note(&domain.parents));
        [
            self.domain_names(alike.iter().copied()),
            watts(figures.limit_w.map(round_down)),
            watts(Some(round_up(figures.charge_w))),
            watts(figures.draw_w.map(round_up)),
            watts(figures.headroom_w.map(round_down)),
            notes.join("; "),
        ]
    }

    fn node_row(&self, Siblings { parents, nodes, .. }: &Siblings) -> [String; 6] {
        let figures = nodes.iter().map(|node| &self.view.nodes[*node]);
        let draws: Vec<f64> = figures.clone().filter_map(|node| node.draw_w).collect();
        let mut notes = Vec::new();
        if nodes.len() > 1 {
            notes.push(format!("{} nodes", nodes.len()));
        }
        if (1..nodes.len()).contains(&draws.len()) {
            notes.push(format!("draw of {}", draws.len()));
        }
        if parents.is_empty() {
            notes.push("in no domain".to_owned());
        }
        notes.extend(self.parents_note(parents));
        [
            hostlist::fold(nodes.iter().map(|node| &self.topology.nodes()[*node].name)),
            String::new(),
            watts(Some(round_up(figures.map(|node| node.charge_w).sum()))),
            watts(draws.into_iter().reduce(|a, b| a + b).map(round_up)),
            String::new(),
            notes.join("; "),
        ]
    }

    fn parents_note(&self, parents: &[DomainId]) -> Option<String> {
        if parents.len() < 2 {
            return None;
        }
        let names = self.domain_names(parents.iter().map(|parent| parent.index()));
        Some(format!("split over {names}"))
    }

    fn domain_names(&self, domains: impl Iterator<Item = usize>) -> String {
        hostlist::fold(domains.map(|domain| &self.topology.domains()[domain].name))
    }
}

/// An infinite limit or headroom is none, and an infinite charge is unknown.
fn watts(watts: Option<f64>) -> String {
    (watts.filter(|watts| watts.is_finite())).map_or_else(|| "-".to_owned(), |w| format!("{w} W"))
}
