//! The floors and targets that a job would get on each node, for Slurm to look up at submission.

use std::collections::BTreeMap;

use libpower::effective::EffectiveRequest;
use libpower::gpu::Bounds;
use libpower::job::Job;
use libpower::policy::Policy;
use libpower::pool::DEFAULT_POOL;
use libpower::profile::{ProfileId, ProfileSet};
use libpower::request::Request;
use libpower::rules::{JobPolicy, Rules};
use libpower::topology::round_up;
use libpower::units::{Amount, Watts};
use serde::Serialize;

use crate::Ledger;
use crate::cluster::Cluster;
use crate::plan::Offer;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prices {
    /// Only the nodes on which jobs wait for power.
    pub nodes: BTreeMap<String, NodePrices>,
    pub cards: Vec<Card>,
    /// The accounts whose jobs do not run in the default pool.
    pub pools_of_accounts: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodePrices {
    /// For each of its GPUs, the position in [`Prices::cards`].
    pub cards: Vec<usize>,
    /// The load that it adds when Slurm powers it up.
    pub wake: Watts,
}

/// GPUs of one model with the same bounds.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Card {
    pub model: String,
    minimum: Watts,
    /// What 100% means.
    full: Watts,
    pools: BTreeMap<String, PoolPrices>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct PoolPrices {
    /// A cap is moved into this range.
    least: Watts,
    most: Watts,
    /// For a job with no profile, with `max-q`, with `max-p`, and with only other profiles.
    plain: Levels,
    max_q: Levels,
    max_p: Levels,
    other: Levels,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct Levels {
    /// It may lie above the target, since a cap can raise that.
    floor: Watts,
    target: Watts,
}

pub(super) fn prices(ledger: &Ledger, offer: &Offer) -> Prices {
    let cluster = &ledger.cluster;
    let mut prices = Prices {
        pools_of_accounts: pools_of_accounts(cluster),
        ..Prices::default()
    };
    let mut seen: Vec<(&str, Bounds)> = Vec::new();
    for node in cluster.nodes.iter().filter(|node| offer.is_rationed(node)) {
        let mut of_node = NodePrices::default();
        let mut minimums = 0.0;
        for gpu in &node.gpus {
            let Some(bounds) = cluster.bounds_of(node, gpu) else {
                continue;
            };
            let key = (gpu.info.model.as_str(), bounds);
            let at = seen.iter().position(|it| *it == key).unwrap_or(seen.len());
            if at == seen.len() {
                seen.push(key);
                prices.cards.push(card(cluster, key.0, bounds));
            }
            of_node.cards.push(at);
            minimums += bounds.range.min.as_f64();
        }
        if node.absent
            && let Some(id) = node.topology_id
        {
            let base = cluster.site.topology().nodes()[id.index()].base_w;
            of_node.wake = Watts(round_up(base + minimums) as u32);
        }
        prices.nodes.insert(node.name.clone(), of_node);
    }
    prices
}

fn pools_of_accounts(cluster: &Cluster) -> BTreeMap<String, String> {
    let pools = cluster.site.pools();
    let mut found = BTreeMap::new();
    for account in pools.account_tree.keys().chain(pools.defaults().keys()) {
        let job = Job {
            account: Some(account.clone()),
            ..Job::default()
        };
        let pool = pools.name_for(&job, true);
        if pool != DEFAULT_POOL {
            found.insert(account.clone(), pool.to_owned());
        }
    }
    found
}

fn card(cluster: &Cluster, model: &str, bounds: Bounds) -> Card {
    let gpu = PricedGpu {
        policy: &cluster.policy,
        model,
        bounds,
    };
    let pools = cluster.site.pools().iter();
    let pools = pools.map(|(name, pool)| (name.clone(), gpu.under(&pool.rules)));
    Card {
        model: model.to_owned(),
        minimum: bounds.range.min,
        full: bounds.full,
        pools: pools.collect(),
    }
}

struct PricedGpu<'a> {
    policy: &'a Policy,
    model: &'a str,
    bounds: Bounds,
}

impl PricedGpu<'_> {
    fn under(&self, rules: &Rules) -> PoolPrices {
        let job_policy = JobPolicy {
            rules: rules.clone(),
            ..JobPolicy::default()
        };
        let plain = EffectiveRequest::of_job(Request::NONE, &job_policy);
        PoolPrices {
            least: self.capped(plain, Some(Watts(0))).target,
            most: self.capped(plain, Some(Watts(u32::MAX))).target,
            plain: self.levels(plain, plain.request.profiles),
            max_q: self.levels(plain, ProfileSet::from_iter([ProfileId::MAX_Q])),
            max_p: self.levels(plain, ProfileSet::from_iter([ProfileId::MAX_P])),
            other: self.levels(plain, ProfileSet::default()),
        }
    }

    fn levels(&self, mut effective: EffectiveRequest, profiles: ProfileSet) -> Levels {
        effective.request.profiles = profiles;
        Levels {
            floor: self.capped(effective, Some(Watts(u32::MAX))).floor,
            target: self.capped(effective, None).target,
        }
    }

    fn capped(&self, mut effective: EffectiveRequest, cap: Option<Watts>) -> Levels {
        effective.request.cap = cap.map(Amount::Watts);
        let range = self.policy.power_range(effective, self.model, self.bounds);
        Levels {
            floor: range.floor,
            target: range.target.min(self.bounds.ceiling),
        }
    }
}
