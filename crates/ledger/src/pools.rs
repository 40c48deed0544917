//! Pools in the ledger: placing runs in them, their budgets, and admins' changes.

use std::collections::HashMap;

use libpower::effective::EffectiveRequest;
use libpower::pool::{AccountTree, PoolChange, PoolId, Pools};
use libpower::protocol::operation::Operation;
use libpower::run::Run;
use libpower::units::Watts;

use crate::group::Group;
use crate::operations::Made;
use crate::{Actor, Ledger, Refusal};

impl Ledger {
    pub fn pools(&self) -> &Pools {
        &self.site.pools
    }

    pub fn set_account_tree(&mut self, tree: AccountTree) {
        self.unsaved.site |= tree != self.site.pools.account_tree;
        self.site.pools.account_tree = tree;
    }

    /// Puts a new run in its pool, under the pool's present rules. If it may not run, its ruling says why.
    pub(super) fn place_run(&self, run: &mut Run, nodes: &[String], has_gpus: bool) {
        (run.pool, run.job_policy, run.without_gpus) = (None, Default::default(), !has_gpus);
        match self
            .site
            .pools
            .place(&run.job, &run.request, nodes, has_gpus)
        {
            Ok((name, pool)) => {
                run.pool = Some(name.to_owned());
                run.priority = pool.priority.unwrap_or(run.priority);
                run.job_policy.rules = pool.rules.clone();
            }
            Err(error) => run.job_policy.refusal = Some(error.0),
        }
        run.bundle.clone_from(
            &self
                .policy
                .bundle_for(EffectiveRequest::of_job(run.request, &run.job_policy))
                .name,
        );
    }

    /// The run's pool, if that has a budget.
    pub(super) fn budget_of(&self, run: &Run) -> Option<(PoolId, Watts)> {
        let pool = self.site.pools.get(run.pool.as_ref()?)?;
        Some((pool.id, pool.budget.filter(|_| !self.policy.under_dps)?))
    }

    pub(super) fn pool_budgets(&self) -> impl Iterator<Item = (PoolId, Watts)> {
        self.site
            .pools
            .iter()
            .filter(|_| !self.policy.under_dps)
            .filter_map(|(_, pool)| Some((pool.id, pool.budget?)))
    }

    /// What is left of each budget beside its GPUs' charges. It is negative where a pool is over.
    pub(super) fn pool_headroom(&self) -> HashMap<PoolId, i64> {
        let mut headroom: HashMap<PoolId, i64> = self
            .pool_budgets()
            .map(|(id, budget)| (id, budget.0.into()))
            .collect();
        if !headroom.is_empty() {
            for gpu in self.nodes.iter().flat_map(|node| &node.gpus) {
                if let Some(left) = gpu
                    .live
                    .claim
                    .and_then(|claim| headroom.get_mut(&claim.pool?))
                {
                    *left -= i64::from(gpu.charge.0);
                }
            }
        }
        headroom
    }

    /// The groups of the pool's running jobs.
    pub(super) fn groups_in_pool<'a>(
        &'a self,
        pool: &'a str,
    ) -> impl Iterator<Item = &'a crate::group::JobGroup> {
        self.groups
            .values()
            .filter_map(Group::job)
            .filter(move |job| job.run.pool.as_deref() == Some(pool) && !job.nodes.is_empty())
    }

    /// Running jobs keep the rules that they started under. Only a new budget reaches them.
    pub fn change_pools(&mut self, change: PoolChange, actor: Actor) -> Result<Operation, Refusal> {
        let mut nodes = std::collections::BTreeSet::new();
        match &change {
            PoolChange::Delete { pool } => {
                if let Some(job) = self.groups_in_pool(pool).next() {
                    return Err(Refusal(format!(
                        "job {} is running in pool {pool}; wait for the pool's jobs, or cancel \
                         them",
                        job.run.job.id
                    )));
                }
            }
            PoolChange::Update { pool, settings } if settings.budget != Default::default() => {
                nodes.extend(self.groups_in_pool(pool).flat_map(|job| job.nodes.clone()));
            }
            _ => {}
        }
        let done = self
            .site
            .pools
            .change(change, &self.policy)
            .map_err(|error| Refusal(error.0))?;
        self.unsaved.site = true;
        self.log(actor, done.clone());
        let mut made = Made::new("pool", done);
        for node in nodes {
            let place = self.enrol(&node);
            self.refresh_claims(place, actor.now);
            made.nodes.push((place, Default::default()));
        }
        Ok(self.track(made, actor.now))
    }
}
