//! A description that remembers the lines it came from.

use std::collections::{BTreeMap, BTreeSet};

use libpower::hostlist;
use libpower::topology::{
    Description, DomainDescription, DomainId, Fault, Item, NodeDescription, Problem, Topology,
};

use super::reader::{Reader, near_miss};
use super::{GpuSpec, TopologyError, TopologyFile};

/// Each search for a misspelt name goes through all the domains.
const MOST_HINTS: usize = 50;

/// Where a domain or node is named, and where each of its parents is.
#[derive(Clone)]
pub(super) struct Place {
    line: usize,
    parents: Vec<(String, usize)>,
}

impl Place {
    pub fn new(line: usize, parents: &[(&str, usize)]) -> Place {
        let owned = |&(name, line): &(&str, usize)| (name.to_owned(), line);
        let parents = parents.iter().map(owned).collect();
        Place { line, parents }
    }

    pub fn parents(&self) -> Vec<String> {
        self.parents.iter().map(|(name, _)| name.clone()).collect()
    }

    fn line_of(&self, problem: &Problem) -> usize {
        let parent = match problem {
            Problem::UnknownParent(name) | Problem::RepeatedParent(name) => Some(name),
            Problem::Cycle(names) => names.get(1),
            _ => None,
        };
        let link = self.parents.iter().rfind(|(name, _)| Some(name) == parent);
        link.map_or(self.line, |(_, line)| *line)
    }
}

#[derive(Default)]
pub(super) struct Draft {
    description: Description,
    places: BTreeMap<Item, Place>,
    gpus: Vec<Option<GpuSpec>>,
}

impl Draft {
    pub fn add_domain(&mut self, domain: DomainDescription, place: Place) {
        let domains = &mut self.description.domains;
        self.places.insert(Item::Domain(domains.len()), place);
        domains.push(domain);
    }

    pub fn add_node(&mut self, node: NodeDescription, place: Place, gpus: Option<GpuSpec>) {
        let nodes = &mut self.description.nodes;
        self.places.insert(Item::Node(nodes.len()), place);
        nodes.push(node);
        self.gpus.push(gpus);
    }

    pub fn finish(self, mut reader: Reader) -> Result<TopologyFile, TopologyError> {
        // An empty or cut-off file must not lift every limit at a reload.
        if self.description.nodes.is_empty() && reader.faults.is_empty() {
            reader.fault(
                1,
                "the topology has no nodes; add [[nodes]], or in DPS's JSON a ComputerSystem",
            );
        }
        match Topology::try_from(self.description.clone()) {
            Ok(topology) if reader.faults.is_empty() => {
                self.warn_of_idle_marks(&topology, &mut reader);
                return Ok(TopologyFile {
                    topology,
                    gpus: self.gpus,
                    warnings: reader.warnings,
                });
            }
            Ok(_) => {}
            Err(faults) => self.locate(faults.0, &mut reader),
        }
        let mut faults = reader.faults;
        faults.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        Err(TopologyError::Faults(faults))
    }

    /// The nodes of one hostlist share their faults, and each of those is told once.
    fn locate(&self, faults: Vec<Fault>, reader: &mut Reader) {
        let mut duplicates = BTreeMap::<_, Vec<String>>::new();
        let mut told = BTreeSet::new();
        for Fault { item, problem } in faults {
            let line = self.places[&item].line_of(&problem);
            if let Problem::Duplicate { name, first } = problem {
                let key = (
                    line,
                    self.places[&first].line,
                    matches!(item, Item::Node(_)),
                );
                duplicates.entry(key).or_default().push(name);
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
                format!("domain {}", names.join(", "))
            };
            let fix = "define it once, with all of its parents";
            reader.fault(
                line,
                format!("duplicate {what}, first on line {first}; {fix}"),
            );
        }
    }

    fn explain(&self, problem: &Problem) -> String {
        let names = self.description.domains.iter().map(|d| d.name.as_str());
        if let Problem::UnknownParent(parent) = problem
            && let Some(name) = near_miss(parent, names)
        {
            return format!("{problem} ({name:?} is the nearest)");
        }
        problem.to_string()
    }

    fn warn_of_idle_marks(&self, topology: &Topology, reader: &mut Reader) {
        for (id, domain) in (0..).map(DomainId).zip(topology.domains()) {
            if domain.redundant && !topology.carries_failover(id) {
                let message = format!(
                    "redundant changes nothing on {}: no loss would add to its load; mark the \
                     feeds that back each other up",
                    domain.name
                );
                reader.warn(self.places[&Item::Domain(id.index())].line, message);
            }
        }
    }
}
