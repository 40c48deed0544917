//! Power pools: named allowances, bound to Slurm accounts.

mod changes;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::accounts::{AccountTree, lineage};
use crate::hostlist::fold;
use crate::job::Job;
use crate::request::Request;
use crate::rules::Rules;
use crate::text::{join, quote};
use crate::units::{Priority, Watts};

pub use changes::{BindingChange, Edit, PoolChange, PoolUpdate};

/// The cluster's default pool. It always exists, and is open to all.
pub const DEFAULT_POOL: &str = "default";

/// Stays with a pool for its life, and is never used again.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct PoolId(u32);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub id: PoolId,
    /// Bounds the sum of its jobs' GPU limits.
    pub budget: Option<Watts>,
    /// Absent means all.
    pub nodes: Option<BTreeSet<String>>,
    /// Replaces the priority that the config gives a job.
    pub priority: Option<Priority>,
    pub rules: Rules,
    /// With none, the pool is open to all.
    pub accounts: BTreeSet<String>,
}

/// An account's pools for jobs with GPUs and without.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Defaults {
    pub compute: Option<String>,
    pub aux: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct PoolError(pub String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pools {
    pools: BTreeMap<String, Pool>,
    defaults: BTreeMap<String, Defaults>,
    /// Empty without slurmdbd.
    pub account_tree: AccountTree,
    last_id: PoolId,
}

impl Default for Pools {
    fn default() -> Pools {
        let pools = BTreeMap::from([(DEFAULT_POOL.to_owned(), Pool::default())]);
        Pools {
            pools,
            defaults: BTreeMap::new(),
            account_tree: AccountTree::new(),
            last_id: PoolId(0),
        }
    }
}

impl Pools {
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Pool)> {
        self.pools.iter()
    }

    pub fn get(&self, name: &str) -> Option<&Pool> {
        self.pools.get(name)
    }

    pub fn defaults(&self) -> &BTreeMap<String, Defaults> {
        &self.defaults
    }

    /// Whether it matters which account a job has.
    pub fn depend_on_accounts(&self) -> bool {
        !self.defaults.is_empty() || self.pools.values().any(|pool| !pool.accounts.is_empty())
    }

    pub fn is_open_to(&self, pool: &Pool, account: Option<&str>) -> bool {
        pool.accounts.is_empty()
            || lineage(&self.account_tree, account).any(|it| pool.accounts.contains(&it))
    }

    /// The pool that a job names, else its account's default or the nearest one above, else the cluster's.
    pub fn name_for<'a>(&'a self, job: &'a Job, has_gpus: bool) -> &'a str {
        if let Some(named) = &job.pool {
            return named;
        }
        let lineage = lineage(&self.account_tree, job.account.as_deref());
        for defaults in lineage.filter_map(|account| self.defaults.get(&account)) {
            let default = if has_gpus {
                &defaults.compute
            } else {
                &defaults.aux
            };
            if let Some(name) = default {
                return name;
            }
        }
        DEFAULT_POOL
    }

    /// Lists the pools that are open to an account, for a refusal.
    fn choices(&self, account: Option<&str>) -> String {
        let open = self.iter().filter(|(_, it)| self.is_open_to(it, account));
        let names = join(open.map(|(name, _)| name), ", ");
        match account {
            Some(account) => format!("account {} may use: {names}", quote(account)),
            None => format!("a job without an account may use: {names}"),
        }
    }

    /// The job's pool, or why it may not run there.
    pub fn place<'a>(
        &'a self,
        job: &'a Job,
        request: &Request,
        nodes: &[String],
        has_gpus: bool,
    ) -> Result<(&'a str, &'a Pool), PoolError> {
        let name = self.name_for(job, has_gpus);
        let account = job.account.as_deref();
        let Some(pool) = self.pools.get(name) else {
            let choices = self.choices(account);
            return refuse(format!("there is no pool {}; {choices}", quote(name)));
        };
        if !self.is_open_to(pool, account) {
            let choices = self.choices(account);
            return refuse(format!("pool {name} is bound to other accounts; {choices}"));
        }
        if has_gpus && let Some(why) = pool.rules.forbids(request.profiles) {
            return refuse(format!("pool {name} {why}"));
        }
        if has_gpus
            && let Some(own) = &pool.nodes
            && nodes.iter().any(|node| !own.contains(node))
        {
            let outside = fold(nodes.iter().filter(|node| !own.contains(*node)));
            return refuse(format!(
                "pool {name} has the nodes {}, and the job was given {outside}; choose nodes with \
                 --nodelist or --partition, or another pool ({})",
                fold(own),
                self.choices(account)
            ));
        }
        Ok((name, pool))
    }
}

fn refuse<T>(message: String) -> Result<T, PoolError> {
    Err(PoolError(message))
}
