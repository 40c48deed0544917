//! Turns the ledger into a fitting problem, and keeps the answer.

use std::collections::{BTreeSet, HashMap};

use libpower::fit::{Demand, Fit, fit, ration_floors};
use libpower::pool::PoolId;
use libpower::protocol::sync::Mode;
use libpower::run::GroupId;
use libpower::topology::{DomainId, Excess, NodeId, Pooled, Topology};
use libpower::units::{Timestamp, Watts};

use crate::Ledger;
use crate::claims::Tier;
use crate::node::{GpuEntry, Limiter, NodeEntry, Standing};

/// Ranks from here on come after every priority.
const LAST: u64 = 1 << 34;

/// One GPU's part in the answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub node: usize,
    pub gpu: usize,
    pub cap: Watts,
    pub standing: Standing,
}

#[derive(Debug, Default)]
pub(super) struct Solution {
    pub shares: Vec<Share>,
    /// Where the floors do not fit.
    pub overloaded: Vec<Excess>,
    pub problem: Problem,
}

/// The topology and the pools as one set of limits, and what each share's GPU asks of them.
#[derive(Debug, Default)]
pub(super) struct Problem {
    constraints: Topology,
    /// The domains' limits, then the pools'.
    limits: Vec<f64>,
    pools: Vec<PoolId>,
    fixed: Vec<f64>,
    pub demands: Vec<Demand>,
}

impl Problem {
    pub fn fit(&self, demands: &[Demand]) -> Fit {
        fit(&self.constraints, &self.limits, &self.fixed, demands)
    }

    pub fn limiter(&self, domain: DomainId) -> Limiter {
        (domain.index() + self.pools.len())
            .checked_sub(self.limits.len())
            .map_or(Limiter::Domain(domain), |pool| {
                Limiter::Pool(self.pools[pool])
            })
    }
}

/// Each node's load, as far as the ledger can vouch for it.
pub(super) struct NodeLoads {
    pub watts: Vec<f64>,
    /// Nodes that have never reported and give no clue to their load.
    pub unknown: Vec<NodeId>,
}

/// The GPUs that rise together.
struct Cohort {
    group: Option<GroupId>,
    tier: Tier,
    rank: u64,
    /// Who keeps their floor when not all can.
    floor_rank: u64,
}

impl Ledger {
    /// Every node's base load, plus `watts_of` each of its GPUs. A node that has never reported counts as full.
    pub(super) fn node_loads(
        &self,
        watts_of: impl Fn(&NodeEntry, &GpuEntry) -> Watts,
    ) -> NodeLoads {
        let topology = self.site.topology.nodes();
        let mut loads = NodeLoads {
            watts: vec![0.0; topology.len()],
            unknown: Vec::new(),
        };
        let placed = || {
            self.nodes
                .iter()
                .filter_map(|node| Some((node, node.live.place?)))
        };
        let mut fullest_of_entry: Option<HashMap<u32, f64>> = None;
        for (node, place) in placed().filter(|(node, _)| !node.absent) {
            let described = &topology[place.index()];
            let load = if node.driver.is_some() {
                Some(described.base_w + node.sum_with_unseen_gpus(|gpu| watts_of(node, gpu)))
            } else {
                described.max_w.or_else(|| {
                    let fullest = fullest_of_entry.get_or_insert_with(|| {
                        let mut fullest = HashMap::new();
                        for (peer, place) in placed().filter(|(peer, _)| peer.driver.is_some()) {
                            let most = fullest.entry(topology[place.index()].entry).or_insert(0.0);
                            *most = peer.sum_with_unseen_gpus(GpuEntry::most).max(*most);
                        }
                        fullest
                    });
                    Some(described.base_w + fullest.get(&described.entry)?)
                })
            };
            loads.watts[place.index()] = load.unwrap_or(described.base_w);
            loads.unknown.extend(load.is_none().then_some(place));
        }
        loads
    }

    /// The limited domains above the given nodes.
    pub(super) fn domains_above(&self, nodes: &[NodeId]) -> BTreeSet<DomainId> {
        let all = nodes
            .iter()
            .flat_map(|node| self.site.topology.ancestors(*node));
        all.filter(|domain| self.limits[domain.index()].is_finite())
            .collect()
    }

    pub(super) fn lies_under(&self, node: NodeId, domains: &BTreeSet<DomainId>) -> bool {
        !domains.is_empty()
            && self
                .site
                .topology
                .ancestors(node)
                .iter()
                .any(|domain| domains.contains(domain))
    }

    fn cohort(&self, group: Option<GroupId>, tier: Tier) -> Cohort {
        let Some(owner) = group.and_then(|id| self.groups.get(&id)) else {
            return Cohort {
                group,
                tier,
                rank: 2 * LAST,
                floor_rank: 2 * LAST,
            };
        };
        let priority = u64::from(owner.priority().0);
        let rank = match tier {
            Tier::Pinned => 2 * priority,
            Tier::Normal | Tier::Yielding => 2 * priority + 1,
        };
        Cohort {
            group,
            tier,
            rank,
            floor_rank: if owner.admitted {
                priority
            } else {
                LAST + priority
            },
        }
    }

    /// Fits the GPUs of nodes in the given modes. All others are fixed load.
    pub(super) fn solve(&self, modes: &[Mode]) -> Solution {
        let can_move = |node: &NodeEntry, gpu: &GpuEntry| {
            let node_listens =
                !node.is_silent() && !node.absent && modes.contains(&self.mode_of(node));
            node_listens
                && gpu.info.range.is_some()
                && gpu.state.reading.is_some()
                && !gpu.live.overdue
        };
        let fixed = self.node_loads(|node, gpu| {
            if can_move(node, gpu) {
                Watts(0)
            } else {
                gpu.charge
            }
        });
        let blocked = self.domains_above(&fixed.unknown);

        let (pools, budgets): (Vec<PoolId>, Vec<Watts>) = self.pool_budgets().unzip();
        let pool_numbers: HashMap<PoolId, usize> = pools.iter().copied().zip(0..).collect();
        let mut pooled = Pooled::new(&self.site.topology, pools.len());
        let mut pool_limits: Vec<f64> = budgets.into_iter().map(Watts::as_f64).collect();

        let mut cohorts = vec![self.cohort(None, Tier::Normal)];
        let mut cohort_numbers = HashMap::new();
        let (mut shares, mut demands, mut minimums) = (Vec::new(), Vec::new(), Vec::new());
        for (place, node) in self.nodes.iter().enumerate() {
            let is_blocked = node
                .live
                .place
                .is_some_and(|node| self.lies_under(node, &blocked));
            for (slot, gpu) in node.gpus.iter().enumerate() {
                let pool = gpu.pool().and_then(|pool| pool_numbers.get(&pool).copied());
                let Some(range) = gpu.info.range.filter(|_| can_move(node, gpu)) else {
                    if let Some(pool) = pool {
                        pool_limits[pool] -= gpu.charge.as_f64();
                    }
                    continue;
                };
                let Some(node_id) = pool
                    .map(|pool| pooled.node(node.live.place, pool))
                    .or(node.live.place)
                else {
                    continue;
                };
                let (cohort, floor, target) = match gpu.live.claim {
                    None => {
                        let idle = self.idle_limit(node, gpu);
                        (0, idle, idle)
                    }
                    Some(claim) => {
                        let is_its = |cohort: &Cohort| {
                            (cohort.group, cohort.tier) == (Some(claim.group), claim.tier)
                        };
                        // Neighbours mostly share a group, which spares the look-up.
                        let previous = demands.last().map(|demand: &Demand| demand.group as usize);
                        let cohort = previous
                            .filter(|previous| is_its(&cohorts[*previous]))
                            .unwrap_or_else(|| {
                                *cohort_numbers
                                    .entry((claim.group, claim.tier))
                                    .or_insert_with(|| {
                                        cohorts.push(self.cohort(Some(claim.group), claim.tier));
                                        cohorts.len() - 1
                                    })
                            });
                        (cohort, claim.floor, claim.target)
                    }
                };
                // Nobody should be lowered for a GPU that may not rise.
                let most = if is_blocked {
                    range.clamp(gpu.level()).min(target)
                } else {
                    target
                };
                // A yielding GPU keeps what it has at its own priority, and grows only into what is left at the end.
                let has = gpu.live.fitted.map_or(gpu.level(), |(cap, _)| cap);
                let at_first = if cohorts[cohort].tier == Tier::Yielding {
                    has.max(floor).min(most)
                } else {
                    most
                };
                let standing = if most < target {
                    Standing::Blocked
                } else {
                    Standing::Satisfied
                };
                demands.push(Demand {
                    node: node_id,
                    group: cohort as u32,
                    rank: cohorts[cohort].rank,
                    floor: floor.min(most),
                    target: at_first,
                });
                minimums.push(range.min);
                shares.push(Share {
                    node: place,
                    gpu: slot,
                    cap: most,
                    standing,
                });
            }
        }

        let (constraints, node_count) = pooled.finish();
        let (limits, mut fixed) = ([&self.limits[..], &pool_limits].concat(), fixed.watts);
        fixed.resize(node_count, 0.0);
        let mut problem = Problem {
            constraints,
            limits,
            pools,
            fixed,
            demands: demands.clone(),
        };
        let fit_all = |demands: &[Demand]| problem.fit(demands);
        let mut answer = fit_all(&demands);
        let overloaded = std::mem::take(&mut answer.overloaded);
        if !overloaded.is_empty() {
            let least = |at: usize, demand: &Demand| {
                (minimums[at], cohorts[demand.group as usize].floor_rank)
            };
            let starved_by = ration_floors(&mut demands, least, fit_all);
            for (share, domain) in shares.iter_mut().zip(starved_by) {
                if let Some(domain) = domain {
                    share.standing = Standing::Starved(problem.limiter(domain));
                }
            }
            answer = fit_all(&demands);
        }
        let is_yielding = |demand: &Demand| cohorts[demand.group as usize].tier == Tier::Yielding;
        if demands.iter().any(is_yielding) {
            let rest =
                demands
                    .iter()
                    .zip(&shares)
                    .zip(&answer.caps)
                    .map(|((demand, share), cap)| Demand {
                        floor: *cap,
                        target: if is_yielding(demand) { share.cap } else { *cap },
                        ..*demand
                    });
            let grown = fit_all(&rest.collect::<Vec<_>>());
            for at in (0..demands.len()).filter(|at| is_yielding(&demands[*at])) {
                (answer.caps[at], answer.limited_by[at]) = (grown.caps[at], grown.limited_by[at]);
            }
        }
        for (at, share) in shares.iter_mut().enumerate() {
            share.cap = answer.caps[at];
            if let (Standing::Satisfied, Some(domain)) = (share.standing, answer.limited_by[at]) {
                share.standing = Standing::Throttled(problem.limiter(domain));
            }
            let target = &mut problem.demands[at].target;
            *target = share.cap.max(*target);
        }
        Solution {
            shares,
            overloaded,
            problem,
        }
    }

    pub(super) fn refit(&mut self, now: Timestamp) {
        while std::mem::take(&mut self.needs_fit) {
            self.needs_grants = true;
            let Solution {
                shares, problem, ..
            } = self.solve(&[Mode::Enforce]);
            self.note_admissions(&shares, now);
            let is_observed = |node: &NodeEntry| self.mode_of(node) == Mode::Observe;
            let mut imagined = Vec::new();
            if self.nodes.iter().any(is_observed) {
                imagined = self.solve(&[Mode::Enforce, Mode::Observe]).shares;
                imagined.retain(|share| is_observed(&self.nodes[share.node]));
            }
            for gpu in self.nodes.iter_mut().flat_map(|node| &mut node.gpus) {
                (gpu.live.fitted, gpu.live.steered) = (None, None);
            }
            for share in shares.iter().chain(&imagined) {
                self.nodes[share.node].gpus[share.gpu].live.fitted =
                    Some((share.cap, share.standing));
            }
            self.steering.start_from(problem, shares);
        }
    }

    /// Marks the groups that have their floors, and ends the yielding of those that have their targets.
    fn note_admissions(&mut self, shares: &[Share], now: Timestamp) {
        let mut has_floors = HashMap::new();
        let mut has_targets = HashMap::new();
        let mut previous = None;
        for share in shares {
            let Some(claim) = self.nodes[share.node].gpus[share.gpu].live.claim else {
                continue;
            };
            if previous.replace((claim, share.cap)) == Some((claim, share.cap)) {
                continue;
            }
            *has_floors.entry(claim.group).or_insert(true) &= share.cap >= claim.floor;
            if claim.tier == Tier::Yielding {
                *has_targets.entry(claim.group).or_insert(true) &= share.cap >= claim.target;
            }
        }
        for (id, group) in self
            .groups
            .iter_mut()
            .filter(|(id, group)| !group.admitted && has_floors.get(id) == Some(&true))
        {
            group.admitted = true;
            self.unsaved.groups.insert(*id);
        }
        let content: BTreeSet<GroupId> = has_targets
            .into_iter()
            .filter(|(_, has)| *has)
            .map(|(id, _)| id)
            .collect();
        for id in content {
            self.amend_admin_group(id, now, |admin| {
                admin
                    .members
                    .values_mut()
                    .for_each(|member| member.yielding = false)
            });
        }
    }
}

impl GpuEntry {
    pub(super) fn most(&self) -> Watts {
        self.info.range.map_or(self.charge, |range| range.max)
    }
}

impl NodeEntry {
    /// A GPU that NVML has never opened is taken to be like the node's largest.
    fn sum_with_unseen_gpus(&self, watts_of: impl Fn(&GpuEntry) -> Watts) -> f64 {
        let unseen = self
            .unreadable
            .iter()
            .filter(|index| self.gpus.iter().all(|gpu| gpu.info.index != **index))
            .count()
            + self.unseen as usize;
        let largest = || {
            self.gpus
                .iter()
                .map(GpuEntry::most)
                .max()
                .unwrap_or_default()
        };
        self.gpus
            .iter()
            .map(watts_of)
            .chain((0..unseen).map(|_| largest()))
            .sum::<Watts>()
            .as_f64()
    }
}
