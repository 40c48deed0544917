//! Tries a change against the budget. A trial borrows the ledger, so it can change nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use libpower::protocol::operation::Loss;
use libpower::protocol::sync::Mode;
use libpower::run::{GroupId, Run};
use libpower::text::count;
use libpower::topology::{Loads, round_up};
use libpower::units::Watts;

use super::demand::{GpuDemand, NodeUsers};
use super::solve::{Overlay, Solution, Solver};
use super::{GpuPlan, Plan, PlannedLimit};
use crate::Ledger;
use crate::cluster::Cluster;
use crate::groups::AdminGroup;
use crate::loads::node_loads;
use crate::node_index::{GpuSlot, NodeIndex};
use crate::nodes::{GpuEntry, NodeEntry};
use crate::reason::Reason;

/// The UUIDs of the GPUs that a job would reserve, by node.
pub type Reservations = BTreeMap<NodeIndex, Vec<String>>;

pub enum WhatIf<'a> {
    JobStarts(&'a Run, &'a Reservations),
    /// This takes the place of the group with its id.
    GroupBecomes(&'a AdminGroup),
    LimitsAre(Vec<f64>),
    /// They go into maintenance, with their GPUs at the maximum.
    NodesAreFull(BTreeSet<NodeIndex>),
}

pub struct Trial<'a> {
    solver: Solver<'a>,
    solution: Solution,
}

impl<'a> Trial<'a> {
    pub fn new(ledger: &'a Ledger, what_if: WhatIf) -> Trial<'a> {
        let Ledger { cluster, plan, .. } = ledger;
        let mut solver = plan.solver(cluster, &ledger.gate);
        let overlay = &mut solver.overlay;
        match what_if {
            WhatIf::JobStarts(run, reservations) => {
                overlay.wakes_nodes = true;
                for (node, uuids) in reservations {
                    let mut users = NodeUsers::of(cluster, &cluster.nodes[*node]);
                    users
                        .reservations
                        .splice(..0, uuids.iter().map(|uuid| (uuid.as_str(), run)));
                    lay_over(overlay, plan, &users);
                }
            }
            WhatIf::GroupBecomes(group) => {
                let versions = cluster.groups.get(group.id).into_iter().chain([group]);
                let names =
                    BTreeSet::from_iter(versions.flat_map(|version| version.members.keys()));
                for node in cluster.nodes.among(names) {
                    let mut users = NodeUsers::of(cluster, node);
                    users.tenants.retain(|tenant| tenant.group.id != group.id);
                    if group.is_active() {
                        users.tenants.extend(group.on(node));
                    }
                    lay_over(overlay, plan, &users);
                }
            }
            WhatIf::LimitsAre(limits) => {
                overlay.limits = Some(cluster.site.less_unknown_loads(limits));
            }
            WhatIf::NodesAreFull(nodes) => overlay.full = nodes,
        }
        Trial {
            solution: solver.solve(&[Mode::Enforce]),
            solver,
        }
    }

    /// With a copy of the ledger's cluster that has another topology.
    pub fn of_cluster(ledger: &'a Ledger, cluster: &'a Cluster) -> Trial<'a> {
        let solver = ledger.plan.solver(cluster, &ledger.gate);
        Trial {
            solution: solver.solve(&[Mode::Enforce]),
            solver,
        }
    }

    /// Why the chosen GPUs of these nodes would not all get their targets, if they would not.
    pub fn shortfall(
        &self,
        nodes: &[NodeIndex],
        is_chosen: impl Fn(&NodeEntry, &GpuEntry, &GpuDemand) -> bool,
    ) -> Option<String> {
        let Solver { cluster, gate, .. } = self.solver;
        let nodes = BTreeSet::from_iter(nodes);
        let mut caps = HashMap::new();
        for gpu in &self.solution.gpus {
            if nodes.contains(&gpu.slot.0) {
                caps.insert(gpu.slot, gpu.planned);
            }
        }
        let mut missing = Vec::new();
        let mut why = None;
        for node in nodes.into_iter().map(|node| &cluster.nodes[*node]) {
            if cluster.mode_of(node) != Mode::Enforce {
                continue;
            }
            for (slot, gpu) in node.slots() {
                let Some(demand) = self.solver.plan_of(slot).demand else {
                    continue;
                };
                let is_budgeted = node.topology_id.is_some() || demand.pool.is_some();
                let planned = caps.get(&slot);
                let watts = planned.map_or(gate.of(slot).level(gpu), |planned| planned.watts);
                if is_budgeted && watts < demand.target && is_chosen(node, gpu, &demand) {
                    missing.push(demand.target.above(watts));
                    why.get_or_insert_with(|| self.explain(node, planned));
                }
            }
        }
        let gpus = count(missing.len(), "GPU");
        let watts: Watts = missing.into_iter().sum();
        why.map(|why| format!("{watts} are missing on {gpus}, because {why}"))
    }

    fn explain(&self, node: &NodeEntry, planned: Option<&PlannedLimit>) -> String {
        match planned.map(|planned| planned.reason) {
            Some(Reason::Throttled(full) | Reason::Starved(full)) => {
                full.name(&self.solver.cluster.site) + " is at its power limit"
            }
            Some(_) => "a node in the same domain has never reported".to_owned(),
            None => format!("{} is not answering", node.name),
        }
    }

    /// Names the worst domain above these nodes in which the floors would not fit.
    pub fn floor_excess(&self, nodes: &[NodeIndex]) -> Option<String> {
        let cluster = self.solver.cluster;
        let ids = Vec::from_iter(nodes.iter().filter_map(|it| cluster.nodes[*it].topology_id));
        let limits = self.solver.limits();
        let above = cluster.site.limited_domains_above(&ids, limits);
        let overloaded = self.solution.overloaded.iter();
        let excesses = overloaded.filter(|excess| above.contains(&excess.domain));
        let worst = excesses.max_by(|a, b| a.watts.total_cmp(&b.watts))?;
        Some(format!(
            "the floors do not fit in {}, where {} W are missing",
            cluster.site.domain_name(worst.domain),
            round_up(worst.watts)
        ))
    }

    /// Whether a group's floors on these nodes would add up to more than they do now.
    pub fn raises_floors_of(&self, group: GroupId, nodes: &[NodeIndex]) -> bool {
        let before = nodes.iter().flat_map(|node| &self.solver.plans[*node]);
        let after = nodes.iter().flat_map(|node| self.solver.plans_on(*node));
        floors_of(group, after) > floors_of(group, before)
    }

    /// What each group, except one, would lose against the last real fit, or else against its present limits.
    pub fn losses(&self, except: Option<GroupId>) -> Vec<Loss> {
        let Solver { cluster, gate, .. } = self.solver;
        let changes = self.solution.gpus.iter().filter_map(|gpu| {
            let plan = self.solver.plan_of(gpu.slot);
            let demand = plan.demand.filter(|it| Some(it.group) != except)?;
            let before = match plan.fitted {
                Some(fitted) => fitted.watts,
                None => gate
                    .of(gpu.slot)
                    .level(&cluster.nodes[gpu.slot])
                    .min(demand.target),
            };
            Some((demand.group, before, gpu.planned.watts))
        });
        cluster.losses(changes)
    }

    /// Whether a job would get its targets on an idle cluster without cuts.
    pub fn could_ever_fit(&self, run: &Run, reservations: &Reservations) -> bool {
        let cluster = self.solver.cluster;
        let mut targets = HashMap::new();
        for (node, uuids) in reservations {
            let node = &cluster.nodes[*node];
            for (slot, _) in uuids.iter().filter_map(|uuid| node.find(uuid)) {
                if let Some(demand) = self.solver.plan_of(slot).demand {
                    targets.insert(slot, demand.target);
                }
            }
        }
        if let Some((_, budget)) = cluster.pool_budget_of(run)
            && targets.values().copied().sum::<Watts>() > budget
        {
            return false;
        }
        let mut loads = node_loads(cluster, |slot| self.least_load(slot, &targets));
        let topology = cluster.site.topology();
        // The job would wake its powered-down nodes.
        for node in reservations.keys().map(|node| &cluster.nodes[*node]) {
            if node.absent
                && let Some(id) = node.topology_id
            {
                let of_gpus: Watts = node
                    .slots()
                    .map(|(slot, _)| self.least_load(slot, &targets))
                    .sum();
                loads.watts[id.index()] = topology.nodes()[id.index()].base_w + of_gpus.as_f64();
            }
        }
        // A node that has not reported yet may turn out to need far less than it is charged.
        let unheard = cluster.nodes.iter().filter(|node| node.driver.is_none());
        for id in unheard.filter_map(|node| node.topology_id) {
            loads.watts[id.index()] = topology.nodes()[id.index()].base_w;
        }
        let mut loads = Loads::new(topology, &topology.limits(), &loads.watts);
        let mut ids = reservations
            .keys()
            .filter_map(|node| cluster.nodes[*node].topology_id);
        ids.all(|id| loads.try_add(id, 0.0).is_ok())
    }

    fn least_load(&self, slot: GpuSlot, targets: &HashMap<GpuSlot, Watts>) -> Watts {
        match (
            targets.get(&slot),
            self.solver.cluster.nodes[slot].info.range,
        ) {
            (Some(target), _) => *target,
            (None, Some(range)) => range.min,
            (None, None) => self.solver.gate.of(slot).charge,
        }
    }
}

fn lay_over(overlay: &mut Overlay, plan: &Plan, users: &NodeUsers) {
    let plans = plan.on(users.node.index).iter().zip(users.demands());
    let plans = plans.map(|(plan, demand)| GpuPlan { demand, ..*plan });
    overlay.gpus.insert(users.node.index, plans.collect());
}

fn floors_of<'a>(group: GroupId, plans: impl Iterator<Item = &'a GpuPlan>) -> Watts {
    let demands = plans.filter_map(|plan| plan.demand);
    let own = demands.filter(|demand| demand.group == group);
    own.map(|demand| demand.floor).sum()
}
