//! What Prometheus is shown.

use std::collections::BTreeMap;

use libpower::gpu::IDLE_UTILIZATION_PCT;
use libpower::profile::ProfileSet;
use libpower::protocol::meter::MeterView;
use libpower::protocol::status::{DomainView, GroupTrouble, NodeTrouble, SteeringView};
use libpower::protocol::sync::Mode;
use libpower::run::GroupId;
use libpower::units::{GpuIndex, JobId, Milliwatts, Timestamp, Watts};

use super::domains::domain_views;
use super::gpus::installed_gpus;
use super::meters::meter_views;
use super::status::{faulty_nodes, short_groups, silent_nodes, steering};
use crate::Ledger;
use crate::cluster::Cluster;
use crate::nodes::NodeEntry;

#[derive(Debug)]
pub struct MetricsView {
    pub mode: Mode,
    pub steering: SteeringView,
    pub domains: Vec<DomainView>,
    pub meters: Vec<MeterView>,
    pub in_maintenance: Vec<String>,
    pub gpus: u32,
    pub running_jobs: usize,
    pub starved: Shortage,
    pub throttled: Shortage,
    pub silent: Vec<NodeTrouble>,
    pub faults: Vec<NodeTrouble>,
    /// The running jobs that have a profile enforced on any of their GPUs.
    pub profiled_jobs: BTreeMap<JobId, ProfiledJob>,
    /// The running jobs that hold GPUs which are idle now.
    pub idle_jobs: BTreeMap<JobId, IdleJob>,
    pub held_idle_gpus: usize,
}

/// How many have less power than they want.
#[derive(Debug)]
pub struct Shortage {
    pub jobs: usize,
    pub admin_groups: usize,
}

#[derive(Debug, Default)]
pub struct ProfiledJob {
    pub user: String,
    pub profiles: ProfileSet,
}

#[derive(Debug, Default)]
pub struct IdleJob {
    pub user: String,
    pub gpus: usize,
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

pub fn cluster(ledger: &Ledger, now: Timestamp) -> MetricsView {
    let cluster = &ledger.cluster;
    let short = short_groups(ledger);
    let idle_jobs = idle_jobs(cluster, now);
    MetricsView {
        mode: cluster.site.settings().mode,
        steering: steering(ledger),
        domains: domain_views(ledger, now),
        meters: meter_views(ledger),
        in_maintenance: cluster
            .maintenance
            .iter()
            .map(|(node, _)| cluster.nodes[node].name.clone())
            .collect(),
        gpus: installed_gpus(ledger),
        running_jobs: cluster.jobs.iter().filter(|job| job.has_gpus()).count(),
        starved: shortage(cluster, &short.starved),
        throttled: shortage(cluster, &short.throttled),
        silent: silent_nodes(ledger, now),
        faults: faulty_nodes(ledger),
        profiled_jobs: profiled_jobs(cluster),
        held_idle_gpus: idle_jobs.values().map(|job| job.gpus).sum(),
        idle_jobs,
    }
}

pub fn nodes(ledger: &Ledger, now: Timestamp) -> Vec<NodeMetrics> {
    let present = ledger.cluster.nodes.present();
    present
        .map(|node| node_metrics(node, ledger.cluster.agent_is_alive(node, now)))
        .collect()
}

fn node_metrics(node: &NodeEntry, is_fresh: bool) -> NodeMetrics {
    let gpus = node.gpus.iter().map(|gpu| {
        let reading = gpu.state.reading.unwrap_or_default();
        GpuMetrics {
            index: gpu.info.index,
            uuid: gpu.info.uuid.clone(),
            limit: reading.enforced_watts(),
            draw: if is_fresh { reading.draw } else { None },
            profiles: reading.enforced_profiles,
        }
    });
    NodeMetrics {
        name: node.name.clone(),
        gpus: gpus.collect(),
    }
}

fn shortage(cluster: &Cluster, groups: &BTreeMap<GroupId, GroupTrouble>) -> Shortage {
    let jobs = groups
        .keys()
        .filter(|id| cluster.jobs.get(**id).is_some())
        .count();
    Shortage {
        jobs,
        admin_groups: groups.len() - jobs,
    }
}

fn profiled_jobs(cluster: &Cluster) -> BTreeMap<JobId, ProfiledJob> {
    let mut jobs = BTreeMap::new();
    for allocation in cluster.jobs.all_allocations() {
        let periods = allocation.gpus.iter().filter_map(|gpu| gpu.latest());
        let profiles: ProfileSet = periods.flat_map(|period| period.profiles.iter()).collect();
        if !profiles.is_empty() {
            let job: &mut ProfiledJob = jobs.entry(allocation.job.id).or_default();
            job.user.clone_from(&allocation.job.user);
            job.profiles = job.profiles.iter().chain(profiles.iter()).collect();
        }
    }
    jobs
}

fn idle_jobs(cluster: &Cluster, now: Timestamp) -> BTreeMap<JobId, IdleJob> {
    let mut jobs = BTreeMap::<JobId, IdleJob>::new();
    for node in cluster
        .nodes
        .present()
        .filter(|node| cluster.agent_is_alive(node, now))
    {
        for gpu in &node.gpus {
            let is_idle = gpu
                .state
                .utilization_pct
                .is_some_and(|it| it < IDLE_UTILIZATION_PCT);
            if is_idle
                && let Some(open) = cluster.jobs.on(node.index).on_gpu(&gpu.info.uuid).next()
                && open
                    .allocation
                    .gpu(&gpu.info.uuid)
                    .is_some_and(|it| !it.shared)
            {
                let job = jobs.entry(open.allocation.job.id).or_default();
                job.user.clone_from(&open.allocation.job.user);
                job.gpus += 1;
            }
        }
    }
    jobs
}
