//! The load on every domain, and the gate that a raise must pass.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::grid::Grid;
use super::sum::Sum;
use super::{DomainId, NodeId, Topology};
use crate::units::Watts;

/// How far a domain is, or would be, over its limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Excess {
    pub domain: DomainId,
    pub watts: f64,
}

/// What float rounding may add to a sum of this size: 0.1 µW for a rack, 10 µW for 100 MW.
pub(crate) fn tolerance(watts: f64) -> f64 {
    if watts.is_finite() {
        1e-7 + watts.abs() * 1e-13
    } else {
        0.0
    }
}

/// A load in whole watts. Float error does not count as a started watt.
pub fn round_up(watts: f64) -> f64 {
    // Adding zero turns -0 into 0.
    (watts - tolerance(watts)).ceil() + 0.0
}

/// A limit or a headroom in whole watts. Float error does not cost a watt.
pub fn round_down(watts: f64) -> f64 {
    (watts + tolerance(watts)).floor()
}

#[derive(Clone, Debug, Default)]
pub struct Loads {
    grid: Arc<Grid>,
    /// By domain.
    limits: Vec<f64>,
    /// By row.
    sums: Vec<Sum>,
}

impl Loads {
    /// `node_loads` includes each node's base load. An infinite one blocks every limited domain above it,
    /// and cannot be taken away again.
    ///
    /// # Panics
    /// Unless there is one limit per domain and one load per node.
    pub fn new(topology: &Topology, limits: &[f64], node_loads: &[f64]) -> Loads {
        let grid = topology.grid();
        assert_eq!(limits.len(), grid.domain_count(), "one limit per domain");
        assert_eq!(node_loads.len(), grid.node_count(), "one load per node");
        let mut taps = vec![Sum::default(); grid.tap_count()];
        for (node, watts) in (0..).map(NodeId).zip(node_loads) {
            taps[grid.tap_of(node)].add(*watts);
        }
        let mut loads = Loads {
            grid: Arc::clone(grid),
            limits: limits.to_vec(),
            sums: vec![Sum::default(); grid.row_count()],
        };
        for (tap, watts) in taps.into_iter().enumerate() {
            loads.add_to_tap(tap, watts.value() + grid.standing_w(tap));
        }
        loads
    }

    /// The load in normal operation.
    pub fn load(&self, domain: DomainId) -> f64 {
        self.sums[domain.index()].value()
    }

    /// What is left of the limit during the worst loss that the domain must survive.
    /// Negative when it is over, and infinite when it has no limit.
    pub fn headroom(&self, domain: DomainId) -> f64 {
        let rooms = self.grid.rows_of(domain).map(|row| self.room(row, 0.0));
        rooms.fold(f64::INFINITY, f64::min)
    }

    /// The domains that are over their limits.
    pub fn excesses(&self) -> Vec<Excess> {
        let mut excesses = Vec::new();
        for domain in (0..self.limits.len() as u32).map(DomainId) {
            let watts = -self.headroom(domain);
            if watts > 0.0 {
                excesses.push(Excess { domain, watts });
            }
        }
        excesses
    }

    /// Adds load only if every limit above the node holds afterwards. Otherwise names the largest excess.
    pub fn try_add(&mut self, node: NodeId, watts: f64) -> Result<(), Excess> {
        let terms = self.grid.terms(self.grid.tap_of(node)).iter();
        let worst = terms
            .map(|term| (term.row, self.room(term.row, term.weight * watts)))
            .filter(|(_, room)| *room < 0.0)
            .min_by(|a, b| a.1.total_cmp(&b.1));
        if let Some((row, room)) = worst {
            return Err(Excess {
                domain: self.grid.domain_of(row),
                watts: -room,
            });
        }
        self.add(node, watts);
        Ok(())
    }

    /// The most that a node could add.
    pub fn room_for(&self, node: NodeId) -> Watts {
        let terms = self.grid.terms(self.grid.tap_of(node)).iter();
        let rooms = terms.map(|term| self.room(term.row, 0.0) / term.weight);
        // The cast turns what is negative into 0, and what is infinite into the largest number.
        Watts(round_down(rooms.fold(f64::INFINITY, f64::min)) as u32)
    }

    /// Adds load, or takes it away, with no check.
    pub fn add(&mut self, node: NodeId, watts: f64) {
        self.add_to_tap(self.grid.tap_of(node), watts);
    }

    pub(crate) fn add_to_tap(&mut self, tap: usize, watts: f64) {
        for term in self.grid.terms(tap) {
            self.sums[term.row].add(term.weight * watts);
        }
    }

    pub(crate) fn limit(&self, row: usize) -> f64 {
        self.limits[self.grid.domain_of(row).index()]
    }

    /// What `extra` watts would leave of a row's limit; exactly zero if that is full.
    pub(crate) fn room(&self, row: usize, extra: f64) -> f64 {
        let limit = self.limit(row);
        let room = limit - self.sums[row].value() - extra;
        if limit == f64::INFINITY {
            limit
        } else if room.is_nan() {
            f64::NEG_INFINITY
        } else if room.abs() <= tolerance(limit) {
            0.0
        } else {
            room
        }
    }
}
