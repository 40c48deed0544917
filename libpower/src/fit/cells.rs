//! Gathers GPUs into *risers*: the groups or single GPUs whose caps rise and stop as one.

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
pub(super) struct Risers {
    pub ranks: Vec<u64>,
    pub cells: Lists<Cell>,
    /// By tap: the last rank that had a riser wholly on it, and that riser's cell.
    lone_cells: Vec<Option<(u64, u32)>>,
}

impl Risers {
    pub fn new(grid: &Grid, most_cells: usize) -> Risers {
        Risers {
            ranks: Vec::new(),
            cells: Lists::with_capacity(most_cells),
            lone_cells: vec![None; grid.tap_count()],
        }
    }

    /// Adds a riser, and gives the position of its first cell among all cells.
    /// Those of one rank that lie wholly on the same tap always stop at the same level, so they become one.
    pub fn add(&mut self, rank: u64, cells: &[Cell]) -> u32 {
        let first = self.cells.items().len() as u32;
        if let [only] = cells {
            match &mut self.lone_cells[only.tap] {
                Some((lone_rank, cell)) if *lone_rank == rank => {
                    self.cells.items_mut()[*cell as usize].gap += only.gap;
                    return *cell;
                }
                other => *other = Some((rank, first)),
            }
        }
        self.ranks.push(rank);
        self.cells.push(cells.iter().copied());
        first
    }
}

/// Ends a chain of GPUs.
const END: u32 = u32::MAX;

/// The groups as risers, and the position of each GPU's cell among all cells.
pub(super) fn of_groups(grid: &Grid, gpus: &[Demand]) -> (Risers, Vec<u32>) {
    // Each link is replaced by its GPU's cell once it has been followed.
    let (mut heads, mut links) = chain_groups(gpus);
    heads.sort_by_key(|head| gpus[*head as usize].rank);

    let mut risers = Risers::new(grid, gpus.len());
    let mut cells: Vec<Cell> = Vec::new();
    // By tap: its place in `cells`, if the cell there agrees. Left over from earlier groups otherwise.
    let mut places = vec![0; grid.tap_count()];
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
            members.push((next, places[tap] as u32));
            next = links[next as usize];
        }
        let first_cell = risers.add(gpus[head as usize].rank, &cells);
        cells.clear();
        for (gpu, place) in members.drain(..) {
            links[gpu as usize] = first_cell + place;
        }
    }
    (risers, links)
}

/// Chains the GPUs of each pair of group and rank. Gives each chain's first GPU, and each GPU's next.
fn chain_groups(gpus: &[Demand]) -> (Vec<u32>, Vec<u32>) {
    let mut heads: Vec<u32> = Vec::new();
    let mut at_other_ranks = BTreeMap::new();
    let mut links = Vec::with_capacity(gpus.len());
    for (index, gpu) in gpus.iter().enumerate() {
        let group = gpu.group as usize;
        if group >= heads.len() {
            heads.resize(2 * group + 1, END);
        }
        let head = match &mut heads[group] {
            head if *head == END || gpus[*head as usize].rank == gpu.rank => head,
            _ => at_other_ranks.entry((group, gpu.rank)).or_insert(END),
        };
        links.push(std::mem::replace(head, index as u32));
    }
    heads.retain(|head| *head != END);
    heads.extend(at_other_ranks.into_values());
    (heads, links)
}
