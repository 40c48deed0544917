//! Raises a common level from 0 to 1, from one filling domain to the next.
//!
//! A heap holds the level at which each row would fill. Stopping a riser can only put that off, so an
//! entry is corrected when it comes up rather than at every change.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::cells::{Cell, Risers};
use crate::topology::grid::{Grid, Term};
use crate::topology::lists::Lists;
use crate::topology::sum::Sum;
use crate::topology::{DomainId, Loads, tolerance};

struct RowState {
    /// The room above the floors.
    room: f64,
    tolerance: f64,
    /// What risers that have stopped took of it.
    taken: Sum,
    /// What those still rising would take at level 1.
    slope: Sum,
    is_rising: bool,
}

impl RowState {
    fn left(&self) -> f64 {
        self.room - self.taken.value()
    }

    fn is_full_at(&self, level: f64) -> bool {
        self.left() - self.slope.value() * level <= self.tolerance
    }

    /// The level at which it fills, if that is below 1.
    fn fills_at(&self) -> Option<f64> {
        let left = self.left().max(0.0);
        let slope = self.slope.value();
        if left < slope {
            Some(left / slope)
        } else {
            None
        }
    }
}

/// Gaps added up by tap, so that many cells on one tap cost one pass over its terms.
struct GapsByTap {
    gaps: Vec<Sum>,
    taps: Vec<usize>,
}

impl GapsByTap {
    fn add(&mut self, cells: &[Cell]) {
        for cell in cells.iter().filter(|cell| cell.gap > 0.0) {
            if self.gaps[cell.tap].value() == 0.0 {
                self.taps.push(cell.tap);
            }
            self.gaps[cell.tap].add(cell.gap);
        }
    }

    /// Hands out the watts by row.
    fn drain(&mut self, grid: &Grid, mut apply: impl FnMut(usize, f64)) {
        for tap in self.taps.drain(..) {
            let gap = std::mem::take(&mut self.gaps[tap]).value();
            for &Term { row, weight } in grid.terms(tap) {
                apply(row, gap * weight);
            }
        }
    }
}

/// Where the risers of one step stand.
struct Progress<'a> {
    risers: &'a Risers,
    risers_on_tap: Lists<u32>,
    /// 1 while a riser is rising, and 0 before its turn.
    levels: Vec<f64>,
    /// The risers of the current rank.
    turn: Range<usize>,
}

pub(super) struct Filling<'a> {
    grid: &'a Grid,
    rows: Vec<RowState>,
    /// By tap: the first domain above it that became full.
    blockers: Vec<Option<DomainId>>,
    /// By domain.
    is_full: Vec<bool>,
    gaps_by_tap: GapsByTap,
    rising_rows: Vec<usize>,
    /// A level's bits order as the level does, since it is never negative.
    fill_levels: BinaryHeap<Reverse<(u64, usize)>>,
}

impl<'a> Filling<'a> {
    pub fn new(grid: &'a Grid, at_floors: &Loads) -> Filling<'a> {
        let rows = (0..grid.row_count()).map(|row| RowState {
            room: at_floors.room(row, 0.0),
            tolerance: tolerance(at_floors.limit(row)),
            taken: Sum::default(),
            slope: Sum::default(),
            is_rising: false,
        });
        let mut filling = Filling {
            grid,
            rows: rows.collect(),
            blockers: vec![None; grid.tap_count()],
            is_full: vec![false; grid.domain_count()],
            gaps_by_tap: GapsByTap {
                gaps: vec![Sum::default(); grid.tap_count()],
                taps: Vec::new(),
            },
            rising_rows: Vec::new(),
            fill_levels: BinaryHeap::new(),
        };
        for row in 0..grid.row_count() {
            if filling.rows[row].is_full_at(0.0) {
                filling.block_beneath(row, |_, _| {});
            }
        }
        filling
    }

    pub fn blocker(&self, tap: usize) -> Option<DomainId> {
        self.blockers[tap]
    }

    /// Raises the risers rank by rank, and gives the level at which each stopped.
    pub fn raise(&mut self, risers: &Risers) -> Vec<f64> {
        let on_taps = (risers.cells.entries()).map(|(riser, cell)| (cell.tap, riser as u32));
        let mut progress = Progress {
            risers,
            risers_on_tap: Lists::by_key(self.grid.tap_count(), on_taps),
            levels: vec![0.0; risers.ranks.len()],
            turn: 0..0,
        };
        for equals in risers.ranks.chunk_by(|a, b| a == b) {
            progress.turn = progress.turn.end..progress.turn.end + equals.len();
            self.start_turn(&mut progress);
            self.rise(&mut progress);
            self.end_turn();
        }
        progress.levels
    }

    fn start_turn(&mut self, progress: &mut Progress) {
        for riser in progress.turn.clone() {
            let cells = &progress.risers.cells[riser];
            if cells.iter().all(|cell| self.blockers[cell.tap].is_none()) {
                progress.levels[riser] = 1.0;
                self.gaps_by_tap.add(cells);
            }
        }
        self.gaps_by_tap.drain(self.grid, |index, watts| {
            let row = &mut self.rows[index];
            row.slope.add(watts);
            if !std::mem::replace(&mut row.is_rising, true) {
                self.rising_rows.push(index);
            }
        });
        let rising = self.rising_rows.iter();
        let filling = rising.filter_map(|&row| Some((self.rows[row].fills_at()?.to_bits(), row)));
        self.fill_levels.extend(filling.map(Reverse));
    }

    fn rise(&mut self, progress: &mut Progress) {
        while let Some(Reverse((bits, index))) = self.fill_levels.pop() {
            let level = f64::from_bits(bits);
            let row = &self.rows[index];
            let now_fills_at = row.fills_at();
            if row.is_full_at(level) || now_fills_at.is_some_and(|now| now <= level) {
                self.stop_beneath(index, level, progress);
            } else if let Some(later) = now_fills_at {
                self.fill_levels.push(Reverse((later.to_bits(), index)));
            }
        }
    }

    fn stop_beneath(&mut self, row: usize, level: f64, progress: &mut Progress) {
        self.block_beneath(row, |gaps_by_tap, tap| {
            for &riser in &progress.risers_on_tap[tap] {
                let riser = riser as usize;
                if progress.turn.contains(&riser) && progress.levels[riser] == 1.0 {
                    progress.levels[riser] = level;
                    gaps_by_tap.add(&progress.risers.cells[riser]);
                }
            }
        });
        self.gaps_by_tap.drain(self.grid, |row, watts| {
            self.rows[row].slope.add(-watts);
            self.rows[row].taken.add(watts * level);
        });
    }

    /// Books what the risers that reached level 1 took.
    fn end_turn(&mut self) {
        while let Some(index) = self.rising_rows.pop() {
            let row = &mut self.rows[index];
            row.taken.add(std::mem::take(&mut row.slope).value());
            row.is_rising = false;
            if row.is_full_at(0.0) {
                self.block_beneath(index, |_, _| {});
            }
        }
    }

    /// Marks a row's domain as full, and visits the taps that were not blocked before.
    fn block_beneath(&mut self, row: usize, mut visit: impl FnMut(&mut GapsByTap, usize)) {
        let domain = self.grid.domain_of(row);
        if std::mem::replace(&mut self.is_full[domain.index()], true) {
            return;
        }
        for &tap in self.grid.taps_beneath(domain) {
            let tap = tap as usize;
            if self.blockers[tap].is_none() {
                self.blockers[tap] = Some(domain);
                visit(&mut self.gaps_by_tap, tap);
            }
        }
    }
}
