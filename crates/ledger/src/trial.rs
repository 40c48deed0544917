//! Tries a change against the budget before it is kept.

use std::collections::{BTreeMap, HashMap};

use libpower::protocol::operation::Loss;
use libpower::protocol::sync::Mode;
use libpower::text::count;
use libpower::topology::{Excess, round_up};
use libpower::units::Watts;

use crate::Ledger;
use crate::node::{GpuEntry, NodeEntry, Standing};
use crate::solve::Solution;

impl Ledger {
    /// The fit as the ledger now stands. Nothing is granted from it.
    pub(super) fn trial(&self) -> Solution {
        self.solve(&[Mode::Enforce])
    }

    /// Why the chosen GPUs of these nodes would not all get their targets, if they would not.
    pub(super) fn shortfall(
        &self,
        trial: &Solution,
        places: &[usize],
        chosen: impl Fn(&NodeEntry, &GpuEntry) -> bool,
    ) -> Option<String> {
        let places: std::collections::BTreeSet<usize> = places.iter().copied().collect();
        let of_places = trial
            .shares
            .iter()
            .filter(|share| places.contains(&share.node));
        let shares: HashMap<_, _> = of_places
            .map(|share| ((share.node, share.gpu), share))
            .collect();
        let (mut missing, mut short_gpus, mut why) = (Watts(0), 0, None);
        for place in places {
            let node = &self.nodes[place];
            if self.mode_of(node) != Mode::Enforce {
                continue;
            }
            for (slot, gpu) in node.gpus.iter().enumerate().filter(|(_, gpu)| {
                (node.live.place.is_some() || gpu.pool().is_some()) && chosen(node, gpu)
            }) {
                let share = shares.get(&(place, slot));
                let short = gpu.live.claim.map_or(Watts(0), |claim| {
                    claim
                        .target
                        .above(share.map_or(gpu.level(), |share| share.cap))
                });
                if short > Watts(0) {
                    (missing, short_gpus) = (Watts(missing.0 + short.0), short_gpus + 1);
                    why.get_or_insert_with(|| match share.map(|share| share.standing) {
                        Some(Standing::Throttled(domain) | Standing::Starved(domain)) => {
                            format!("{} is at its power limit", self.limiter_name(domain))
                        }
                        Some(_) => "a node in the same domain has never reported".to_owned(),
                        None => format!("{} is not answering", node.name),
                    });
                }
            }
        }
        Some(format!(
            "{missing} are missing on {}, because {}",
            count(short_gpus, "GPU"),
            why?
        ))
    }

    /// The worst domain above these nodes in which the floors would not fit.
    pub(super) fn floor_excess(&self, trial: &Solution, places: &[usize]) -> Option<String> {
        let nodes: Vec<_> = places
            .iter()
            .filter_map(|place| self.nodes[*place].live.place)
            .collect();
        let above = self.domains_above(&nodes);
        let Excess { domain, watts } = *trial
            .overloaded
            .iter()
            .filter(|excess| above.contains(&excess.domain))
            .max_by(|a, b| a.watts.total_cmp(&b.watts))?;
        Some(format!(
            "the floors do not fit in {}, where {} W are missing",
            self.domain_name(domain),
            round_up(watts)
        ))
    }

    /// What each group would lose against the last real fit. GPUs that `is_own` picks are left out.
    pub(super) fn losses(
        &self,
        trial: &Solution,
        is_own: impl Fn(&NodeEntry, &GpuEntry) -> bool,
    ) -> Vec<Loss> {
        let mut losses = BTreeMap::new();
        for share in &trial.shares {
            let node = &self.nodes[share.node];
            let gpu = &node.gpus[share.gpu];
            let lost = gpu
                .live
                .fitted
                .map_or(Watts(0), |(cap, _)| cap.above(share.cap));
            if let Some(claim) = gpu
                .live
                .claim
                .filter(|_| lost > Watts(0) && !is_own(node, gpu))
            {
                let (gpus, watts) = losses.entry(claim.group).or_insert((0, 0));
                (*gpus, *watts) = (*gpus + 1, *watts + lost.0);
            }
        }
        let named = losses.into_iter().filter_map(|(id, (gpus, watts))| {
            Some(Loss {
                group: self.groups.get(&id)?.name.clone(),
                gpus,
                lost_w: Watts(watts),
            })
        });
        named.collect()
    }
}
