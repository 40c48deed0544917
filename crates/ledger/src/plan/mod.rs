//! The plan: what each GPU demands, and the planned limit that the fit and steering give it.
//!
//! This is where a limit under a budget is decided. A planned limit is only a proposal until the gate grants it.

mod demand;
mod idle;
mod offer;
mod solve;
mod steering;
#[cfg(test)]
mod tests;
mod trial;

use std::collections::BTreeMap;

use libpower::fit::idle::SMALLEST_RAISE;
use libpower::pool::PoolId;
use libpower::protocol::sync::Mode;
use libpower::run::GroupId;
use libpower::steering::GpuDraw;
use libpower::units::{Timestamp, Watts};

use crate::change::Change;
use crate::cluster::Cluster;
use crate::gate::{Gate, Planner, WantedGrant};
use crate::node_index::{GpuSlot, NodeIndex, PerNode};
use crate::nodes::NodeEntry;
use crate::reason::Reason;
use demand::{NodeUsers, Tier};
use idle::IdleSchedule;
use solve::{FittedGpu, Overlay, Solution, Solver};
use steering::Steering;

pub use demand::{Ceiling, GpuDemand};
pub use offer::Offer;
pub use trial::{Reservations, Trial, WhatIf};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlannedLimit {
    pub watts: Watts,
    pub reason: Reason,
}

/// The plan for one GPU. `Plan` lends it out for reading only.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuPlan {
    pub demand: Option<GpuDemand>,
    /// The last fit's answer. Absent where the GPU was fixed load.
    pub fitted: Option<PlannedLimit>,
    /// What steering gives it instead, if that differs.
    pub steered: Option<PlannedLimit>,
    /// Where it rests while it is idle, on watts that no job wants.
    pub resting: Option<Watts>,
    last_draw: Option<(GpuDraw, Timestamp)>,
    /// The limits as the gate last heard of them.
    told: Limits,
}

type Limits = (Option<PlannedLimit>, Option<PlannedLimit>, Option<Watts>);

impl GpuPlan {
    fn limits(&self) -> Limits {
        (self.fitted, self.steered, self.resting)
    }

    pub fn pool(&self) -> Option<PoolId> {
        self.demand?.pool
    }

    pub fn steered_with(&self) -> Option<GroupId> {
        self.demand?.steered_with
    }
}

/// What a fit means for the groups.
#[derive(Default)]
pub struct Served {
    /// These have their floors for the first time.
    pub have_floors: Vec<GroupId>,
    /// These were added without taking watts from others, and have now reached their targets.
    pub stop_yielding: Vec<GroupId>,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// By node and slot.
    gpus: PerNode<Vec<GpuPlan>>,
    steering: Steering,
    idle: IdleSchedule,
    is_stale: bool,
    changes: Vec<Change>,
}

impl Plan {
    /// All that views read, and all that a new fit needs.
    pub fn snapshot(&self) -> Plan {
        Plan {
            gpus: self.gpus.clone(),
            is_stale: self.is_stale,
            ..Plan::default()
        }
    }

    pub fn of(&self, slot: GpuSlot) -> &GpuPlan {
        &self.gpus[slot]
    }

    pub fn on(&self, node: NodeIndex) -> &[GpuPlan] {
        &self.gpus[node]
    }

    /// Whether any of the node's GPUs lies under a domain or in a pool with a budget.
    pub fn is_budgeted(&self, node: &NodeEntry) -> bool {
        node.topology_id.is_some() || self.on(node.index).iter().any(|gpu| gpu.pool().is_some())
    }

    /// Whether the last fit took any of the node's GPUs at its charge.
    pub fn has_fixed_load(&self, node: NodeIndex) -> bool {
        self.on(node).iter().any(|gpu| gpu.fitted.is_none())
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    pub fn invalidate(&mut self) {
        self.is_stale = true;
    }

    pub fn forget_limits(&mut self) {
        self.is_stale = true;
        for gpu in self.gpus.iter_mut().flatten() {
            gpu.fitted = None;
            gpu.steered = None;
            gpu.resting = None;
        }
    }

    pub fn replace_gpus(&mut self, node: NodeIndex, old_slots: &[Option<GpuSlot>]) {
        let old = old_slots
            .iter()
            .map(|slot| slot.map(|slot| self.gpus[slot]));
        self.gpus[node] = old.map(Option::unwrap_or_default).collect();
        // The last fit refers to GPUs by their slots.
        self.is_stale = true;
    }

    /// Works out the demands of a node's GPUs again. Returns the slots whose demand has changed.
    pub fn refresh_demands(&mut self, cluster: &Cluster, node: NodeIndex) -> Vec<GpuSlot> {
        let demands = NodeUsers::of(cluster, &cluster.nodes[node]).demands();
        let mut changed = Vec::new();
        for (at, (gpu, demand)) in self.gpus[node].iter_mut().zip(demands).enumerate() {
            if gpu.demand != demand {
                gpu.demand = demand;
                changed.push(GpuSlot(node, at));
            }
        }
        self.steering.resample(node, &self.gpus[node]);
        if !changed.is_empty() {
            self.idle.note_new_demands();
        }
        changed
    }

    fn solver<'a>(&'a self, cluster: &'a Cluster, gate: &'a Gate) -> Solver<'a> {
        Solver {
            cluster,
            gate,
            plans: &self.gpus,
            overlay: Overlay::default(),
        }
    }

    /// Fits every GPU that can move. Nodes in observe mode get what they would have if they were enforced.
    pub fn refit(&mut self, cluster: &Cluster, gate: &Gate) -> Served {
        let solver = self.solver(cluster, gate);
        let solution = solver.solve(&[Mode::Enforce]);
        let mut observed = Solution::default();
        let mut modes = cluster.nodes.iter().map(|node| cluster.mode_of(node));
        if modes.any(|mode| mode == Mode::Observe) {
            observed = solver.solve(&[Mode::Enforce, Mode::Observe]);
            observed
                .gpus
                .retain(|gpu| cluster.mode_of(&cluster.nodes[gpu.slot.0]) == Mode::Observe);
        }
        self.forget_limits();
        for gpu in solution.gpus.iter().chain(&observed.gpus) {
            self.gpus[gpu.slot].fitted = Some(gpu.planned);
        }
        let served = self.served_by(&solution.gpus, cluster);
        self.steering.start_from(solution);
        self.idle.note_new_limits();
        // Where floors do not fit, what observed nodes would get depends on who has just been admitted.
        self.is_stale = !observed.overloaded.is_empty() && !served.have_floors.is_empty();
        served
    }

    fn served_by(&self, fitted: &[FittedGpu], cluster: &Cluster) -> Served {
        let mut has_floors = BTreeMap::new();
        let mut has_targets = BTreeMap::new();
        let mut previous = None;
        for gpu in fitted {
            let Some(demand) = self.gpus[gpu.slot].demand else {
                continue;
            };
            // Neighbours are mostly alike, which spares the look-up.
            if previous == Some((demand, gpu.planned.watts)) {
                continue;
            }
            previous = Some((demand, gpu.planned.watts));
            *has_floors.entry(demand.group).or_insert(true) &= gpu.planned.watts >= demand.floor;
            if demand.tier == Tier::Yielding {
                *has_targets.entry(demand.group).or_insert(true) &=
                    gpu.planned.watts >= demand.target;
            }
        }
        has_floors.retain(|group, has_all| *has_all && cluster.is_admitted(*group) == Some(false));
        has_targets.retain(|_, has_all| *has_all);
        Served {
            have_floors: has_floors.into_keys().collect(),
            stop_yielding: has_targets.into_keys().collect(),
        }
    }

    /// Takes the draw from an agent's report.
    pub fn take_draws(&mut self, cluster: &Cluster, node: NodeIndex, now: Timestamp) {
        let Some(step) = cluster.steering_step() else {
            return;
        };
        for (plan, gpu) in self.gpus[node].iter_mut().zip(&cluster.nodes[node].gpus) {
            if !gpu.state.has_old_draw
                && let Some(draw) = gpu.state.mean_draw()
                && let Some(limit) = gpu.configured()
            {
                let draw = GpuDraw {
                    mean_w: draw.0 as f32 / 1000.0,
                    busy: gpu
                        .state
                        .utilization_pct
                        .map_or(1.0, |it| f32::from(it) / 100.0),
                    is_held_back: gpu.state.signals.is_held_back,
                    limit,
                };
                plan.last_draw = Some((draw, now));
            }
        }
        self.steering.resample(node, &self.gpus[node]);
        self.steering.notice_waking(node, step, now);
    }

    pub fn tick(&mut self, cluster: &Cluster, now: Timestamp) {
        self.idle.tick(now);
        if let Some(step) = cluster.steering_step() {
            self.steering.tick(step, now);
        }
    }

    /// Lays steering's planned limits over those of the fit, which must not be stale. Idle GPUs get what is left.
    pub fn share_unused_watts(&mut self, cluster: &Cluster, gate: &Gate, now: Timestamp) {
        if self.steering.apply(&cluster.nodes, &mut self.gpus) {
            self.idle.note_new_limits();
        }
        if !self.idle.apply(cluster, gate, &mut self.gpus, now) {
            return;
        }
        for node in cluster.nodes.iter().map(|node| node.index) {
            if self.gpus[node].iter().any(|gpu| gpu.limits() != gpu.told) {
                for gpu in &mut self.gpus[node] {
                    gpu.told = gpu.limits();
                }
                self.changes.push(Change::PlannedLimits(node));
            }
        }
    }

    pub fn stop_steering(&mut self) {
        self.steering.stop();
        self.is_stale = true;
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}

impl Planner for Plan {
    fn pool(&self, slot: GpuSlot) -> Option<PoolId> {
        self.gpus[slot].pool()
    }

    fn wanted(&self, cluster: &Cluster, slot: GpuSlot, level: Watts, last: Reason) -> WantedGrant {
        let plan = &self.gpus[slot];
        let node = &cluster.nodes[slot.0];
        let gpu = &cluster.nodes[slot];
        let mut wanted = WantedGrant {
            rank: plan.demand.map_or(u32::MAX, |demand| demand.priority.0),
            has_deadline: plan.fitted.is_some(),
            ..WantedGrant::default()
        };
        if node.absent || gpu.info.range.is_none() {
            return wanted;
        }
        // Outside a budget, only an admin's group is granted its target.
        let of_admin = plan
            .demand
            .filter(|it| cluster.groups.get(it.group).is_some());
        let admin_target = of_admin.map(|demand| demand.target);
        match cluster.mode_of(node) {
            Mode::Enforce if node.topology_id.is_some() || plan.pool().is_some() => {
                if let Some(demand) = plan.demand {
                    let planned = budgeted_limit(plan, demand.target, level, last);
                    wanted.limit = Some(planned.watts);
                    wanted.reason = planned.reason;
                } else if plan.resting.is_some() {
                    wanted.limit = plan.resting;
                } else {
                    wanted.limit = cluster.idle_limit(node, gpu).min(Some(level));
                }
            }
            Mode::Enforce => wanted.limit = admin_target,
            Mode::Observe => {
                if plan.demand.is_some()
                    && let Some(would_be) =
                        plan.fitted.map(|planned| planned.watts).or(admin_target)
                {
                    wanted.reason = Reason::Observed(would_be);
                }
            }
            Mode::Pause | Mode::Restore => {}
        }
        wanted
    }
}

/// A small raise is held back, unless it reaches the GPU's floor or target.
fn budgeted_limit(plan: &GpuPlan, target: Watts, level: Watts, last: Reason) -> PlannedLimit {
    // A GPU that was fixed load in the fit may only go down.
    let Some(mut planned) = plan.steered.or(plan.fitted) else {
        let reason = if level >= target {
            Reason::Satisfied
        } else if matches!(last, Reason::Throttled(_) | Reason::Starved(_)) {
            last
        } else {
            Reason::Blocked
        };
        let watts = level.min(target);
        return PlannedLimit { watts, reason };
    };
    let reaches_floor = plan
        .demand
        .is_some_and(|demand| level < demand.floor && demand.floor <= planned.watts);
    if planned.watts.above(level) < SMALLEST_RAISE && planned.watts < target && !reaches_floor {
        planned.watts = planned.watts.min(level);
    }
    planned
}
