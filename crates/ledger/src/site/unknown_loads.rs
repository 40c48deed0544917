//! The load that meters show and the topology does not know, as it bears on each domain.

use std::collections::BTreeMap;

use libpower::topology::Topology;
use libpower::units::Watts;

/// By domain. A domain's own meter also sees what those beneath it show, so the larger of the two counts.
pub fn passed_up(topology: &Topology, metered: &BTreeMap<String, Watts>) -> Vec<f64> {
    let domains = topology.domains();
    let own = domains.iter().map(|domain| metered.get(&domain.name));
    let own = Vec::from_iter(own.map(|watts| watts.map_or(0.0, |watts| watts.as_f64())));
    let mut loads = own.clone();
    // Each pass settles one more level.
    loop {
        let mut next = vec![0.0; domains.len()];
        for (domain, load) in domains.iter().zip(&loads) {
            for parent in &domain.parents {
                next[parent.index()] += load / domain.efficiency / domain.parents.len() as f64;
            }
        }
        for (load, own) in next.iter_mut().zip(&own) {
            *load = own.max(*load);
        }
        if next == loads {
            return loads;
        }
        loads = next;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_load_counts_once_in_every_domain_above_it() {
        let domains = json!([
            {"name": "room"},
            {"name": "a", "parents": ["room"]},
            {"name": "b", "parents": ["room"]},
            {"name": "rack", "parents": ["a", "b"], "efficiency": 0.5},
        ]);
        let topology = serde_json::from_value(json!({"domains": domains, "nodes": []})).unwrap();
        let metered = [("rack", 100), ("a", 130), ("room", 200)];
        let metered = metered.map(|(name, watts)| (name.to_owned(), Watts(watts)));
        assert_eq!(
            passed_up(&topology, &metered.into()),
            [230.0, 130.0, 100.0, 100.0]
        );
    }
}
