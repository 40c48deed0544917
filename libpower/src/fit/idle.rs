//! The last step of the fit: what no job wants goes evenly to idle GPUs, so that an outage leaves them some.
//!
//! Every job's start moves the even share a little, and following that would rewrite every idle GPU each time.
//! So idle GPUs stay where they are, a few of them give what a job needs, and they are evened out later.

use super::{Demand, fit};
use crate::topology::{Loads, NodeId, Topology};
use crate::units::Watts;

/// A smaller raise is not worth a write.
pub const SMALLEST_RAISE: Watts = Watts(5);
/// So few idle GPUs are evened out exactly. Among more, a GPU may stay within `TOLERANCE_PERCENT` of its share.
const FEW_GPUS: usize = 8;
const TOLERANCE_PERCENT: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct IdleGpu {
    pub node: NodeId,
    pub minimum: Watts,
    pub ceiling: Watts,
    /// The limit that it has or is about to have.
    pub level: Watts,
    /// Its watts could not be taken back when a job wants them, so it gets its whole ceiling or its minimum.
    pub is_out_of_reach: bool,
    /// A job on its node waits for a raise, so it can give without a wait for another node.
    pub is_beside_raise: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Resting {
    /// By GPU.
    pub limits: Vec<Watts>,
    /// Whether evening out would move any of them.
    pub is_uneven: bool,
}

/// `fixed` is each node's load without its idle GPUs.
pub fn rest(
    topology: &Topology,
    limits: &[f64],
    fixed: &[f64],
    gpus: &[IdleGpu],
    evens_out: bool,
) -> Resting {
    let shares = even_shares(topology, limits, fixed, gpus);
    let mut loads = Loads::new(topology, limits, fixed);
    let mut result = Vec::with_capacity(gpus.len());
    let mut givers = Vec::new();
    for (at, (gpu, &share)) in gpus.iter().zip(&shares).enumerate() {
        let level = gpu.level.min(gpu.ceiling).max(gpu.minimum);
        let is_far_above = level.above(share).0 * 100 > share.0 * TOLERANCE_PERCENT;
        let tolerance = tolerance(share, gpus.len());
        let takes_share = share == gpu.ceiling
            || gpu.is_out_of_reach
            || evens_out && level.0.abs_diff(share.0) > tolerance;
        // No GPU starts above its share, so all of them fit.
        let least = if takes_share || is_far_above {
            share
        } else if evens_out {
            level.min(Watts(share.0.saturating_sub(tolerance / 2)))
        } else {
            level.min(Watts(share.0 / 2))
        };
        let least = least.max(gpu.minimum);
        loads.add(gpu.node, least.as_f64());
        result.push(least);
        if !takes_share && level > least {
            let surplus = i64::from(level.0) - i64::from(share.0);
            givers.push((is_far_above, gpu.is_beside_raise, surplus, at, level));
        }
    }
    // Each keeps its level for as long as there is room, so the last in this order are the ones that give.
    givers.sort_unstable();
    for (.., at, level) in givers {
        let (gpu, limit) = (&gpus[at], &mut result[at]);
        let kept = Watts(limit.0 + loads.room_for(gpu.node).min(level.above(*limit)).0);
        if kept == level || kept.above(gpu.minimum) >= SMALLEST_RAISE {
            loads.add(gpu.node, kept.above(*limit).as_f64());
            *limit = kept;
        }
    }
    let mut pairs = result.iter().zip(&shares);
    Resting {
        is_uneven: pairs
            .any(|(limit, share)| limit.0.abs_diff(share.0) > tolerance(*share, gpus.len())),
        limits: result,
    }
}

fn tolerance(share: Watts, gpus: usize) -> u32 {
    if gpus <= FEW_GPUS {
        SMALLEST_RAISE.0 - 1
    } else {
        share.0 * TOLERANCE_PERCENT / 100
    }
}

fn even_shares(topology: &Topology, limits: &[f64], fixed: &[f64], gpus: &[IdleGpu]) -> Vec<Watts> {
    let mut demands = Vec::from_iter(gpus.iter().map(|gpu| Demand {
        node: gpu.node,
        group: 0,
        rank: 0,
        floor: gpu.minimum,
        target: gpu.ceiling,
    }));
    let mut shares = fit(topology, limits, fixed, &demands).caps;
    let mut has_dropped_any = false;
    for ((demand, gpu), share) in demands.iter_mut().zip(gpus).zip(&shares) {
        if gpu.is_out_of_reach && *share < gpu.ceiling {
            demand.target = gpu.minimum;
            has_dropped_any = true;
        }
    }
    if has_dropped_any {
        shares = fit(topology, limits, fixed, &demands).caps;
    }
    for (share, gpu) in shares.iter_mut().zip(gpus) {
        if *share < gpu.ceiling && share.above(gpu.minimum) < SMALLEST_RAISE {
            *share = gpu.minimum;
        }
    }
    shares
}
