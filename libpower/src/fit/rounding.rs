//! Rounds the fitted levels down to whole watts.

use super::Demand;
use crate::topology::grid::Grid;
use crate::topology::{Loads, tolerance};
use crate::units::Watts;

/// What is added before rounding down. A whole answer that floats compute as 499.9999999999 must stay 500,
/// but one that really is 499.9999999 must not. The limits tell them apart: beneath a limit that the
/// result would break, the next allowance is tried. The last ones hold whatever the float error was.
const ALLOWANCES: [f64; 5] = [1e-6, 1e-9, 0.0, -1.0, f64::NEG_INFINITY];

pub(super) fn caps(
    grid: &Grid,
    at_floors: &Loads,
    gpus: &[Demand],
    level_of: impl Fn(usize) -> f64,
) -> Vec<Watts> {
    let mut allowances = vec![ALLOWANCES[0]; grid.tap_count()];
    let mut smaller = ALLOWANCES[1..].iter();
    loop {
        let mut raised = vec![0u64; grid.tap_count()];
        let caps = gpus.iter().enumerate().map(|(index, gpu)| {
            let tap = grid.tap_of(gpu.node);
            // The cast rounds down, and turns what is negative into 0.
            let raise = (f64::from(gpu.gap()) * level_of(index) + allowances[tap]) as u32;
            raised[tap] += u64::from(raise);
            Watts(gpu.floor.0 + raise)
        });
        let caps = caps.collect();
        let broken = taps_over_a_limit(grid, at_floors, &raised);
        match smaller.next() {
            Some(&allowance) if !broken.is_empty() => {
                broken.iter().for_each(|&tap| allowances[tap] = allowance);
            }
            _ => return caps,
        }
    }
}

/// Allows half of what [`Loads::try_add`] does, so that the caps pass it in any order of addition.
fn taps_over_a_limit(grid: &Grid, at_floors: &Loads, raised: &[u64]) -> Vec<usize> {
    let raised_taps = (0..raised.len()).filter(|&tap| raised[tap] > 0);
    let mut loads = at_floors.clone();
    for tap in raised_taps.clone() {
        loads.add_to_tap(tap, raised[tap] as f64);
    }
    let is_over: Vec<bool> = (0..grid.row_count())
        .map(|row| loads.room(row, tolerance(loads.limit(row)) / 2.0) < 0.0)
        .collect();
    raised_taps
        .filter(|&tap| grid.terms(tap).iter().any(|term| is_over[term.row]))
        .collect()
}
