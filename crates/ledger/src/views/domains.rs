//! The charges and the draw on the topology.

use libpower::protocol::status::{DomainView, NodeCharge, TopologyView};
use libpower::topology::{Concern, DomainId, Loads, concerns, round_down, round_up};
use libpower::units::{Timestamp, Watts};

use super::meters::meter_views;
use crate::Ledger;
use crate::cluster::Cluster;
use crate::gpu_ref::{GpuRef, gpus_of};
use crate::nodes::GpuEntry;

/// In the topology's order.
pub fn domain_views(ledger: &Ledger, now: Timestamp) -> Vec<DomainView> {
    let site = &ledger.cluster.site;
    let charges = ledger.gate.node_charges(&ledger.cluster).watts;
    let charged = Loads::new(site.topology(), site.limits_in_force(), &charges);
    let drawn = site.loads(&node_draws(&ledger.cluster, now));
    let domains = site.topology().domains().iter().zip((0..).map(DomainId));
    let views = domains.map(|(domain, id)| DomainView {
        name: domain.name.clone(),
        limit_w: finite(site.limits_in_force()[id.index()]),
        rated_w: domain.limit_w,
        charge_w: round_up(charged.load(id) + site.unknown_load(id)),
        draw_w: finite(drawn.load(id)).map(round_up),
        headroom_w: finite(charged.headroom(id) - site.unknown_load(id)).map(round_down),
    });
    views.collect()
}

pub fn topology_view(ledger: &Ledger, now: Timestamp) -> TopologyView {
    let cluster = &ledger.cluster;
    let topology = cluster.site.topology();
    let draws = node_draws(cluster, now);
    let charges = ledger.gate.node_charges(cluster).watts;
    let nodes = topology
        .nodes()
        .iter()
        .enumerate()
        .map(|(at, node)| NodeCharge {
            name: node.name.clone(),
            charge_w: round_up(charges[at]),
            draw_w: finite(draws[at]),
        });
    let reported = cluster.nodes.iter().filter(|node| node.driver.is_some());
    let floors = reported.map(|node| {
        let floors: Watts = gpus_of(ledger, node)
            .map(|gpu| default_floor(cluster, gpu))
            .sum();
        (node.name.clone(), floors.as_f64())
    });
    TopologyView {
        topology: topology.clone(),
        domains: domain_views(ledger, now),
        nodes: nodes.collect(),
        gpu_floors_w: floors.collect(),
        concerns: topology_concerns(cluster),
        meters: meter_views(ledger),
    }
}

pub fn topology_concerns(cluster: &Cluster) -> Vec<Concern> {
    let site = &cluster.site;
    let notes = &site.settings().file_notes;
    let refused = notes.refusal.iter().map(|why| Concern {
        nodes: String::new(),
        message: "The topology was not loaded, so the old one stays in force until `gpupower \
                  topology reload` succeeds."
            .to_owned(),
        fix: format!("The cause: {why}"),
        is_fault: true,
    });
    let missing_zones = site.settings().cuts.missing_zones().into_iter();
    let zones = missing_zones.map(|zone| Concern {
        nodes: String::new(),
        message: format!(
            "The server no longer knows the time zone {zone}, so its cuts do not follow daylight \
             time."
        ),
        fix: "Install tzdata on the server, and restart gpupowerd.".to_owned(),
        is_fault: true,
    });
    let with_gpus = cluster.nodes.iter().filter(|node| !node.gpus.is_empty());
    let reporting = with_gpus.map(|node| &node.name);
    let (slurm, bare) = (site.slurm_nodes(), &notes.without_base_load);
    refused
        .chain(zones)
        .chain(concerns(site.topology(), slurm, reporting, bare))
        .collect()
}

/// Each node's load by measurement. It is infinite where there is none, which carries up to its domains.
pub(super) fn node_draws(cluster: &Cluster, now: Timestamp) -> Vec<f64> {
    node_draws_or(f64::INFINITY, cluster, now)
}

/// The same, with `unknown` for each silent node and each GPU that tells no draw.
pub(super) fn node_draws_or(unknown: f64, cluster: &Cluster, now: Timestamp) -> Vec<f64> {
    let mut draws = cluster.site.topology().base_loads();
    for node in cluster.nodes.iter() {
        let Some(id) = node.topology_id else { continue };
        let draw = &mut draws[id.index()];
        if node.absent {
            *draw = 0.0;
        } else if cluster.agent_is_alive(node, now) {
            let gpus = node.gpus.iter();
            *draw += gpus.map(|gpu| gpu.draw().unwrap_or(unknown)).sum::<f64>();
        } else {
            *draw = unknown;
        }
    }
    draws
}

pub fn default_floor(cluster: &Cluster, gpu: GpuRef) -> Watts {
    let GpuEntry { info, state, .. } = gpu.entry;
    let Some(bounds) = info.bounds(state.site_limit()) else {
        return gpu.gate.charge;
    };
    let bundle = cluster.policy.default_bundle();
    let range = bundle.power_range(&info.model, bounds, None);
    range.floor.min(bounds.ceiling)
}

pub(super) fn finite(watts: f64) -> Option<f64> {
    if watts.is_finite() { Some(watts) } else { None }
}
