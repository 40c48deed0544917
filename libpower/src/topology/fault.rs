//! What can be wrong with a description.

/// A position in a description.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Element {
    #[error("domains[{0}]")]
    Domain(usize),
    #[error("nodes[{0}]")]
    Node(usize),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum TopologyProblem {
    #[error("the name is missing or empty; give one")]
    NoName,
    #[error("duplicate name {name:?}, first at {first}; rename or remove one of them")]
    Duplicate { name: String, first: Element },
    #[error("unknown parent {0:?}; define that domain or correct the name")]
    UnknownParent(String),
    #[error("duplicate parent {0:?}; list it once")]
    RepeatedParent(String),
    /// Each domain is followed by its parent, and the first is also the last.
    #[error("cycle {}: a domain cannot supply itself; remove one of these links", .0.join(" -> "))]
    Cycle(Vec<String>),
    #[error("efficiency {0} is out of range; write a number above 0 and at most 1, such as 0.95")]
    Efficiency(f64),
    #[error("the {what} of {watts} W is out of range; write 0 W or more, up to 1000000 MW")]
    Power { what: &'static str, watts: f64 },
    #[error(
        "the maximum load ({max_w} W) is below the base load ({base_w} W); it covers the whole \
         node, so raise it"
    )]
    MaxBelowBase { max_w: f64, base_w: f64 },
    #[error(
        "too many paths lead from the nodes to this domain and others; remove domains that limit \
         nothing"
    )]
    TooLarge,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{item}: {problem}")]
pub struct TopologyFault {
    pub item: Element,
    pub problem: TopologyProblem,
}

/// Every fault of a description; never empty.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}", first_hundred(.0))]
pub struct TopologyFaults(pub Vec<TopologyFault>);

fn first_hundred(faults: &[TopologyFault]) -> String {
    let (shown, rest) = faults.split_at(faults.len().min(100));
    let text = crate::text::join(shown, "\n");
    if rest.is_empty() {
        text
    } else {
        format!("{text}\nand {} more", rest.len())
    }
}
