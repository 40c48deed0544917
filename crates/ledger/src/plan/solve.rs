//! Turns the demands into a problem for `libpower::fit`, and solves it. Nothing here changes the ledger.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use libpower::fit::{Demand, Fit, fit, ration_floors};
use libpower::pool::PoolId;
use libpower::protocol::sync::Mode;
use libpower::run::GroupId;
use libpower::topology::{DomainId, Excess, NodeId, Pooled, Topology};
use libpower::units::Watts;

use super::demand::{GpuDemand, Tier};
use super::{GpuPlan, PlannedLimit};
use crate::cluster::Cluster;
use crate::gate::{Gate, GateGpu};
use crate::loads::{loads_with_full_nodes, node_loads};
use crate::node_index::{GpuSlot, NodeIndex, PerNode};
use crate::nodes::{GpuEntry, NodeEntry};
use crate::reason::{Limiter, Reason};

/// What a trial takes to be otherwise than it is. The default changes nothing.
#[derive(Default)]
pub struct Overlay {
    /// By node, the plans of its GPUs with other demands.
    pub gpus: BTreeMap<NodeIndex, Vec<GpuPlan>>,
    /// Those nodes count as awake, because a job's Prolog is about to speak for them.
    pub wakes_nodes: bool,
    pub limits: Option<Vec<f64>>,
    /// These count at their maximum, as do those for whose maintenance room is being made.
    pub full: BTreeSet<NodeIndex>,
}

/// One GPU's part of the answer.
#[derive(Clone, Copy, Debug)]
pub struct FittedGpu {
    pub slot: GpuSlot,
    pub planned: PlannedLimit,
}

#[derive(Debug, Default)]
pub struct Solution {
    pub gpus: Vec<FittedGpu>,
    /// What each of `gpus` asked for.
    pub demands: Vec<Demand>,
    pub constraints: Constraints,
    /// Where the floors do not fit.
    pub overloaded: Vec<Excess>,
}

/// The topology and the pools as one set of limits.
#[derive(Debug, Default)]
pub struct Constraints {
    topology: Topology,
    /// The domains' limits, then the pools'.
    limits: Vec<f64>,
    pools: Vec<PoolId>,
    fixed_loads: Vec<f64>,
}

impl Constraints {
    pub fn fit(&self, demands: &[Demand]) -> Fit {
        fit(&self.topology, &self.limits, &self.fixed_loads, demands)
    }

    pub fn limiter(&self, domain: DomainId) -> Limiter {
        let domain_count = self.limits.len() - self.pools.len();
        match domain.index().checked_sub(domain_count) {
            Some(pool) => Limiter::Pool(self.pools[pool]),
            None => Limiter::Domain(domain),
        }
    }
}

/// The GPUs that rise together: one tier of one group, or all idle GPUs.
struct Cohort {
    key: Option<(GroupId, Tier)>,
    rank: u64,
    /// Decides who has their floor when not all can: the more important, and among equals those that have had it.
    floor_rank: u64,
}

/// The GPUs that can move, as the fit wants them.
struct FitInput {
    cohorts: Vec<Cohort>,
    cohort_numbers: HashMap<(GroupId, Tier), usize>,
    /// Until the fit has run, each planned limit is the most that its GPU may get.
    gpus: Vec<FittedGpu>,
    demands: Vec<Demand>,
    minimums: Vec<Watts>,
}

struct MovableGpu<'a> {
    slot: GpuSlot,
    entry: &'a GpuEntry,
    plan: &'a GpuPlan,
    gated: &'a GateGpu,
}

pub struct Solver<'a> {
    pub cluster: &'a Cluster,
    pub gate: &'a Gate,
    pub plans: &'a PerNode<Vec<GpuPlan>>,
    pub overlay: Overlay,
}

impl Solver<'_> {
    pub fn plans_on(&self, node: NodeIndex) -> &[GpuPlan] {
        self.overlay.gpus.get(&node).unwrap_or(&self.plans[node])
    }

    pub fn plan_of(&self, GpuSlot(node, at): GpuSlot) -> &GpuPlan {
        &self.plans_on(node)[at]
    }

    pub fn limits(&self) -> &[f64] {
        let real = self.cluster.site.limits();
        self.overlay.limits.as_deref().unwrap_or(real)
    }

    /// Fits the GPUs of the nodes in these modes. All others are fixed load.
    pub fn solve(&self, modes: &[Mode]) -> Solution {
        let site = &self.cluster.site;
        let unknown = node_loads(self.cluster, |_| Watts(0)).unknown;
        let blocked = site.limited_domains_above(&unknown, self.limits());
        let (pools, budgets): (Vec<PoolId>, Vec<Watts>) =
            self.cluster.pool_budgets().into_iter().unzip();
        let pool_numbers: HashMap<PoolId, usize> = pools.iter().copied().zip(0..).collect();
        let mut pool_limits: Vec<f64> = budgets.into_iter().map(Watts::as_f64).collect();
        let mut pooled = Pooled::new(site.topology(), pools.len());
        let mut input = FitInput::with_capacity(self.plans.iter().map(Vec::len).sum());
        // A large site's GPUs do not fit in the processor's cache, so each is looked at only once.
        let mut fixed_charges = vec![Vec::new(); self.cluster.nodes.iter().count()];
        for node in self.cluster.nodes.iter() {
            let is_blocked = site.lies_under(node.topology_id, &blocked);
            let can_move = self.can_move(node, modes);
            let parts = self
                .plans_on(node.index)
                .iter()
                .zip(self.gate.on(node.index));
            for ((slot, entry), (plan, gated)) in node.slots().zip(parts) {
                let pool = plan
                    .pool()
                    .and_then(|pool| pool_numbers.get(&pool).copied());
                if !can_move || is_stuck(entry, gated) {
                    let charges = &mut fixed_charges[node.index.0];
                    charges.resize(node.gpus.len(), Watts(0));
                    charges[slot.1] = gated.charge;
                    if let Some(pool) = pool {
                        pool_limits[pool] -= gated.charge.as_f64();
                    }
                    continue;
                }
                let fit_node = match (pool, node.topology_id) {
                    (Some(pool), id) => pooled.node(id, pool),
                    (None, Some(id)) => id,
                    (None, None) => continue,
                };
                let gpu = MovableGpu {
                    slot,
                    entry,
                    plan,
                    gated,
                };
                input.add_gpu(self.cluster, gpu, fit_node, is_blocked);
            }
        }
        let full = &self.cluster.maintenance.making_room() | &self.overlay.full;
        let mut fixed = loads_with_full_nodes(self.cluster, &full, |GpuSlot(node, at)| {
            fixed_charges[node.0].get(at).copied().unwrap_or_default()
        });
        let (topology, node_count) = pooled.finish();
        fixed.watts.resize(node_count, 0.0);
        input.solve(Constraints {
            topology,
            limits: [self.limits(), &pool_limits].concat(),
            pools,
            fixed_loads: fixed.watts,
        })
    }

    /// The charge of a GPU that the fit cannot move.
    pub fn fixed_load(&self, slot: GpuSlot, modes: &[Mode]) -> Option<Watts> {
        let gated = self.gate.of(slot);
        let can_move = self.can_move(&self.cluster.nodes[slot.0], modes)
            && !is_stuck(&self.cluster.nodes[slot], gated);
        if can_move { None } else { Some(gated.charge) }
    }

    fn can_move(&self, node: &NodeEntry, modes: &[Mode]) -> bool {
        (!node.is_silent()
            || self.overlay.wakes_nodes && self.overlay.gpus.contains_key(&node.index))
            && !node.absent
            && !self.overlay.full.contains(&node.index)
            && !self.cluster.maintenance.is_making_room(node.index)
            && modes.contains(&self.cluster.mode_of(node))
    }
}

fn is_stuck(gpu: &GpuEntry, gated: &GateGpu) -> bool {
    gpu.info.range.is_none() || gpu.state.reading.is_none() || gated.is_overdue
}

impl FitInput {
    const IDLE: usize = 0;

    fn with_capacity(gpus: usize) -> FitInput {
        FitInput {
            cohorts: vec![Cohort {
                key: None,
                rank: u64::MAX,
                floor_rank: u64::MAX,
            }],
            cohort_numbers: HashMap::new(),
            gpus: Vec::with_capacity(gpus),
            demands: Vec::with_capacity(gpus),
            minimums: Vec::with_capacity(gpus),
        }
    }

    fn add_gpu(&mut self, cluster: &Cluster, gpu: MovableGpu, fit_node: NodeId, is_blocked: bool) {
        let MovableGpu {
            slot,
            entry,
            plan,
            gated,
        } = gpu;
        let Some(range) = entry.info.range else {
            return;
        };
        let (cohort, floor, target) = match &plan.demand {
            Some(it) => (self.cohort_of(it, cluster), it.floor, it.target),
            // What idle GPUs get beyond their minimum is settled after the fit.
            None => (FitInput::IDLE, range.min, range.min),
        };
        // Nobody should be lowered for a GPU that may not rise.
        let most = if is_blocked {
            range.clamp(gated.level(entry)).min(target)
        } else {
            target
        };
        let mut demand = Demand {
            node: fit_node,
            group: cohort as u32,
            rank: self.cohorts[cohort].rank,
            floor: floor.min(most),
            target: most,
        };
        // A yielding GPU keeps what it has at its own priority, and grows only into what is left at the end.
        if self.is_yielding(&demand) {
            let has = plan
                .fitted
                .map_or(gated.level(entry), |planned| planned.watts);
            demand.target = has.max(floor).min(most);
        }
        let reason = if most < target {
            Reason::Blocked
        } else {
            Reason::Satisfied
        };
        let planned = PlannedLimit {
            watts: most,
            reason,
        };
        self.gpus.push(FittedGpu { slot, planned });
        self.demands.push(demand);
        self.minimums.push(range.min);
    }

    fn cohort_of(&mut self, demand: &GpuDemand, cluster: &Cluster) -> usize {
        let key = (demand.group, demand.tier);
        // Neighbours mostly share a group, which spares the look-up.
        if let Some(previous) = self.demands.last()
            && self.cohorts[previous.group as usize].key == Some(key)
        {
            return previous.group as usize;
        }
        *self.cohort_numbers.entry(key).or_insert_with(|| {
            let priority = u64::from(demand.priority.0);
            let is_admitted = cluster.is_admitted(demand.group) == Some(true);
            self.cohorts.push(Cohort {
                key: Some(key),
                rank: 2 * priority + u64::from(demand.tier != Tier::Pinned),
                floor_rank: 2 * priority + u64::from(!is_admitted),
            });
            self.cohorts.len() - 1
        })
    }

    fn is_yielding(&self, demand: &Demand) -> bool {
        let cohort = &self.cohorts[demand.group as usize];
        matches!(cohort.key, Some((_, Tier::Yielding)))
    }

    fn solve(mut self, constraints: Constraints) -> Solution {
        let mut answer = constraints.fit(&self.demands);
        let overloaded = std::mem::take(&mut answer.overloaded);
        if !overloaded.is_empty() {
            answer = self.fit_with_rationed_floors(&constraints);
        }
        if self.demands.iter().any(|demand| self.is_yielding(demand)) {
            self.grow_yielding(&mut answer, &constraints);
        }
        for (at, gpu) in self.gpus.iter_mut().enumerate() {
            gpu.planned.watts = answer.caps[at];
            if let (Reason::Satisfied, Some(domain)) = (gpu.planned.reason, answer.limited_by[at]) {
                gpu.planned.reason = Reason::Throttled(constraints.limiter(domain));
            }
            self.demands[at].target = self.demands[at].target.max(gpu.planned.watts);
        }
        Solution {
            gpus: self.gpus,
            demands: self.demands,
            constraints,
            overloaded,
        }
    }

    fn fit_with_rationed_floors(&mut self, constraints: &Constraints) -> Fit {
        let mut demands = self.demands.clone();
        let starved_by = ration_floors(
            &mut demands,
            |at, demand| {
                (
                    self.minimums[at],
                    self.cohorts[demand.group as usize].floor_rank,
                )
            },
            |demands| constraints.fit(demands),
        );
        for (gpu, domain) in self.gpus.iter_mut().zip(starved_by) {
            if let Some(domain) = domain {
                gpu.planned.reason = Reason::Starved(constraints.limiter(domain));
            }
        }
        constraints.fit(&demands)
    }

    /// Lets the yielding GPUs grow into what the answer has left.
    fn grow_yielding(&self, answer: &mut Fit, constraints: &Constraints) {
        let mut demands = Vec::with_capacity(self.demands.len());
        for ((demand, gpu), planned) in self.demands.iter().zip(&self.gpus).zip(&answer.caps) {
            let target = if self.is_yielding(demand) {
                gpu.planned.watts
            } else {
                *planned
            };
            demands.push(Demand {
                floor: *planned,
                target,
                ..*demand
            });
        }
        let grown = constraints.fit(&demands);
        for (at, demand) in demands.iter().enumerate() {
            if self.is_yielding(demand) {
                answer.caps[at] = grown.caps[at];
                answer.limited_by[at] = grown.limited_by[at];
            }
        }
    }
}
