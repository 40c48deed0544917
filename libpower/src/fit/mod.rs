//! Shares a topology's limits out among GPUs.
//!
//! 1. Every GPU gets its floor.
//! 2. Rank by rank, groups rise together by the same fraction of (target - floor). A group stops at its
//!    target, or when any domain above any of its GPUs is full.
//! 3. Rank by rank again, single GPUs rise together by the same fraction of their remaining gaps.
//!
//! What is left then goes to idle GPUs, in [`idle`].
//!
//! The GPUs that a group has on one tap (a set of parent domains) form a *cell*. They always move
//! alike, so only cells are fitted.

mod cells;
mod filling;
pub mod idle;
mod rounding;

use crate::topology::grid::Grid;
use crate::topology::{DomainId, Excess, Loads, NodeId, Topology};
use crate::units::Watts;
use cells::{Cell, Risers};
use filling::Filling;

/// What one GPU needs and wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Demand {
    pub node: NodeId,
    /// Small, dense numbers. GPUs that differ in rank count as different groups.
    pub group: u32,
    /// The priority: smaller goes first.
    pub rank: u64,
    /// Granted even if it lies above the target.
    pub floor: Watts,
    pub target: Watts,
}

impl Demand {
    fn gap(&self) -> u32 {
        self.target.above(self.floor).0
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fit {
    /// By GPU.
    pub caps: Vec<Watts>,
    /// By GPU: the full domain that stopped it short of its target.
    pub limited_by: Vec<Option<DomainId>>,
    /// Where the floors do not fit. GPUs beneath these domains stay at their floors.
    pub overloaded: Vec<Excess>,
}

/// `fixed` is each node's base load plus its GPUs that cannot move.
///
/// # Panics
/// Unless there is one limit per domain and one fixed load per node, and every GPU's node exists.
pub fn fit(topology: &Topology, limits: &[f64], fixed: &[f64], gpus: &[Demand]) -> Fit {
    let grid = topology.grid();
    let mut at_floors = Loads::new(topology, limits, fixed);
    let mut floors = vec![0u64; grid.tap_count()];
    for gpu in gpus {
        floors[grid.tap_of(gpu.node)] += u64::from(gpu.floor.0);
    }
    for (tap, watts) in floors.into_iter().enumerate() {
        at_floors.add_to_tap(tap, watts as f64);
    }

    let mut filling = Filling::new(grid, &at_floors);
    let (groups, cell_of_gpu) = cells::of_groups(grid, gpus);
    let group_levels = filling.raise(&groups);
    let levels = raise_single_gpus(grid, &mut filling, &groups, &group_levels);

    let caps = rounding::caps(grid, &at_floors, gpus, |gpu| {
        levels[cell_of_gpu[gpu] as usize]
    });
    let limited_by = (gpus.iter().zip(&caps))
        .map(|(gpu, cap)| {
            if *cap < gpu.target {
                filling.blocker(grid.tap_of(gpu.node))
            } else {
                None
            }
        })
        .collect();
    Fit {
        caps,
        limited_by,
        overloaded: at_floors.excesses(),
    }
}

/// Step 3. Gives the fraction of its whole gap at which each cell ends.
fn raise_single_gpus(
    grid: &Grid,
    filling: &mut Filling,
    groups: &Risers,
    group_levels: &[f64],
) -> Vec<f64> {
    let mut levels = Vec::with_capacity(groups.cells.items().len());
    let mut singles = Risers::new(grid, 0);
    // The cells that can still rise, each with its single. A single has one cell.
    let mut still_short = Vec::new();
    for (group, cell) in groups.cells.entries() {
        let level = group_levels[group];
        if level < 1.0 && filling.blocker(cell.tap).is_none() {
            let gap = cell.gap * (1.0 - level);
            let single = singles.add(groups.ranks[group], &[Cell { gap, ..*cell }]);
            still_short.push((levels.len() as u32, single));
        }
        levels.push(level);
    }
    let single_levels = filling.raise(&singles);
    for (cell, single) in still_short {
        let level = &mut levels[cell as usize];
        *level = 1.0 - (1.0 - *level) * (1.0 - single_levels[single as usize]);
    }
    levels
}

/// For when the floors themselves do not fit. Shares them out, upward from the hardware minimum, and holds each GPU
/// that misses its floor at what it got. `least` gives a GPU's minimum and its rank for this.
/// Returns the domain that starved each GPU.
pub fn ration_floors(
    gpus: &mut [Demand],
    least: impl Fn(usize, &Demand) -> (Watts, u64),
    fit: impl Fn(&[Demand]) -> Fit,
) -> Vec<Option<DomainId>> {
    let toward_floors = gpus.iter().enumerate().map(|(at, gpu)| {
        let (minimum, rank) = least(at, gpu);
        Demand {
            rank,
            floor: minimum,
            target: gpu.floor,
            ..*gpu
        }
    });
    let floors = fit(&Vec::from_iter(toward_floors));
    for (at, gpu) in gpus.iter_mut().enumerate() {
        if floors.limited_by[at].is_some() {
            gpu.floor = floors.caps[at];
            gpu.target = floors.caps[at];
        }
    }
    floors.limited_by
}
