//! Budgets that follow jobs rather than wiring, as further domains of a topology.

use std::collections::HashMap;
use std::sync::Arc;

use super::{NodeId, Topology, Wiring};

/// Makes stand-in nodes, each of which loads one pool beside whatever its real node loads.
///
/// In the result, pool `p` is domain number `domains().len() + p`, and the stand-ins follow the real nodes.
pub struct Pooled<'a> {
    topology: &'a Topology,
    pool_count: usize,
    /// Each stand-in's real tap, if it has one, and its pool.
    stand_ins: Vec<(Option<usize>, usize)>,
    numbers: HashMap<(Option<usize>, usize), NodeId>,
}

impl<'a> Pooled<'a> {
    pub fn new(topology: &'a Topology, pool_count: usize) -> Pooled<'a> {
        Pooled {
            topology,
            pool_count,
            stand_ins: Vec::new(),
            numbers: HashMap::new(),
        }
    }

    /// The node to name for a GPU of `pool` on `node`, which may lie outside the topology.
    pub fn node(&mut self, node: Option<NodeId>, pool: usize) -> NodeId {
        let key = (node.map(|node| self.topology.grid.tap_of(node)), pool);
        *self.numbers.entry(key).or_insert_with(|| {
            self.stand_ins.push(key);
            NodeId((self.topology.nodes().len() + self.stand_ins.len() - 1) as u32)
        })
    }

    /// A topology that has only constraints, for [`crate::fit::fit`], and its number of nodes.
    pub fn finish(self) -> (Topology, usize) {
        let grid = match self.pool_count {
            0 => Arc::clone(&self.topology.grid),
            pools => Arc::new(self.topology.grid.with_pools(pools, &self.stand_ins)),
        };
        let node_count = self.topology.nodes().len() + self.stand_ins.len();
        let wiring = Arc::<Wiring>::default();
        (Topology { wiring, grid }, node_count)
    }
}
