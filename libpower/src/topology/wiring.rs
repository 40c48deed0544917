//! Checks a description and turns its names into ids.

use std::collections::HashMap;

use super::{
    Description, Domain, DomainDescription, DomainId, Element, NodeDescription, NodeId,
    TopologyFault, TopologyFaults, TopologyNode, TopologyProblem,
};

const MOST_WATTS: f64 = 1e12;

/// A description that has no faults, with ids for names. A [`super::Topology`] adds the arithmetic.
#[derive(Clone, Debug, Default)]
pub struct Wiring {
    pub(super) domains: Vec<Domain>,
    pub(super) nodes: Vec<TopologyNode>,
    pub(super) domain_ids: HashMap<String, u32>,
    node_ids: HashMap<String, u32>,
    /// By domain: its longest way up to a root.
    pub(super) depths: Vec<u32>,
}

impl Wiring {
    pub fn node_id(&self, name: &str) -> Option<NodeId> {
        self.node_ids.get(name).copied().map(NodeId)
    }
}

impl TryFrom<Description> for Wiring {
    type Error = TopologyFaults;

    fn try_from(description: Description) -> Result<Wiring, TopologyFaults> {
        let mut validator = Validator::default();
        let names = description.domains.iter().map(|domain| &domain.name);
        validator.domain_ids = validator.index(names, Element::Domain);
        let names = description.nodes.iter().map(|node| &node.name);
        let node_ids = validator.index(names, Element::Node);

        let domains: Vec<Domain> = (description.domains.into_iter().enumerate())
            .map(|(index, domain)| validator.domain(Element::Domain(index), domain))
            .collect();
        let nodes: Vec<TopologyNode> = (description.nodes.into_iter().enumerate())
            .map(|(index, node)| validator.node(Element::Node(index), node))
            .collect();
        let depths = validator.depths(&domains);
        if !validator.faults.is_empty() {
            validator.faults.sort_by_key(|fault| fault.item);
            return Err(TopologyFaults(validator.faults));
        }
        Ok(Wiring {
            domains,
            nodes,
            domain_ids: validator.domain_ids,
            node_ids,
            depths,
        })
    }
}

#[derive(Default)]
struct Validator {
    domain_ids: HashMap<String, u32>,
    faults: Vec<TopologyFault>,
}

impl Validator {
    fn report(&mut self, item: Element, problem: TopologyProblem) {
        self.faults.push(TopologyFault { item, problem });
    }

    /// Each name's position. Reports those that are empty or repeated.
    fn index<'a>(
        &mut self,
        names: impl ExactSizeIterator<Item = &'a String>,
        item: fn(usize) -> Element,
    ) -> HashMap<String, u32> {
        let mut ids = HashMap::with_capacity(names.len());
        for (index, name) in names.enumerate() {
            if name.trim().is_empty() {
                self.report(item(index), TopologyProblem::NoName);
                continue;
            }
            let first = *ids.entry(name.clone()).or_insert(index as u32) as usize;
            if first != index {
                let (name, first) = (name.clone(), item(first));
                self.report(item(index), TopologyProblem::Duplicate { name, first });
            }
        }
        ids
    }

    fn domain(&mut self, item: Element, domain: DomainDescription) -> Domain {
        self.power(item, "limit", domain.limit_w);
        self.power(item, "base load", Some(domain.base_w));
        if !(domain.efficiency > 0.0 && domain.efficiency <= 1.0) {
            self.report(item, TopologyProblem::Efficiency(domain.efficiency));
        }
        Domain {
            name: domain.name,
            limit_w: domain.limit_w,
            efficiency: domain.efficiency,
            parents: self.parents(item, domain.parents),
            base_w: domain.base_w,
            redundant: domain.redundant,
            feed: domain.feed,
        }
    }

    fn node(&mut self, item: Element, node: NodeDescription) -> TopologyNode {
        let base_w = node.base_w;
        self.power(item, "base load", Some(base_w));
        self.power(item, "maximum load", node.max_w);
        if let Some(max_w) = node.max_w.filter(|max_w| (0.0..base_w).contains(max_w)) {
            self.report(item, TopologyProblem::MaxBelowBase { max_w, base_w });
        }
        TopologyNode {
            name: node.name,
            parents: self.parents(item, node.parents),
            base_w,
            max_w: node.max_w,
            entry: node.entry,
        }
    }

    fn power(&mut self, item: Element, what: &'static str, watts: Option<f64>) {
        if let Some(watts) = watts.filter(|watts| !(0.0..=MOST_WATTS).contains(watts)) {
            self.report(item, TopologyProblem::Power { what, watts });
        }
    }

    /// The parents' ids, sorted.
    fn parents(&mut self, item: Element, names: Vec<String>) -> Vec<DomainId> {
        let mut ids = Vec::with_capacity(names.len());
        for name in &names {
            let Some(id) = self.domain_ids.get(name).copied().map(DomainId) else {
                self.report(item, TopologyProblem::UnknownParent(name.clone()));
                continue;
            };
            match ids.binary_search(&id) {
                Ok(_) => self.report(item, TopologyProblem::RepeatedParent(name.clone())),
                Err(place) => ids.insert(place, id),
            }
        }
        ids
    }

    /// Each domain's longest way up to a root. Reports the cycles.
    fn depths(&mut self, domains: &[Domain]) -> Vec<u32> {
        #[derive(Clone, Copy, PartialEq)]
        enum Visit {
            New,
            OnPath,
            InReportedCycle,
            Done,
        }
        let mut visits = vec![Visit::New; domains.len()];
        let mut depths = vec![0; domains.len()];
        // An explicit stack, since a chain of domains can be deeper than the thread's.
        let mut path = Vec::new();
        for start in 0..domains.len() {
            if visits[start] == Visit::New {
                visits[start] = Visit::OnPath;
                path.push((start, domains[start].parents.iter()));
            }
            while let Some((domain, unvisited)) = path.last_mut() {
                let domain = *domain;
                let Some(parent) = unvisited.next().map(|id| id.index()) else {
                    let parents = domains[domain].parents.iter();
                    depths[domain] = parents.map(|id| depths[id.index()] + 1).max().unwrap_or(0);
                    visits[domain] = Visit::Done;
                    path.pop();
                    continue;
                };
                match visits[parent] {
                    Visit::New => {
                        visits[parent] = Visit::OnPath;
                        path.push((parent, domains[parent].parents.iter()));
                    }
                    Visit::OnPath => {
                        visits[parent] = Visit::InReportedCycle;
                        let ring = path.iter().map(|step| step.0).skip_while(|d| *d != parent);
                        let names = [domain].into_iter().chain(ring);
                        let names = names.map(|d| domains[d].name.clone()).collect();
                        self.report(Element::Domain(domain), TopologyProblem::Cycle(names));
                    }
                    Visit::InReportedCycle | Visit::Done => {}
                }
            }
        }
        depths
    }
}
