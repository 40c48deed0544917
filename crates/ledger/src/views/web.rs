//! What the web page draws: the topology as a tree, and samples for its charts.

use std::collections::HashSet;

use libpower::hostlist::fold;
use libpower::protocol::gpu_filter::Assignment;
use libpower::protocol::status::Branch;
use libpower::run::GroupId;
use libpower::topology::Domain;
use libpower::units::{JobId, Timestamp, Watts};

use super::domains::domain_views;
use crate::Ledger;
use crate::cluster::Cluster;
use crate::gpu_ref::all_gpus;
use crate::jobs::JobGroup;
use crate::occupancy::occupancy_of;

/// A site with more outermost domains than this charts only its first ones.
const CHARTED_DOMAINS: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct PowerSample {
    pub at: Timestamp,
    pub series: Vec<PowerSeries>,
    /// The share of the GPUs that are assigned.
    pub assigned: Option<f64>,
    /// The mean over the GPUs that report one, from 0 to 1.
    pub utilization: Option<f64>,
    /// The jobs whose GPUs are all being measured.
    pub jobs: Vec<JobDraw>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PowerSeries {
    /// Absent for the sum over the GPUs whose agents report.
    pub domain: Option<String>,
    pub limit_w: Option<f64>,
    pub charge_w: Option<f64>,
    pub draw_w: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JobDraw {
    pub run: GroupId,
    pub job_id: JobId,
    pub uid: u32,
    pub started: Timestamp,
    pub draw_w: f64,
    pub limit_w: f64,
}

#[derive(Default)]
struct Mean {
    sum: f64,
    count: u32,
}

impl Mean {
    fn add(&mut self, value: f64) {
        self.sum += value;
        self.count += 1;
    }

    fn value(&self) -> Option<f64> {
        if self.count > 0 {
            Some(self.sum / f64::from(self.count))
        } else {
            None
        }
    }
}

/// In the topology's order.
pub fn branches(ledger: &Ledger, now: Timestamp) -> Vec<Branch> {
    let topology = ledger.cluster.site.topology();
    let mut beneath = vec![(Vec::new(), Vec::new()); topology.domains().len()];
    for (at, domain) in topology.domains().iter().enumerate() {
        for parent in &domain.parents {
            beneath[parent.index()].0.push(at);
        }
    }
    for node in topology.nodes() {
        for parent in &node.parents {
            beneath[parent.index()].1.push(&node.name);
        }
    }
    let charted = charted(topology.domains());
    let views = domain_views(ledger, now)
        .into_iter()
        .zip(beneath)
        .enumerate();
    let branches = views.map(|(at, (domain, (children, nodes)))| Branch {
        domain,
        children,
        nodes: fold(nodes),
        is_charted: charted.contains(&at),
    });
    branches.collect()
}

/// The positions of the domains that have a limit, and none above them.
pub(super) fn charted(domains: &[Domain]) -> Vec<usize> {
    let outermost = (0..domains.len())
        .filter(|at| domains[*at].limit_w.is_some() && !has_limit_above(domains, *at));
    outermost.take(CHARTED_DOMAINS).collect()
}

fn has_limit_above(domains: &[Domain], at: usize) -> bool {
    let mut above = domains[at].parents.clone();
    let mut seen = HashSet::new();
    while let Some(id) = above.pop() {
        let domain = &domains[id.index()];
        if domain.limit_w.is_some() {
            return true;
        }
        above.extend(domain.parents.iter().filter(|id| seen.insert(**id)));
    }
    false
}

pub fn power_sample(ledger: &Ledger, now: Timestamp) -> PowerSample {
    let mut all = PowerSeries::default();
    let mut assigned = Mean::default();
    let mut utilization = Mean::default();
    for gpu in all_gpus(ledger) {
        assigned.add((occupancy_of(ledger, gpu, now).assignment != Assignment::None).into());
        if ledger.cluster.agent_is_alive(gpu.node, now) {
            let gpu = gpu.entry;
            if let Some(percent) = gpu.state.utilization_pct {
                utilization.add(f64::from(percent) / 100.0);
            }
            if let Some(limit) = gpu.state.reading.and_then(|it| it.enforced_watts()) {
                *all.limit_w.get_or_insert(0.0) += limit.as_f64();
            }
            if let Some(draw) = gpu.draw() {
                *all.draw_w.get_or_insert(0.0) += draw;
            }
        }
    }
    let domains = domain_views(ledger, now);
    let mut series = vec![all];
    for at in charted(ledger.cluster.site.topology().domains()) {
        series.push(PowerSeries {
            domain: Some(domains[at].name.clone()),
            limit_w: domains[at].limit_w,
            charge_w: Some(domains[at].charge_w),
            draw_w: domains[at].draw_w,
        });
    }
    let jobs = ledger.cluster.jobs.iter();
    let jobs = jobs.filter_map(|job| job_draw(&ledger.cluster, job, now));
    PowerSample {
        at: now,
        series,
        assigned: assigned.value(),
        utilization: utilization.value(),
        jobs: jobs.collect(),
    }
}

/// Absent unless the job has started, and all its GPUs are being measured.
fn job_draw(cluster: &Cluster, job: &JobGroup, now: Timestamp) -> Option<JobDraw> {
    let run = &job.run;
    let (mut draw_w, mut limit_w) = (None, 0.0);
    for allocation in cluster.jobs.allocations_of(run.id) {
        let node = cluster.nodes.named(&allocation.node)?;
        if !cluster.agent_is_alive(node, now) {
            return None;
        }
        let gpus = node
            .gpus
            .iter()
            .filter(|gpu| allocation.gpu(&gpu.info.uuid).is_some());
        for gpu in gpus {
            let limit = gpu.configured().map_or(f64::INFINITY, Watts::as_f64);
            // A draw that was read before a lowering says nothing of the time after it.
            let most = if gpu.state.has_old_draw {
                limit
            } else {
                f64::INFINITY
            };
            *draw_w.get_or_insert(0.0) += gpu.draw()?.min(most);
            limit_w += limit;
        }
    }
    Some(JobDraw {
        run: run.id,
        job_id: run.job.id,
        uid: run.job.uid,
        started: run.started,
        draw_w: draw_w?,
        limit_w,
    })
}
