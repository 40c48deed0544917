//! Validation, storage and loads.

use libpower::topology::{DomainId, Element, Excess, Topology, TopologyProblem};

use crate::case::Case;

#[test]
fn every_fault_is_named() {
    let mut case = Case::default();
    case.domain("a", 1.0, &["b"]);
    case.domain("b", -1.0, &["a"]);
    case.domain("a", 1.0, &[]).efficiency = 95.0;
    case.domain("self", 1.0, &["self"]);
    case.node(0.0, &["a", "nowhere", "a"]);
    let faults = Topology::try_from(case.description).unwrap_err().0;
    let cycle =
        |names: &[&str]| TopologyProblem::Cycle(names.iter().map(|n| n.to_string()).collect());
    let (name, first) = ("a".to_owned(), Element::Domain(0));
    let (what, watts) = ("limit", -1.0);
    assert_eq!(
        Vec::from_iter(faults.into_iter().map(|fault| (fault.item, fault.problem))),
        [
            (Element::Domain(1), TopologyProblem::Power { what, watts }),
            (Element::Domain(1), cycle(&["b", "a", "b"])),
            (
                Element::Domain(2),
                TopologyProblem::Duplicate { name, first }
            ),
            (Element::Domain(2), TopologyProblem::Efficiency(95.0)),
            (Element::Domain(3), cycle(&["self", "self"])),
            (
                Element::Node(0),
                TopologyProblem::UnknownParent("nowhere".to_owned())
            ),
            (
                Element::Node(0),
                TopologyProblem::RepeatedParent("a".to_owned())
            ),
        ]
    );
}

fn rack() -> Case {
    let mut case = Case::default();
    case.domain("row", f64::INFINITY, &[]).feed = Some("A".to_owned());
    case.domain("rack", 2000.0, &["row"]).efficiency = 0.8;
    case.domain("other", 10.0, &["row"]).base_w = 20.0;
    case
}

#[test]
fn a_stored_topology_comes_back_the_same_and_is_checked_again() {
    let mut case = rack();
    let node = case.node(500.0, &["rack"]);
    let stored = serde_json::to_string(&case.topology()).unwrap();
    let topology: Topology = serde_json::from_str(&stored).unwrap();
    assert_eq!(topology, case.topology());
    assert_eq!(topology.node_id("n0"), Some(node));
    assert_eq!(topology.ancestors(node), [DomainId(1), DomainId(0)]);
    assert!(serde_json::from_str::<Topology>(&stored.replace("0.8", "8.0")).is_err());
}

#[test]
fn the_gate_fills_a_domain_exactly_and_changes_nothing_when_it_refuses() {
    let mut case = rack();
    let node = case.node(500.0, &["rack"]);
    let (mut loads, domain) = (case.loads_at_floors(), DomainId(1));
    assert_eq!(
        loads.try_add(node, 1501.0),
        Err(Excess { domain, watts: 1.0 })
    );
    assert!(loads.try_add(node, f64::NAN).is_err());
    assert_eq!(loads.try_add(node, 1500.0), Ok(()));
    assert_eq!(
        (loads.load(DomainId(0)), loads.headroom(domain)),
        (2520.0, 0.0)
    );
    let (domain, watts) = (DomainId(2), 10.0);
    assert_eq!(loads.excesses(), [Excess { domain, watts }]);
}
