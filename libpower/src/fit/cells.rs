//! Gathers GPUs into the units that rise together.

use std::collections::BTreeMap;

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

/// Ends a chain of GPUs.
const END: u32 = u32::MAX;

/// The groups as risers, and the position of each GPU's cell among all cells.
///
/// Groups of one rank that lie wholly on the same tap cannot part ways, so they share a riser.
pub(super) fn of_groups(grid: &Grid, gpus: &[Demand]) -> (Risers, Vec<u32>) {
    // Each link is replaced by its GPU's cell as it is followed.
    let (mut heads, mut links) = chain_groups(gpus);
    heads.sort_by_key(|head| gpus[*head as usize].rank);

    let mut risers = Risers::default();
    let mut cells: Vec<Cell> = Vec::new();
    // By tap: its place in `cells`, if the cell there agrees. Left over from earlier groups otherwise.
    let mut places = vec![0; grid.tap_count()];
    // By tap: the last rank that had a group wholly on it, and that group's cell.
    let mut shared: Vec<Option<(u64, usize)>> = vec![None; grid.tap_count()];
    let mut members = Vec::new();
    for head in heads {
        let mut next = head;
        while next != END {
            let gpu = &gpus[next as usize];
            let tap = grid.tap_of(gpu.node);
            if cells.get(places[tap]).is_none_or(|cell| cell.tap != tap) {
                places[tap] = cells.len();
                cells.push(Cell { tap, gap: 0.0 });
            }
            cells[places[tap]].gap += f64::from(gpu.gap());
            members.push((next as usize, places[tap]));
            next = links[next as usize];
        }
        let (rank, new_cell) = (gpus[head as usize].rank, risers.cells.items().len());
        let first_cell = match cells[..] {
            [only] => match &mut shared[only.tap] {
                Some((shared_rank, cell)) if *shared_rank == rank => *cell,
                other => other.insert((rank, new_cell)).1,
            },
            _ => new_cell,
        };
        if first_cell == new_cell {
            risers.push(rank, cells.iter().copied());
        } else {
            risers.cells.items_mut()[first_cell].gap += cells[0].gap;
        }
        cells.clear();
        for (gpu, place) in members.drain(..) {
            links[gpu] = (first_cell + place) as u32;
        }
    }
    (risers, links)
}

/// Chains the GPUs of each pair of group and rank. Gives each chain's first GPU, and each GPU's next.
fn chain_groups(gpus: &[Demand]) -> (Vec<u32>, Vec<u32>) {
    let mut heads: Vec<u32> = Vec::new();
    let mut at_other_ranks = BTreeMap::new();
    let link = |(index, gpu): (usize, &Demand)| {
        let group = gpu.group as usize;
        if group >= heads.len() {
            heads.resize(2 * group + 1, END);
        }
        let head = match &mut heads[group] {
            head if *head == END || gpus[*head as usize].rank == gpu.rank => head,
            _ => at_other_ranks.entry((group, gpu.rank)).or_insert(END),
        };
        std::mem::replace(head, index as u32)
    };
    let links = gpus.iter().enumerate().map(link).collect();
    heads.retain(|head| *head != END);
    heads.extend(at_other_ranks.into_values());
    (heads, links)
}
