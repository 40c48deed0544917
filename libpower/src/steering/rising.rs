//! Raises batches from their caps through the fit, which is given as few demands as will do.

use super::Batch;
use crate::fit::{Demand, Fit};
use crate::topology::DomainId;
use crate::units::Watts;

pub(super) struct Rising<'a, F> {
    batches: &'a mut [Batch],
    fit: F,
    demands: Vec<Demand>,
    /// The batches that may rise, each with the place of its demand.
    risers: Vec<(usize, usize)>,
}

impl<'a, F: Fn(&[Demand]) -> Fit> Rising<'a, F> {
    pub fn new(batches: &'a mut [Batch], fit: F) -> Rising<'a, F> {
        Rising {
            demands: Vec::with_capacity(batches.len()),
            risers: Vec::with_capacity(batches.len()),
            batches,
            fit,
        }
    }

    /// Hands `take` each batch that lay beneath `target`, with its new cap and the domain that stopped it.
    pub fn toward(
        &mut self,
        target: impl Fn(&Batch) -> Watts,
        take: impl Fn(&mut Batch, Watts, Option<DomainId>),
    ) {
        if self.batches.iter().all(|batch| batch.cap >= target(batch)) {
            return;
        }
        self.demands.clear();
        self.risers.clear();
        // The GPUs of one node that stay where they are make one demand.
        let mut resting: Option<Demand> = None;
        for (place, batch) in self.batches.iter().enumerate() {
            let demand = Demand {
                floor: Watts(batch.cap.0 * batch.gpus),
                target: Watts(target(batch).0 * batch.gpus),
                ..batch.demand
            };
            if demand.floor < demand.target {
                self.risers.push((place, self.demands.len()));
                self.demands.push(demand);
            } else if let Some(sum) = &mut resting
                && sum.node == demand.node
                && let Some(watts) = sum.floor.0.checked_add(demand.floor.0)
            {
                sum.floor = Watts(watts);
            } else {
                self.demands.extend(resting.replace(demand));
            }
        }
        self.demands.extend(resting);
        let answer = (self.fit)(&self.demands);
        for &(place, at) in &self.risers {
            let batch = &mut self.batches[place];
            let cap = Watts(answer.caps[at].0 / batch.gpus);
            take(batch, cap, answer.limited_by[at]);
        }
    }
}
