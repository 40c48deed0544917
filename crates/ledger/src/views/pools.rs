//! Pools, with their bindings and their use.

use libpower::hostlist::fold;
use libpower::pool::{DEFAULT_POOL, Defaults, Pool};
use libpower::profile::ProfileSet;
use libpower::protocol::settings::PoolView;

use crate::{Ledger, Refusal};

impl Ledger {
    /// One pool, or all.
    pub fn pool_views(&self, only: Option<&str>) -> Result<Vec<PoolView>, Refusal> {
        only.map(|name| self.pools().named(name))
            .transpose()
            .map_err(|error| Refusal(error.0))?;
        let chosen = self
            .pools()
            .iter()
            .filter(|(name, _)| only.is_none_or(|only| only == *name));
        Ok(chosen
            .map(|(name, pool)| self.pool_view(name, pool))
            .collect())
    }

    fn pool_view(&self, name: &str, pool: &Pool) -> PoolView {
        let default_of = |kind: fn(&Defaults) -> &Option<String>| {
            let accounts = self
                .pools()
                .defaults()
                .iter()
                .filter(|(_, defaults)| kind(defaults).as_deref() == Some(name));
            accounts.map(|(account, _)| account.clone()).collect()
        };
        let mut limits = std::collections::HashMap::new();
        for allocation in self
            .groups_in_pool(name)
            .flat_map(|job| self.open_allocations_of(job.run.id))
        {
            let gpus = self
                .node_named(&allocation.node)
                .into_iter()
                .flat_map(|node| &node.gpus);
            limits.extend(
                gpus.filter(|gpu| allocation.gpu(&gpu.info.uuid).is_some())
                    .map(|gpu| (&gpu.info.uuid, gpu.configured().unwrap_or(gpu.charge))),
            );
        }
        PoolView {
            name: name.to_owned(),
            is_cluster_default: name == DEFAULT_POOL,
            budget_w: pool.budget,
            limit_w: limits.into_values().sum(),
            running_jobs: self.groups_in_pool(name).count(),
            nodes: pool.nodes.as_ref().map(fold),
            priority: pool.priority,
            default_bundle: pool.rules.default_bundle.clone(),
            default_profiles: pool.rules.default_profiles.names(),
            allowed_profiles: pool.rules.allowed_profiles.map(ProfileSet::names),
            min_cap: pool.rules.min_cap,
            max_cap: pool.rules.max_cap,
            accounts: pool.accounts.iter().cloned().collect(),
            compute_default_of: default_of(|defaults| &defaults.compute),
            aux_default_of: default_of(|defaults| &defaults.aux),
        }
    }
}
