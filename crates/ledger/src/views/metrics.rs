//! What Prometheus is shown: a copy that is quick to take, so that it can be written out elsewhere.

use std::collections::BTreeMap;

use libpower::allocation::NodeAllocation;
use libpower::gpu::Reading;
use libpower::profile::ProfileSet;
use libpower::protocol::status::{DomainView, GroupTrouble, NodeTrouble, SteeringView};
use libpower::protocol::sync::Mode;
use libpower::units::{GpuIndex, JobId, Milliwatts, Timestamp, Watts};

use crate::{Ledger, NodeEntry};

#[derive(Debug)]
pub struct MetricsView {
    pub mode: Mode,
    pub steering: SteeringView,
    pub domains: Vec<DomainView>,
    pub gpus: u32,
    pub running_jobs: usize,
    pub starved: Shortage,
    pub throttled: Shortage,
    pub silent: Vec<NodeTrouble>,
    pub faults: Vec<NodeTrouble>,
    /// The running jobs that have a profile enforced on any of their GPUs.
    pub profiled_jobs: BTreeMap<JobId, ProfiledJob>,
}

/// How many have less power than they want.
#[derive(Debug)]
pub struct Shortage {
    pub jobs: usize,
    pub admin_groups: usize,
}

#[derive(Debug)]
pub struct ProfiledJob {
    pub user: String,
    pub profiles: ProfileSet,
}

#[derive(Debug)]
pub struct NodeMetrics {
    pub name: String,
    pub gpus: Vec<GpuMetrics>,
}

#[derive(Debug)]
pub struct GpuMetrics {
    pub index: GpuIndex,
    pub uuid: String,
    /// Enforced, as last read.
    pub limit: Option<Watts>,
    /// Absent unless an agent keeps it fresh.
    pub draw: Option<Milliwatts>,
    pub profiles: ProfileSet,
}

fn enforced_profiles(allocation: &NodeAllocation) -> ProfileSet {
    let periods = allocation.gpus.iter().filter_map(|gpu| gpu.latest());
    periods.flat_map(|period| period.profiles.iter()).collect()
}

impl Ledger {
    pub fn metrics(&self, now: Timestamp) -> MetricsView {
        let (starved, throttled) = self.short_groups();
        let jobs = self.groups.values().filter_map(|group| group.job());
        MetricsView {
            mode: self.site.mode,
            steering: self.steering_view(),
            domains: self.domain_views(&self.draws(now)),
            gpus: self.installed_gpus(),
            running_jobs: jobs.filter(|job| !job.nodes.is_empty()).count(),
            starved: self.shortage(&starved),
            throttled: self.shortage(&throttled),
            silent: self.silent_nodes(now),
            faults: self.faulty_nodes(),
            profiled_jobs: self.profiled_jobs(),
        }
    }

    /// Up to `count` nodes from the `first` on. A node keeps its place, so a large site can be read in parts.
    pub fn node_metrics(&self, first: usize, count: usize, now: Timestamp) -> Vec<NodeMetrics> {
        let copy = |node: &NodeEntry| {
            let is_fresh = self.agent_is_alive(node, now);
            let gpus = node.gpus.iter().map(|gpu| {
                let reading: Reading = gpu.state.reading.unwrap_or_default();
                GpuMetrics {
                    index: gpu.info.index,
                    uuid: gpu.info.uuid.clone(),
                    limit: reading.enforced_watts(),
                    draw: reading.draw.filter(|_| is_fresh),
                    profiles: reading.enforced_profiles,
                }
            });
            NodeMetrics {
                name: node.name.clone(),
                gpus: gpus.collect(),
            }
        };
        let part = self.nodes.iter().skip(first).take(count);
        part.filter(|node| !node.absent).map(copy).collect()
    }

    fn shortage(&self, troubles: &[GroupTrouble]) -> Shortage {
        let is_job = |trouble: &&GroupTrouble| {
            let id = self.group_names.get(&trouble.group);
            id.and_then(|id| self.groups.get(id)?.job()).is_some()
        };
        let jobs = troubles.iter().filter(is_job).count();
        Shortage {
            jobs,
            admin_groups: troubles.len() - jobs,
        }
    }

    fn profiled_jobs(&self) -> BTreeMap<JobId, ProfiledJob> {
        let mut jobs = BTreeMap::new();
        for allocation in self.nodes.iter().flat_map(NodeEntry::open_allocations) {
            let profiles = enforced_profiles(allocation);
            if !profiles.is_empty() {
                let job = jobs
                    .entry(allocation.job.id)
                    .or_insert_with(|| ProfiledJob {
                        user: allocation.job.user.clone(),
                        profiles,
                    });
                job.profiles = job.profiles.iter().chain(profiles.iter()).collect();
            }
        }
        jobs
    }
}
