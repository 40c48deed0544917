//! Gathers GPUs into the units that rise together.

use std::collections::HashMap;

use super::Demand;
use crate::topology::grid::Grid;
use crate::topology::lists::Lists;

/// The GPUs that one riser has on one tap.
#[derive(Clone, Copy)]
pub(super) struct Cell {
    pub tap: usize,
    /// The watts that they lack together.
    pub gap: f64,
}

/// Sets of cells that each rise and stop as one, in order of rank.
#[derive(Default)]
pub(super) struct Risers {
    pub ranks: Vec<u64>,
    pub cells: Lists<Cell>,
}

impl Risers {
    pub fn push(&mut self, rank: u64, cells: impl IntoIterator<Item = Cell>) {
        self.ranks.push(rank);
        self.cells.push(cells);
    }
}

/// One riser per group, and the position of each GPU's cell among all cells.
pub(super) fn of_groups(grid: &Grid, gpus: &[Demand]) -> (Risers, Vec<u32>) {
    let (mut ranked, mut numbers) = number_groups(gpus);
    let numbered = numbers.iter().zip(0u32..);
    let members = Lists::by_key(ranked.len(), numbered.map(|(n, gpu)| (*n as usize, gpu)));
    ranked.sort_by_key(|(rank, _)| *rank);

    let mut risers = Risers::default();
    let mut cells: Vec<Cell> = Vec::new();
    // By tap: its place in `cells`, if the cell there agrees. Left over from earlier groups otherwise.
    let mut places = vec![0; grid.tap_count()];
    for (rank, group) in ranked {
        let first_cell = risers.cells.items().len();
        for &member in &members[group as usize] {
            let gpu = &gpus[member as usize];
            let tap = grid.tap_of(gpu.node);
            if cells.get(places[tap]).is_none_or(|cell| cell.tap != tap) {
                places[tap] = cells.len();
                cells.push(Cell { tap, gap: 0.0 });
            }
            cells[places[tap]].gap += f64::from(gpu.gap());
            numbers[member as usize] = (first_cell + places[tap]) as u32;
        }
        risers.push(rank, cells.drain(..));
    }
    (risers, numbers)
}

/// Numbers the distinct pairs of group and rank. Gives each number with its rank, and each GPU's number.
fn number_groups(gpus: &[Demand]) -> (Vec<(u64, u32)>, Vec<u32>) {
    let mut ranked: Vec<(u64, u32)> = Vec::new();
    let mut by_group: Vec<Option<u32>> = Vec::new();
    let mut further_ranks = HashMap::new();
    let new_number = |ranked: &mut Vec<(u64, u32)>, rank| {
        let number = ranked.len() as u32;
        ranked.push((rank, number));
        number
    };
    let number = |gpu: &Demand| {
        let group = gpu.group as usize;
        if group >= by_group.len() {
            by_group.resize(group + 1, None);
        }
        let first = *by_group[group].get_or_insert_with(|| new_number(&mut ranked, gpu.rank));
        if ranked[first as usize].0 == gpu.rank {
            return first;
        }
        *further_ranks
            .entry((gpu.group, gpu.rank))
            .or_insert_with(|| new_number(&mut ranked, gpu.rank))
    };
    let numbers = gpus.iter().map(number).collect();
    (ranked, numbers)
}
