//! What a node is told to do.

use libpower::profile::ProfileSet;
use libpower::protocol::sync::{DesiredState, Grant};
use libpower::request::Request;
use libpower::units::{JobId, Watts};

use crate::Ledger;
use crate::cluster::Cluster;
use crate::gpu_ref::{GpuRef, gpus_of};
use crate::nodes::GpuEntry;

/// Hand this out only once the effects so far are stored.
pub fn desired_state(ledger: &Ledger, name: &str) -> DesiredState {
    let cluster = &ledger.cluster;
    let Some(node) = cluster.nodes.named(name) else {
        return DesiredState::default();
    };
    let jobs = cluster.jobs.on(node.index);
    let policies = cluster.jobs.policies_on(node.index);
    DesiredState {
        generation: ledger.gate.generation(node.index),
        mode: cluster.mode_of(node),
        budgeted: node.topology_id.is_some(),
        is_beneath_excess: ledger.gate.is_beneath_excess(node.index),
        has_inventory: node.driver.is_some(),
        grants: gpus_of(ledger, node)
            .filter_map(|gpu| grant_for(cluster, gpu))
            .collect(),
        released: jobs.released.clone(),
        missed: jobs.missed.clone(),
        job_policies: policies
            .map(|(id, policy)| (id.clone(), policy.clone()))
            .collect(),
        preset: node.preset,
        gpu_presets: node.gpu_presets.clone(),
        mig: ledger.partitioning.desired(node),
        unknown_jobs: jobs
            .unknown
            .iter()
            .map(|job| (*job, request_of(cluster, *job)))
            .collect(),
        found: node.gpus.iter().filter_map(lost_settings).collect(),
        is_drained: node.is_drained,
        in_maintenance: cluster.maintenance.is_handed_over(node.index),
        policy: Some(cluster.policy.as_sent()),
        base_load: cluster.base_load_of(node),
        wanted_totals: jobs.wanted_totals.clone(),
        clock_settings: ledger.savings.settings_on(cluster, node.index),
    }
}

fn grant_for(cluster: &Cluster, gpu: GpuRef) -> Option<Grant> {
    if gpu.gate.grant.is_none() && !gpu.is_observed() {
        return None;
    }
    let limit = gpu.level();
    let idle_limit = if gpu.admin_group().is_some() {
        Some(limit)
    } else if gpu.node.topology_id.is_some() {
        cluster.idle_limit(gpu.node, gpu.entry)
    } else {
        None
    };

    Some(Grant {
        uuid: gpu.entry.info.uuid.clone(),
        allocations: gpu.allocations().map(|it| it.id.clone()).collect(),
        limit,
        idle_limit,
        is_for_admin_group: gpu.admin_group().is_some(),
        profiles: gpu.group_profiles().unwrap_or_default(),
        cause: gpu.cause(),
    })
}

/// A job's options, if PrologSlurmctld has told them.
fn request_of(cluster: &Cluster, job: JobId) -> Request {
    let mut runs = cluster.jobs.runs_of(job);
    let live = runs.find(|run| run.ending_since.is_none());
    live.map_or(Request::NONE, |live| live.run.request)
}

/// What a GPU was found with, if its node has lost the record of that.
fn lost_settings(gpu: &GpuEntry) -> Option<(String, Watts, ProfileSet)> {
    if !gpu.is_found_lost {
        return None;
    }
    Some((
        gpu.info.uuid.clone(),
        gpu.state.found_limit?,
        gpu.state.found_profiles.unwrap_or_default(),
    ))
}
