//! The simulated site: two oversubscribed racks in a row, and one node outside the budget.

use libpower::gpu::LimitRange;
use libpower::topology::Topology;
use libpower::units::Watts;
use serde_json::json;

pub const NODES: [&str; 5] = ["n0", "n1", "n2", "n3", "n4"];
/// The node outside the budget. All before it are inside.
pub const OUTSIDER: usize = 4;
pub const GPUS: usize = 3;
pub const RANGE: LimitRange = LimitRange {
    min: Watts(200),
    max: Watts(700),
};
pub const DOMAINS: [&str; 3] = ["rack0", "rack1", "row"];
pub const RATED_W: PerDomain = [3300.0, 3300.0, 6000.0];
pub const PARTITIONS: [&str; 3] = ["batch", "debug", "long"];
pub const BASE_W: f64 = 100.0;
const EFFICIENCY: f64 = 0.95;

/// One figure for each of `DOMAINS`.
pub type PerDomain = [f64; 3];

/// The domains above a node, as places in `DOMAINS`. n1 hangs on both racks.
pub fn above(node: usize) -> &'static [usize] {
    [&[0, 2][..], &[0, 1, 2], &[1, 2], &[1, 2], &[]][node]
}

/// Without the product's arithmetic.
pub fn loads(limit_of: impl Fn(usize, usize) -> Watts) -> PerDomain {
    let load = |node| {
        BASE_W
            + (0..GPUS)
                .map(|slot| limit_of(node, slot).as_f64())
                .sum::<f64>()
    };
    let racks = [load(0) + load(1) / 2.0, load(1) / 2.0 + load(2) + load(3)];
    [racks[0], racks[1], (racks[0] + racks[1]) / EFFICIENCY]
}

/// `domains` are the names that the file gives `DOMAINS`.
pub fn topology(domains: [&str; 3], rated: PerDomain, nodes: &[usize]) -> Topology {
    let row = domains[2];
    let rack = |at: usize| json!({"name": domains[at], "limit_w": rated[at], "efficiency": EFFICIENCY, "parents": [row]});
    let node = |at: &usize| {
        let racks = above(*at).iter().map(|domain| domains[*domain]);
        let racks: Vec<&str> = racks.filter(|name| *name != row).collect();
        json!({"name": NODES[*at], "base_w": BASE_W, "parents": racks})
    };
    let topology = json!({
        "domains": [rack(0), rack(1), {"name": row, "limit_w": rated[2]}],
        "nodes": nodes.iter().map(node).collect::<Vec<_>>(),
    });
    serde_json::from_value(topology).unwrap()
}
