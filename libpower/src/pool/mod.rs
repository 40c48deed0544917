//! Power pools: named allowances, bound to Slurm accounts.

mod changes;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::hostlist::fold;
use crate::job::Job;
use crate::request::Request;
use crate::rules::Rules;
use crate::text::quote;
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

/// Each Slurm account's parent.
pub type AccountTree = BTreeMap<String, String>;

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

    /// An account and those above it, nearest first.
    fn lineage(&self, account: Option<&str>) -> impl Iterator<Item = String> {
        let parent = |account: &String| self.account_tree.get(account).cloned();
        std::iter::successors(account.map(str::to_lowercase), parent)
            .take(self.account_tree.len() + 1)
    }

    pub fn is_open_to(&self, pool: &Pool, account: Option<&str>) -> bool {
        pool.accounts.is_empty()
            || self
                .lineage(account)
                .any(|account| pool.accounts.contains(&account))
    }

    /// The pool that a job names, else its account's default or the nearest one above, else the cluster's.
    pub fn name_for<'a>(&'a self, job: &'a Job, has_gpus: bool) -> &'a str {
        let default_of = |account: String| {
            self.defaults.get(&account).and_then(|defaults| {
                if has_gpus {
                    &defaults.compute
                } else {
                    &defaults.aux
                }
                .as_deref()
            })
        };
        job.pool
            .as_deref()
            .or_else(|| self.lineage(job.account.as_deref()).find_map(default_of))
            .unwrap_or(DEFAULT_POOL)
    }

    /// The job's pool, or why it may not run there.
    pub fn place<'a>(
        &'a self,
        job: &'a Job,
        request: &Request,
        nodes: &[String],
        has_gpus: bool,
    ) -> Result<(&'a str, &'a Pool), PoolError> {
        let (name, account) = (self.name_for(job, has_gpus), job.account.as_deref());
        let who = account.map_or("a job without an account".to_owned(), |account| {
            format!("account {}", quote(account))
        });
        let choices = || {
            let open = self
                .pools
                .iter()
                .filter(|(_, pool)| self.is_open_to(pool, account));
            format!(
                "{who} may use: {}",
                open.map(|(name, _)| name.as_str())
                    .collect::<Vec<_>>()
                    .join(", ")
            )
        };
        let pool = self
            .pools
            .get(name)
            .ok_or_else(|| PoolError(format!("there is no pool {}; {}", quote(name), choices())))?;
        if !self.is_open_to(pool, account) {
            return Err(PoolError(format!(
                "pool {name} is bound to other accounts; {}",
                choices()
            )));
        }
        if let Some(why) = pool.rules.forbids(request.profiles).filter(|_| has_gpus) {
            return Err(PoolError(format!("pool {name} {why}")));
        }
        if let Some(own) = pool
            .nodes
            .as_ref()
            .filter(|own| has_gpus && nodes.iter().any(|node| !own.contains(node)))
        {
            let outside = fold(nodes.iter().filter(|node| !own.contains(*node)));
            return Err(PoolError(format!(
                "pool {name} has the nodes {}, and the job was given {outside}; choose nodes with \
                 --nodelist or --partition, or another pool ({})",
                fold(own),
                choices()
            )));
        }
        Ok((name, pool))
    }
}
