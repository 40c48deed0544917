//! A topology as linear constraints, worked out once.
//!
//! A *tap* is a set of parents: all loads on one tap weigh alike on every domain. A *row* is one sum that
//! a domain's limit bounds. Row `d` is domain `d` in normal operation, and a domain has one more row for
//! each feed loss that can be its worst.

use std::collections::HashMap;

use super::feed_loss::Losses;
use super::flow::Flow;
use super::lists::Lists;
use super::{DomainId, NodeId, Wiring};

/// Keeps the terms within a few hundred megabytes. A large site has under a million.
const MOST_TERMS: usize = 30_000_000;

/// One watt on a tap adds `weight` watts to `row`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Term {
    pub row: usize,
    pub weight: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Grid {
    node_taps: Vec<u32>,
    /// By tap.
    terms: Lists<Term>,
    /// By tap: the base loads of domains.
    standing_w: Vec<f64>,
    /// By row.
    row_domains: Vec<DomainId>,
    /// By domain.
    loss_rows: Lists<usize>,
    /// By domain.
    taps_beneath: Lists<u32>,
}

impl Grid {
    /// Fails with a domain at which the terms became too many.
    pub(super) fn new(wiring: &Wiring) -> Result<Grid, DomainId> {
        let (domains, nodes) = (&wiring.domains, &wiring.nodes);
        let ids: Vec<DomainId> = (0..domains.len() as u32).map(DomainId).collect();
        let mut taps = Taps::default();
        let node_taps = nodes.iter().map(|node| taps.of(&node.parents)).collect();
        for (id, domain) in ids.iter().zip(domains) {
            if domain.base_w > 0.0 {
                let tap = taps.of(std::slice::from_ref(id));
                taps.standing_w[tap as usize] = domain.base_w;
            }
        }

        let mut flow = Flow::new(domains, &wiring.depths);
        let mut losses = Losses::default();
        let mut terms = Lists::default();
        let mut weights = Vec::new();
        for (tap, parents) in taps.parents.iter().enumerate() {
            flow.draw_from(parents);
            weights.clear();
            weights.extend(flow.weights(|_| false));
            terms.push(flow.above().iter().zip(&weights).map(|(id, &weight)| Term {
                row: id.index(),
                weight,
            }));
            if terms.items().len() > MOST_TERMS {
                return Err(parents[0]);
            }
            losses.add_tap(domains, tap, &mut flow, &weights);
        }

        let beneath = terms.entries().map(|(tap, term)| (term.row, tap as u32));
        let mut grid = Grid {
            node_taps,
            taps_beneath: Lists::by_key(domains.len(), beneath),
            terms,
            standing_w: taps.standing_w,
            row_domains: ids,
            loss_rows: Lists::default(),
        };
        grid.add_loss_rows(losses)?;
        Ok(grid)
    }

    fn add_loss_rows(&mut self, losses: Losses) -> Result<(), DomainId> {
        let worst = losses.worst();
        let mut term_count = self.terms.items().len();
        for domain in (0..self.domain_count() as u32).map(DomainId) {
            let first = self.row_domains.len();
            let count = worst.get(&domain).map_or(0, Vec::len);
            self.loss_rows.push(first..first + count);
            self.row_domains.resize(first + count, domain);
            term_count += count * self.taps_beneath(domain).len();
            if term_count > MOST_TERMS {
                return Err(domain);
            }
        }
        if worst.is_empty() {
            return Ok(());
        }
        let normal = std::mem::take(&mut self.terms);
        for tap in 0..normal.len() {
            let during_losses = normal[tap].iter().flat_map(|term| {
                let rows = self.loss_rows[term.row].iter();
                let shifts = worst.get(&self.row_domains[term.row]).into_iter().flatten();
                rows.zip(shifts).map(move |(&row, shift)| Term {
                    row,
                    weight: shift.weight(tap).unwrap_or(term.weight),
                })
            });
            (self.terms).push(normal[tap].iter().copied().chain(during_losses));
        }
        Ok(())
    }

    /// This grid with a domain for each pool, and a node on a tap of its own for each pair of real tap and pool.
    pub(super) fn with_pools(&self, pools: usize, stand_ins: &[(Option<usize>, usize)]) -> Grid {
        let domains = self.domain_count();
        // The pools' rows go between those of the domains and those of the losses.
        let moved = |row: usize| if row < domains { row } else { row + pools };
        let terms_of = |tap: usize| {
            self.terms[tap].iter().map(|term| Term {
                row: moved(term.row),
                ..*term
            })
        };
        let mut terms = Lists::default();
        for tap in 0..self.tap_count() {
            terms.push(terms_of(tap));
        }
        for (tap, pool) in stand_ins {
            let of_pool = Term {
                row: domains + pool,
                weight: 1.0,
            };
            terms.push(std::iter::once(of_pool).chain(tap.iter().flat_map(|tap| terms_of(*tap))));
        }
        let mut loss_rows = Lists::default();
        for domain in 0..domains {
            loss_rows.push(self.loss_rows[domain].iter().copied().map(moved));
        }
        for _ in 0..pools {
            loss_rows.push([]);
        }
        let normal = terms.entries().filter(|(_, it)| it.row < domains + pools);
        let beneath = normal.map(|(tap, term)| (term.row, tap as u32));
        let new_taps = self.tap_count() as u32..terms.len() as u32;
        let no_loads = stand_ins.iter().map(|_| 0.0);
        let of_losses = self.row_domains[domains..].iter().copied();
        let all_domains = (0..(domains + pools) as u32).map(DomainId);
        Grid {
            node_taps: self.node_taps.iter().copied().chain(new_taps).collect(),
            taps_beneath: Lists::by_key(domains + pools, beneath),
            standing_w: self.standing_w.iter().copied().chain(no_loads).collect(),
            row_domains: all_domains.chain(of_losses).collect(),
            terms,
            loss_rows,
        }
    }

    pub fn domain_count(&self) -> usize {
        self.taps_beneath.len()
    }

    pub fn node_count(&self) -> usize {
        self.node_taps.len()
    }

    pub fn tap_count(&self) -> usize {
        self.terms.len()
    }

    pub fn row_count(&self) -> usize {
        self.row_domains.len()
    }

    pub fn tap_of(&self, node: NodeId) -> usize {
        self.node_taps[node.index()] as usize
    }

    pub fn terms(&self, tap: usize) -> &[Term] {
        &self.terms[tap]
    }

    pub fn standing_w(&self, tap: usize) -> f64 {
        self.standing_w[tap]
    }

    pub fn domain_of(&self, row: usize) -> DomainId {
        self.row_domains[row]
    }

    pub fn rows_of(&self, domain: DomainId) -> impl Iterator<Item = usize> {
        let during_losses = self.loss_rows[domain.index()].iter().copied();
        std::iter::once(domain.index()).chain(during_losses)
    }

    pub fn taps_beneath(&self, domain: DomainId) -> &[u32] {
        &self.taps_beneath[domain.index()]
    }

    pub fn domains_above(&self, tap: usize) -> impl Iterator<Item = DomainId> {
        let rows = self.terms[tap].iter().map(|term| term.row);
        rows.take_while(|row| *row < self.domain_count())
            .map(|row| self.domain_of(row))
    }
}

/// Numbers the distinct sets of parents.
#[derive(Default)]
struct Taps<'a> {
    numbers: HashMap<&'a [DomainId], u32>,
    parents: Vec<&'a [DomainId]>,
    standing_w: Vec<f64>,
}

impl<'a> Taps<'a> {
    fn of(&mut self, parents: &'a [DomainId]) -> u32 {
        if self.parents.last() == Some(&parents) {
            return self.parents.len() as u32 - 1;
        }
        *self.numbers.entry(parents).or_insert_with(|| {
            self.parents.push(parents);
            self.standing_w.push(0.0);
            self.parents.len() as u32 - 1
        })
    }
}
