//! Pools, with their bindings and their use.

use std::collections::HashMap;

use libpower::hostlist::fold;
use libpower::pool::{DEFAULT_POOL, Pool};
use libpower::privacy::Privacy;
use libpower::profile::ProfileSet;
use libpower::protocol::settings::PoolView;
use libpower::units::Watts;

use crate::gpu_ref::gpus_of;
use crate::{Ledger, Refusal, Result};

/// One pool, or all.
pub fn pool_views(ledger: &Ledger, only: Option<&str>, privacy: &Privacy) -> Result<Vec<PoolView>> {
    let pools = ledger.cluster.site.pools();
    if let Some(name) = only {
        pools.named(name).map_err(Refusal::of)?;
    }
    let chosen = pools
        .iter()
        .filter(|(name, _)| only.is_none_or(|only| only == *name));
    let views = chosen.map(|(name, pool)| pool_view(ledger, name, pool, privacy));
    Ok(views.collect())
}

fn pool_view(ledger: &Ledger, name: &str, pool: &Pool, privacy: &Privacy) -> PoolView {
    let jobs = ledger.cluster.jobs.in_pool(name);
    let mut view = PoolView {
        name: name.to_owned(),
        is_cluster_default: name == DEFAULT_POOL,
        budget_w: pool.budget,
        limit_w: limits_in_pool(ledger, name),
        running_jobs: jobs.filter(|job| !privacy.hides(job.run.job.id)).count(),
        nodes: pool.nodes.as_ref().map(fold),
        priority: pool.priority,
        default_bundle: pool.rules.default_bundle.clone(),
        default_profiles: pool.rules.default_profiles.names(),
        allowed_profiles: pool.rules.allowed_profiles.map(ProfileSet::names),
        min_cap: pool.rules.min_cap,
        max_cap: pool.rules.max_cap,
        accounts: pool.accounts.iter().cloned().collect(),
        compute_default_of: Vec::new(),
        aux_default_of: Vec::new(),
    };
    for (account, defaults) in ledger.cluster.site.pools().defaults() {
        if defaults.compute.as_deref() == Some(name) {
            view.compute_default_of.push(account.clone());
        }
        if defaults.aux.as_deref() == Some(name) {
            view.aux_default_of.push(account.clone());
        }
    }
    view
}

/// The sum of the limits of the GPUs that the pool's jobs have. A shared GPU counts once.
fn limits_in_pool(ledger: &Ledger, name: &str) -> Watts {
    let cluster = &ledger.cluster;
    let mut limits = HashMap::new();
    for job in cluster.jobs.in_pool(name) {
        let nodes = job.nodes.iter().map(|node| &cluster.nodes[*node]);
        for gpu in nodes.flat_map(|node| gpus_of(ledger, node)) {
            if gpu.open_allocations().any(|open| open.group == job.run.id) {
                let limit = gpu.entry.configured().unwrap_or(gpu.gate.charge);
                limits.insert(gpu.slot, limit);
            }
        }
    }
    limits.into_values().sum()
}
