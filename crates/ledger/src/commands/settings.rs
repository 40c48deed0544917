//! `gpupower set` and `gpupower pool`: new options for a running job, standing settings, and pools.

use std::collections::BTreeSet;

use libpower::hostlist::fold;
use libpower::job::JobName;
use libpower::pool::PoolChange;
use libpower::protocol::entity::Entity;
use libpower::protocol::settings::SettingsChange;
use libpower::request::Request;

use crate::cluster::Cluster;
use crate::nodes::Nodes;
use crate::operations::{Awaited, PendingOperation};
use crate::site::pool_with_new_budget;
use crate::{Refusal, Result};

/// The rules of the job's pool hold whatever it is set to.
pub fn set_job(
    cluster: &mut Cluster,
    name: JobName,
    change: Option<SettingsChange>,
    owner: Option<u32>,
) -> Result<PendingOperation> {
    let job = cluster.jobs.running(name)?;
    let mut run = job.run.clone();
    if owner.is_some_and(|uid| uid != run.job.uid) {
        refuse!("permission denied: job {name} belongs to another user");
    }
    let allocations = cluster.jobs.allocations_of(run.id);
    if allocations.flat_map(|it| &it.gpus).all(|gpu| gpu.shared) {
        refuse!("job {name} holds no whole GPU, and a shared one takes no job's settings");
    }
    let policy = &mut run.job_policy;
    policy.replacement =
        change.map(|change| change.apply(policy.replacement.unwrap_or(run.request)));
    let request = policy.replacement.unwrap_or(run.request);
    if let Some(why) = policy.rules.forbids(request.profiles) {
        refuse!("pool {} {why}", run.pool.unwrap_or_default());
    }
    run.bundle = cluster.bundle_name_of(&run);

    let mut pending = PendingOperation::new("set", format!("set job {name} to {request}"));
    for node in &job.nodes {
        let gpus = cluster
            .jobs
            .on(*node)
            .of_run(run.id)
            .flat_map(|it| &it.gpus);
        let gpus = Some(gpus.map(|gpu| gpu.index).collect());
        pending.awaited.push(Awaited { node: *node, gpus });
    }
    cluster.jobs.update_run(run);
    Ok(pending)
}

pub fn set_nodes(
    nodes: &mut Nodes,
    names: &[String],
    change: Option<SettingsChange>,
) -> Result<PendingOperation> {
    let mut chosen = Vec::new();
    for name in names {
        for Entity { node, gpus } in Entity::parse_list(name).map_err(Refusal::of)? {
            let node = nodes.known(&node)?;
            if let Some(index) = node.first_missing(&gpus) {
                return Err(node.no_such_gpu(index));
            }
            chosen.push(Awaited {
                node: node.index,
                gpus,
            });
        }
    }
    let (mut subjects, whole): (Vec<String>, Vec<String>) =
        names.iter().cloned().partition(|name| name.contains(':'));
    if !whole.is_empty() {
        subjects.insert(0, fold(whole));
    }
    let subjects = subjects.join(",");
    let message = match &change {
        Some(change) => format!("set {subjects} to {}", change.clone().apply(Request::NONE)),
        None => format!("dropped the standing setting of {subjects}"),
    };
    for Awaited { node, gpus } in &chosen {
        nodes.change_presets(*node, gpus.as_ref(), change.as_ref());
    }
    Ok(PendingOperation {
        awaited: chosen,
        ..PendingOperation::new("set", message)
    })
}

pub fn change_pools(cluster: &mut Cluster, change: PoolChange) -> Result<PendingOperation> {
    if let PoolChange::Delete { pool } = &change
        && let Some(job) = cluster.jobs.in_pool(pool).next()
    {
        refuse!(
            "job {} is running in pool {pool}; wait for the pool's jobs, or cancel them",
            job.run.job.id
        );
    }
    let mut nodes = BTreeSet::new();
    if let Some(pool) = pool_with_new_budget(&change) {
        nodes.extend(cluster.jobs.in_pool(pool).flat_map(|job| job.nodes.clone()));
    }
    let done = cluster.site.change_pools(change, &cluster.policy)?;
    let awaited = nodes.into_iter().map(Awaited::node).collect();
    Ok(PendingOperation {
        awaited,
        ..PendingOperation::new("pool", done)
    })
}
