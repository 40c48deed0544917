//! What the rules of fitting give each GPU at rest, judged from the GPUs' real limits and without the product's fit.

use libpower::units::Watts;

use crate::site::{self, GPUS, NODES, OUTSIDER, PerDomain, RANGE, above};

/// Raises under 5 W are held back, and limits round down.
const UNUSED_W: f64 = 6.0 * (GPUS * OUTSIDER) as f64;

#[derive(Debug)]
pub struct Claim {
    pub priority: u32,
    pub floor: Watts,
    pub target: Watts,
    /// All nodes of its job or group, whose GPUs rise together.
    pub nodes: Vec<usize>,
    /// It takes nothing from less important groups.
    pub may_yield: bool,
}

#[derive(Debug)]
pub enum Holder {
    Idle,
    /// A job whose Prolog was lost, which the simulation's agents do not adopt.
    Unrecorded,
    Known(Claim),
}

#[derive(Debug)]
pub struct Shares {
    pub limits: PerDomain,
    pub gpus: [[(Watts, Holder); GPUS]; NODES.len()],
}

impl Shares {
    /// Whether a domain above these nodes would be full with idle GPUs at their minimum, and with each claim at
    /// no more than `keeps`.
    fn is_full(&self, nodes: &[usize], keeps: impl Fn(&Claim) -> Watts) -> bool {
        let loads = site::loads(|node, slot| match &self.gpus[node][slot] {
            (_, Holder::Idle) => RANGE.min,
            (limit, Holder::Unrecorded) => *limit,
            (limit, Holder::Known(claim)) => keeps(claim).min(*limit),
        });
        let mut domains = nodes.iter().flat_map(|node| above(*node));
        domains.any(|at| self.limits[*at] - loads[*at] < UNUSED_W)
    }

    pub fn check(&self, node: usize, slot: usize) {
        let (limit, Holder::Known(own)) = &self.gpus[node][slot] else {
            return;
        };
        let fail = |what: &str| panic!("{what}: GPU {slot} of n{node} in {self:?}");
        if *limit > own.target {
            fail("a GPU rests above its target");
        }
        if *limit < own.target && !self.is_full(&[node], |_| RANGE.max) {
            fail("a GPU rests beneath its target, beside watts that no job wants");
        }
        let is_less_important = |other: &Claim| other.priority > own.priority;
        if *limit < own.floor {
            if !self.is_full(&[node], |other| other.floor) {
                fail("a GPU rests beneath its floor, beside others above theirs");
            }
            let keeps = |it: &Claim| {
                if is_less_important(it) {
                    RANGE.min
                } else {
                    it.floor
                }
            };
            if !self.is_full(&own.nodes, keeps) {
                fail("a GPU rests beneath its floor, for less important ones");
            }
        }
        let keeps = |it: &Claim| {
            if is_less_important(it) {
                it.floor
            } else {
                RANGE.max
            }
        };
        if *limit < own.target && !own.may_yield && !self.is_full(&own.nodes, keeps) {
            fail("a GPU rests beneath its target, for less important ones");
        }
    }
}
