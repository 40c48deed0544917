//! The losses that each domain must survive, and the load that they shift onto it.

use std::collections::{BTreeMap, BTreeSet};

use super::flow::Flow;
use super::{Domain, DomainId};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum SupplyLoss<'a> {
    Feed(&'a str),
    Domain(DomainId),
}

/// The taps that weigh more on a domain during one loss, in order, with their weights then.
/// Load that the loss would switch off is not subtracted.
pub(super) struct Shift(Vec<(usize, f64)>);

impl Shift {
    pub fn weight(&self, tap: usize) -> Option<f64> {
        let found = self.0.binary_search_by_key(&tap, |shifted| shifted.0);
        found.ok().map(|place| self.0[place].1)
    }

    fn covers(&self, other: &Shift) -> bool {
        let mut shifted = other.0.iter();
        shifted.all(|&(tap, weight)| self.weight(tap).is_some_and(|own| !exceeds(weight, own)))
    }

    fn total(&self) -> f64 {
        self.0.iter().map(|shifted| shifted.1).sum()
    }
}

/// Whether `weight` is larger by more than float error.
fn exceeds(weight: f64, other: f64) -> bool {
    weight > other * (1.0 + 1e-14)
}

#[derive(Default)]
pub(super) struct Losses<'a>(BTreeMap<(DomainId, SupplyLoss<'a>), Shift>);

impl<'a> Losses<'a> {
    /// Tries every loss above `tap`. `flow` must be drawing from that tap.
    pub fn add_tap(&mut self, domains: &'a [Domain], tap: usize, flow: &mut Flow, normal: &[f64]) {
        let above = flow.above().iter().copied();
        let mut losses: BTreeSet<SupplyLoss> = (above.clone())
            .filter_map(|id| domains[id.index()].feed.as_deref().map(SupplyLoss::Feed))
            .collect();
        if above.clone().any(|id| domains[id.index()].redundant) {
            losses.extend(above.map(SupplyLoss::Domain));
        }
        if losses.is_empty() || !flow.forks() {
            return;
        }
        let above = flow.above().to_vec();
        for loss in losses {
            let weights = flow.weights(|id| match loss {
                SupplyLoss::Feed(feed) => domains[id.index()].feed.as_deref() == Some(feed),
                SupplyLoss::Domain(lost) => id == lost,
            });
            for ((weight, &id), &normal) in weights.zip(&above).zip(normal) {
                let must_survive =
                    domains[id.index()].redundant || matches!(loss, SupplyLoss::Feed(_));
                if must_survive && exceeds(weight, normal) {
                    let shift = self.0.entry((id, loss)).or_insert(Shift(Vec::new()));
                    shift.0.push((tap, weight));
                }
            }
        }
    }

    /// By domain, the shifts that no other covers. Losing a whole side covers losing each of its PDUs.
    pub fn worst(self) -> BTreeMap<DomainId, Vec<Shift>> {
        let mut shifts: Vec<_> = (self.0.into_iter())
            .map(|((domain, _), shift)| (shift.total(), domain, shift))
            .collect();
        shifts.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut worst = BTreeMap::<DomainId, Vec<Shift>>::new();
        for (_, domain, shift) in shifts {
            let kept = worst.entry(domain).or_default();
            if !kept.iter().any(|larger| larger.covers(&shift)) {
                kept.push(shift);
            }
        }
        worst
    }
}
