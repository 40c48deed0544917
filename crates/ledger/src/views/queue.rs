//! What gpupowerd needs to keep Slurm's licence in step with the budget.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use libpower::protocol::status::QueueView;
use libpower::units::{JobId, Timestamp, Watts};

use super::prices::{Prices, prices};
use crate::Ledger;
use crate::plan::Offer;
use crate::site::CutWindow;

/// A cut that starts later than this holds no job back yet.
const HORIZON: Duration = Duration::from_secs(31 * 86_400);

#[derive(Debug)]
pub struct QueueSnapshot {
    pub now: Timestamp,
    /// What jobs could have with no cut and no fixed load. Absent without a budget.
    pub most: Option<Watts>,
    /// What they can have from each time on, starting now. Empty while no budget is enforced.
    pub offers: Vec<(Timestamp, Watts)>,
    pub jobs: BTreeMap<JobId, JobWatts>,
    pub prices: Prices,
}

/// What a running job should hold of the licence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobWatts {
    pub watts: Watts,
    /// Otherwise it may have more GPUs, on nodes that have not reported them yet.
    pub is_complete: bool,
}

pub fn queue(ledger: &Ledger) -> QueueView {
    let cluster = &ledger.cluster;
    let offer = Offer::new(ledger, std::iter::empty());
    let present = offer.present_loads();
    QueueView {
        is_on: cluster.policy.jobs_wait_for_power,
        most_w: most(ledger, &offer),
        offered_w: present.map(|loads| loads.room(cluster, cluster.site.limits())),
        used_w: offer.watts_of_jobs().into_values().sum(),
    }
}

pub fn queue_snapshot(ledger: &Ledger, now: Timestamp) -> QueueSnapshot {
    let site = &ledger.cluster.site;
    let windows = site.cut_windows(now, now + HORIZON);
    let offer = Offer::new(ledger, windows.iter().map(|window| window.domain));
    QueueSnapshot {
        now,
        most: most(ledger, &offer),
        offers: offers(ledger, &offer, &windows, now),
        jobs: running_jobs(ledger, &offer),
        prices: prices(ledger, &offer),
    }
}

fn most(ledger: &Ledger, offer: &Offer) -> Option<Watts> {
    let cluster = &ledger.cluster;
    let rated = cluster.site.topology().limits();
    Some(offer.least_loads()?.room(cluster, &rated))
}

fn offers(
    ledger: &Ledger,
    offer: &Offer,
    windows: &[CutWindow],
    now: Timestamp,
) -> Vec<(Timestamp, Watts)> {
    let cluster = &ledger.cluster;
    let Some(loads) = offer.present_loads() else {
        return Vec::new();
    };
    let mut offers = vec![(now, loads.room(cluster, cluster.site.limits()))];
    let edges = windows.iter().flat_map(|it| [Some(it.from), it.until]);
    let times = BTreeSet::from_iter(edges.flatten().filter(|time| *time > now));
    // A recurring cut brings the same limits many times.
    let mut rooms = BTreeMap::new();
    for time in times {
        let open = windows
            .iter()
            .filter(|it| it.from <= time && it.until.is_none_or(|until| time < until));
        let cuts = Vec::from_iter(open.clone().map(|window| window.cut));
        let room = rooms.entry(cuts).or_insert_with(|| {
            let mut limits = cluster.site.topology().limits();
            for window in open {
                let limit = &mut limits[window.domain.index()];
                *limit = limit.min(window.limit_w);
            }
            loads.room(cluster, &cluster.site.less_unknown_loads(limits))
        });
        offers.push((time, *room));
    }
    offers
}

fn running_jobs(ledger: &Ledger, offer: &Offer) -> BTreeMap<JobId, JobWatts> {
    let watts = offer.watts_of_jobs();
    let mut jobs = BTreeMap::new();
    for job in ledger.cluster.jobs.iter() {
        if job.ending_since.is_none() {
            let run = &job.run;
            let held = JobWatts {
                watts: watts.get(&run.id).copied().unwrap_or_default(),
                is_complete: run.without_gpus || job.nodes.len() >= run.node_count.max(1),
            };
            jobs.insert(run.job.id, held);
        }
    }
    jobs
}
