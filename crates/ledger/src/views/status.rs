//! The cluster's health.

use std::collections::{BTreeMap, BTreeSet};

use libpower::hostlist::fold;
use libpower::protocol::maintenance::MaintenanceStage;
use libpower::protocol::status::{
    DomainView, GroupTrouble, NodeTrouble, StatusView, SteeringState, SteeringView,
};
use libpower::run::GroupId;
use libpower::units::{Timestamp, Watts};

use super::config::config_faults;
use super::domains::{domain_views, topology_concerns};
use super::gpus::installed_gpus;
use super::maintenance::maintenance_views;
use super::meters::meter_views;
use super::queue::queue;
use super::troubles::by_message;
use crate::cluster::Cluster;
use crate::gpu_ref::{all_gpus, gpus_of};
use crate::nodes::NodeEntry;
use crate::reason::Reason;
use crate::{Ledger, SERVER_NAME};

/// The groups that have less than their targets.
#[derive(Default)]
pub struct ShortGroups {
    /// These have a GPU beneath its floor.
    pub starved: BTreeMap<GroupId, GroupTrouble>,
    pub throttled: BTreeMap<GroupId, GroupTrouble>,
}

pub fn status(ledger: &Ledger, now: Timestamp) -> StatusView {
    let cluster = &ledger.cluster;
    let mut domains = domain_views(ledger, now);
    domains.retain(|domain| domain.limit_w.is_some());
    domains.sort_by(|a, b| spare_share(a).total_cmp(&spare_share(b)));
    let mut over_limit = domains.clone();
    over_limit.retain(|domain| domain.headroom_w < Some(0.0));
    let ShortGroups { starved, throttled } = short_groups(ledger);
    let silent = silent_nodes(ledger, now);
    let faults = faulty_nodes(ledger);
    let meters = meter_views(ledger);
    StatusView {
        healthy: over_limit.is_empty()
            && starved.is_empty()
            && silent.is_empty()
            && faults.is_empty()
            && meters
                .iter()
                .all(|it| it.fault.is_none() && !it.is_over_limit),
        mode: cluster.site.settings().mode,
        steering: steering(ledger),
        queue: queue(ledger),
        node_modes: node_modes(cluster),
        nodes: cluster.nodes.present().filter(|it| is_real(it)).count(),
        gpus: installed_gpus(ledger) as usize,
        gpus_in_use: all_gpus(ledger)
            .filter(|gpu| !gpu.node.absent && gpu.plan.demand.is_some())
            .count(),
        groups: cluster.groups.iter().count()
            + cluster.jobs.iter().filter(|job| job.has_gpus()).count(),
        domains,
        over_limit,
        budgeted_pools: cluster
            .site
            .pools()
            .iter()
            .filter(|(_, pool)| pool.budget.is_some())
            .map(|(name, _)| name.clone())
            .collect(),
        cuts: cluster.site.cut_views(now),
        meters,
        maintenance: maintenance_views(cluster),
        idle_spare_w: idle_spare(ledger),
        throttled: throttled.into_values().collect(),
        starved: starved.into_values().collect(),
        silent,
        faults,
        warnings: topology_troubles(cluster, false),
    }
}

fn idle_spare(ledger: &Ledger) -> Watts {
    let resting = all_gpus(ledger).filter(|gpu| gpu.plan.resting.is_some());
    let spare = resting.filter_map(|gpu| Some(gpu.level().above(gpu.entry.info.range?.min)));
    spare.sum()
}

/// A name that only an earlier topology had is no node.
fn is_real(node: &NodeEntry) -> bool {
    node.topology_id.is_some() || node.last_report.is_some()
}

fn topology_troubles(cluster: &Cluster, faults: bool) -> Vec<NodeTrouble> {
    let concerns = topology_concerns(cluster).into_iter();
    let troubles = concerns
        .filter(|it| it.is_fault == faults)
        .map(|it| NodeTrouble {
            message: it.whole_message(),
            nodes: if it.nodes.is_empty() {
                SERVER_NAME.to_owned()
            } else {
                it.nodes
            },
        });
    troubles.collect()
}

fn spare_share(domain: &DomainView) -> f64 {
    domain.headroom_w.unwrap_or_default() / domain.limit_w.unwrap_or_default().max(1.0)
}

/// By mode, the nodes that have one of their own.
fn node_modes(cluster: &Cluster) -> BTreeMap<String, String> {
    let mut nodes = BTreeMap::<String, Vec<&str>>::new();
    for node in cluster.nodes.iter() {
        let mode = cluster.chosen_mode_of(node);
        if mode != cluster.site.settings().mode {
            nodes.entry(mode.to_string()).or_default().push(&node.name);
        }
    }
    nodes
        .into_iter()
        .map(|(mode, names)| (mode, fold(names)))
        .collect()
}

pub fn steering(ledger: &Ledger) -> SteeringView {
    let state = if ledger.cluster.timing.steering_step.is_none() {
        SteeringState::OffInConfig
    } else if ledger.cluster.site.settings().steering_is_off {
        SteeringState::Off
    } else {
        SteeringState::On
    };
    let mut view = SteeringView {
        state,
        gpus: 0,
        lowered_gpus: 0,
        lent_w: Watts(0),
    };
    for gpu in all_gpus(ledger) {
        let Some(fitted) = gpu.plan.fitted else {
            continue;
        };
        view.gpus += usize::from(gpu.plan.steered_with().is_some());
        if let Some(steered) = gpu.plan.steered
            && steered.watts < fitted.watts
        {
            view.lowered_gpus += 1;
            view.lent_w.0 += fitted.watts.above(steered.watts).0;
        }
    }
    view
}

pub fn short_groups(ledger: &Ledger) -> ShortGroups {
    let mut troubles = BTreeMap::new();
    let mut starved = BTreeSet::new();
    for gpu in all_gpus(ledger) {
        let (Some(demand), Some(grant)) = (gpu.plan.demand, gpu.gate.grant) else {
            continue;
        };
        if grant >= demand.target || gpu.gate.reason == Reason::Steered {
            continue;
        }
        let trouble = troubles
            .entry(demand.group)
            .or_insert_with(|| GroupTrouble {
                group: ledger
                    .cluster
                    .group_name(demand.group)
                    .unwrap_or_default()
                    .to_owned(),
                description: ledger.cluster.describe_group(demand.group),
                gpus: 0,
                granted_w: Watts(0),
                target_w: Watts(0),
                reason: gpu.cause().to_string(),
            });
        trouble.gpus += 1;
        trouble.granted_w.0 += grant.0;
        trouble.target_w.0 += demand.target.0;
        if grant < demand.floor && gpu.gate.reason != Reason::Waiting {
            starved.insert(demand.group);
        }
    }
    let (starved, throttled) = troubles
        .into_iter()
        .partition(|(group, _)| starved.contains(group));
    ShortGroups { starved, throttled }
}

pub fn silent_nodes(ledger: &Ledger, now: Timestamp) -> Vec<NodeTrouble> {
    let cluster = &ledger.cluster;
    let unknown = BTreeSet::from_iter(ledger.gate.node_charges(cluster).unknown);
    let mut troubles = Vec::new();
    for node in cluster.nodes.present() {
        if cluster.agent_is_alive(node, now)
            || node.is_outdated
            || cluster.maintenance.is_handed_over(node.index)
        {
            continue;
        }
        let message = match node.topology_id {
            None if !node.has_agent => continue,
            None => "the agent has stopped reporting",
            Some(id) if unknown.contains(&id) => {
                "never reported and has no max_load, so nothing under its domains rises; start \
                 `gpupower-hook agent`, set max_load, or run `gpupower node forget`"
            }
            Some(_) if node.driver.is_none() => {
                "never reported, so the budget counts it at its maximum load; start `gpupower-hook agent`"
            }
            Some(_) => {
                "no agent is reporting, so the budget counts it at its last limits; start `gpupower-hook agent`, \
                 or run `gpupower node forget` if it is gone"
            }
        };
        troubles.push((node.name.as_str(), message.to_owned()));
    }
    by_message(troubles)
}

pub fn faulty_nodes(ledger: &Ledger) -> Vec<NodeTrouble> {
    let mut faults = config_faults(ledger);
    if let Some(error) = ledger.unsaved.store_error() {
        let fault = format!("nothing changes until it can be stored: {error}");
        faults.push((SERVER_NAME, fault));
    }
    for node in ledger.cluster.nodes.present() {
        match ledger.cluster.maintenance.stage_of(node.index) {
            // Its engineer may be changing the driver.
            Some(MaintenanceStage::HandedOver) => continue,
            Some(MaintenanceStage::Suspended) => {
                let fault = "its maintenance is suspended, because the budget has no room for it";
                faults.push((&node.name, fault.to_owned()));
            }
            Some(MaintenanceStage::MakingRoom) | None => {}
        }
        for fault in faults_of(ledger, node) {
            faults.push((node.name.as_str(), fault));
        }
    }
    [topology_troubles(&ledger.cluster, true), by_message(faults)].concat()
}

fn faults_of(ledger: &Ledger, node: &NodeEntry) -> Vec<String> {
    let mut faults = Vec::from_iter(node.trouble());
    faults.extend(node.mig_trouble());
    let jobs = ledger.cluster.jobs.on(node.index);
    for job in &jobs.unknown {
        faults.push(format!(
            "job {job} runs on GPUs here without a record, because its Prolog was lost; a running \
             agent adopts it"
        ));
    }
    for allocation in jobs.allocations().filter(|it| it.has_unknown_gpus) {
        let job = allocation.job.id;
        faults.push(format!(
            "job {job} has GPUs here that could not be identified; `gpupower job {job}` says why"
        ));
    }
    for index in &node.unreadable {
        faults.push(format!(
            "GPU {index} cannot be opened; it may have fallen off the bus"
        ));
    }
    for gpu in gpus_of(ledger, node) {
        let mut troubles = Vec::from_iter(gpu.entry.state.fault.as_deref());
        if gpu.gate.is_overdue {
            troubles.push("missed its deadline to lower its limit, so other GPUs make up for it");
        }
        if !troubles.is_empty() {
            let index = gpu.entry.info.index;
            faults.push(format!("GPU {index}: {}", troubles.join("; ")));
        }
    }
    faults
}
