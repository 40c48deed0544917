//! What the web page draws: the topology as a tree, and samples for its charts.

use std::collections::{HashMap, HashSet};

use libpower::hostlist::fold;
use libpower::protocol::gpu_filter::Assignment;
use libpower::protocol::status::Branch;
use libpower::run::GroupId;
use libpower::topology::Topology;
use libpower::units::{JobId, Timestamp};

use crate::Ledger;
use crate::node::GpuEntry;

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
}

/// The positions of the domains that have a limit, and none above them.
fn charted(topology: &Topology) -> Vec<usize> {
    let domains = topology.domains();
    let is_outermost = |at: &usize| {
        let (mut above, mut seen) = (domains[*at].parents.clone(), HashSet::new());
        while let Some(id) = above.pop() {
            let domain = &domains[id.index()];
            if domain.limit_w.is_some() {
                return false;
            }
            above.extend(domain.parents.iter().filter(|id| seen.insert(**id)));
        }
        true
    };
    let limited = (0..domains.len()).filter(|at| domains[*at].limit_w.is_some());
    limited.filter(is_outermost).take(CHARTED_DOMAINS).collect()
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
        (self.count > 0).then(|| self.sum / f64::from(self.count))
    }
}

fn draw_of(gpu: &GpuEntry) -> Option<f64> {
    Some(gpu.state.reading?.draw?.round_down().as_f64())
}

impl Ledger {
    pub fn node_names(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.name.clone()).collect()
    }

    /// In the topology's order.
    pub fn branches(&self, now: Timestamp) -> Vec<Branch> {
        let topology = &self.site.topology;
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
        let charted = charted(topology);
        let views = self.domain_views(&self.draws(now)).into_iter().zip(beneath);
        let branches = views
            .enumerate()
            .map(|(at, (domain, (children, nodes)))| Branch {
                domain,
                children,
                nodes: fold(nodes),
                is_charted: charted.contains(&at),
            });
        branches.collect()
    }

    pub fn power_sample(&self, now: Timestamp) -> PowerSample {
        let mut all = PowerSeries::default();
        let (mut assigned, mut utilization) = (Mean::default(), Mean::default());
        let add = |sum: &mut Option<f64>, watts: Option<f64>| {
            *sum = watts.map(|watts| watts + sum.unwrap_or_default()).or(*sum);
        };
        for node in &self.nodes {
            let is_measured = self.agent_is_alive(node, now);
            for gpu in &node.gpus {
                let is_assigned = self.usage_of(node, gpu, now).assignment != Assignment::None;
                assigned.add(is_assigned.into());
                if let Some(percent) = gpu.state.utilization_pct.filter(|_| is_measured) {
                    utilization.add(f64::from(percent) / 100.0);
                }
                if let Some(reading) = gpu.state.reading.filter(|_| is_measured) {
                    add(
                        &mut all.limit_w,
                        reading.enforced_watts().map(|it| it.as_f64()),
                    );
                    add(&mut all.draw_w, draw_of(gpu));
                }
            }
        }
        let domains = self.domain_views(&self.draws(now));
        let of_domain = |at: usize| PowerSeries {
            domain: Some(domains[at].name.clone()),
            limit_w: domains[at].limit_w,
            charge_w: Some(domains[at].charge_w),
            draw_w: domains[at].draw_w,
        };
        let of_domains = charted(&self.site.topology).into_iter().map(of_domain);
        PowerSample {
            at: now,
            series: std::iter::once(all).chain(of_domains).collect(),
            assigned: assigned.value(),
            utilization: utilization.value(),
            jobs: self.job_draws(now),
        }
    }

    fn job_draws(&self, now: Timestamp) -> Vec<JobDraw> {
        let mut draws = HashMap::<GroupId, Option<f64>>::new();
        for node in &self.nodes {
            for held in &node.allocations {
                let gpus = node
                    .gpus
                    .iter()
                    .filter(|gpu| held.allocation.gpu(&gpu.info.uuid).is_some());
                let here = gpus.map(draw_of).sum::<Option<f64>>();
                let here = here.filter(|_| self.agent_is_alive(node, now));
                let sum = draws.entry(held.group).or_insert(Some(0.0));
                *sum = sum.zip(here).map(|(sum, here)| sum + here);
            }
        }
        let measured = draws.into_iter().filter_map(|(id, draw_w)| {
            let run = &self.groups.get(&id)?.job()?.run;
            Some(JobDraw {
                run: id,
                job_id: run.job.id,
                uid: run.job.uid,
                started: run.started,
                draw_w: draw_w?,
            })
        });
        measured.collect()
    }
}
