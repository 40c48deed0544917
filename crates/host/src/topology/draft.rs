//! A description that remembers the lines it came from.

use std::collections::{BTreeMap, BTreeSet};

use libpower::hostlist;
use libpower::text::quote;
use libpower::topology::{
    Description, DomainDescription, DomainId, Element, NodeDescription, NodeId, Topology,
    TopologyFault, TopologyProblem,
};

use super::reader::{Reader, near_miss};
use super::{GpuSpec, TopologyError, TopologyFile};

/// Each search for a misspelt name goes through all the domains.
const MOST_HINTS: usize = 50;

/// Where a domain or node is named, and where each of its parents is.
#[derive(Clone)]
pub(super) struct SourceLines {
    line: usize,
    parents: Vec<(String, usize)>,
}

impl SourceLines {
    pub fn new(line: usize, parents: &[(&str, usize)]) -> SourceLines {
        let owned = parents.iter().map(|&(name, line)| (name.to_owned(), line));
        let parents = owned.collect();
        SourceLines { line, parents }
    }

    pub fn parents(&self) -> Vec<String> {
        self.parents.iter().map(|(name, _)| name.clone()).collect()
    }

    fn line_of(&self, problem: &TopologyProblem) -> usize {
        let parent = match problem {
            TopologyProblem::UnknownParent(name) | TopologyProblem::RepeatedParent(name) => {
                Some(name)
            }
            TopologyProblem::Cycle(names) => names.get(1),
            _ => None,
        };
        let link = self.parents.iter().rfind(|(name, _)| Some(name) == parent);
        link.map_or(self.line, |(_, line)| *line)
    }
}

pub(super) fn check_length(name: &str, longest: usize) -> Result<(), String> {
    if name.len() > longest {
        let name = quote(name);
        return Err(format!("{name} is longer than {longest} bytes; shorten it"));
    }
    Ok(())
}

#[derive(Default)]
pub(super) struct Draft {
    description: Description,
    lines: BTreeMap<Element, SourceLines>,
    gpus: Vec<Option<GpuSpec>>,
    /// The entries that spell their base load out, which may then be 0 W.
    with_base_load: BTreeSet<u32>,
}

impl Draft {
    pub fn add_domain(&mut self, domain: DomainDescription, lines: SourceLines) {
        let domains = &mut self.description.domains;
        self.lines.insert(Element::Domain(domains.len()), lines);
        domains.push(domain);
    }

    pub fn add_node(&mut self, node: NodeDescription, lines: SourceLines, gpus: Option<GpuSpec>) {
        let nodes = &mut self.description.nodes;
        self.lines.insert(Element::Node(nodes.len()), lines);
        nodes.push(node);
        self.gpus.push(gpus);
    }

    pub fn note_base_load(&mut self, entry: u32) {
        self.with_base_load.insert(entry);
    }

    pub fn finish(self, mut reader: Reader) -> Result<TopologyFile, TopologyError> {
        // An empty or cut-off file must not lift every limit at a reload.
        if self.description.nodes.is_empty() && reader.faults.is_empty() {
            let message =
                "the topology has no nodes; add [[nodes]], or in DPS's JSON a ComputerSystem";
            reader.fault(1, message);
        }
        match Topology::try_from(self.description.clone()) {
            Ok(topology) if reader.faults.is_empty() => {
                self.warn_of_needless_redundancy(&topology, &mut reader);
                return Ok(TopologyFile {
                    without_base_load: self.without_base_load(&topology),
                    topology,
                    gpus: self.gpus,
                    warnings: reader.warnings.into_list(),
                });
            }
            Ok(_) => {}
            Err(faults) => self.locate(faults.0, &mut reader),
        }
        Err(TopologyError::Faults(reader.faults.into_list()))
    }

    fn without_base_load(&self, topology: &Topology) -> Vec<String> {
        let mut names = Vec::new();
        for (id, node) in (0..).map(NodeId).zip(topology.nodes()) {
            if node.base_w > 0.0 || self.with_base_load.contains(&node.entry) {
                continue;
            }
            let above = topology.ancestors(id);
            let mut loads = above.iter().map(|it| topology.domains()[it.index()].base_w);
            if !above.is_empty() && loads.all(|watts| watts == 0.0) {
                names.push(node.name.clone());
            }
        }
        names
    }

    /// The nodes of one hostlist share their faults, and each of those is told once.
    fn locate(&self, faults: Vec<TopologyFault>, reader: &mut Reader) {
        let mut duplicates = BTreeMap::<_, BTreeSet<String>>::new();
        let mut told = BTreeSet::new();
        for TopologyFault { item, problem } in faults {
            let line = self.lines[&item].line_of(&problem);
            if let TopologyProblem::Duplicate { name, first } = problem {
                let is_node = matches!(item, Element::Node(_));
                let key = (line, self.lines[&first].line, is_node);
                duplicates.entry(key).or_default().insert(name);
            } else if told.insert((line, problem.to_string())) {
                let message = if told.len() <= MOST_HINTS {
                    self.explain(&problem)
                } else {
                    problem.to_string()
                };
                reader.fault(line, message);
            }
        }
        for ((line, first, is_node), names) in duplicates {
            let what = if is_node {
                format!("node {}", hostlist::fold(&names))
            } else {
                format!("domain {}", Vec::from_iter(names).join(", "))
            };
            let fix = "define it once, with all of its parents";
            let message = format!("duplicate {what}, first on line {first}; {fix}");
            reader.fault(line, message);
        }
    }

    fn explain(&self, problem: &TopologyProblem) -> String {
        let names = self.description.domains.iter().map(|d| d.name.as_str());
        if let TopologyProblem::UnknownParent(parent) = problem
            && let Some(name) = near_miss(parent, names)
        {
            return format!("{problem} ({name:?} is the nearest)");
        }
        problem.to_string()
    }

    fn warn_of_needless_redundancy(&self, topology: &Topology, reader: &mut Reader) {
        for (id, domain) in (0..).map(DomainId).zip(topology.domains()) {
            if domain.redundant && !topology.carries_failover(id) {
                let message = format!(
                    "redundant changes nothing on {}: no loss would add to its load; mark the \
                     feeds that back each other up",
                    domain.name
                );
                reader.warn(self.lines[&Element::Domain(id.index())].line, message);
            }
        }
    }
}
