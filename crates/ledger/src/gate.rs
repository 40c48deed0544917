//! The only writer of charges, grants and generations, and so the keeper of the budget's main rule: no raise
//! takes a domain over its limit.
//!
//! A GPU's *grant* is the limit that its node is told to set. Its *charge* is the highest limit that it may
//! have now: the last one that its node acknowledged, or any that was granted since. The rule holds because:
//!
//! 1. A lowering is granted at once, but frees nothing. A charge falls only in [`Gate::take_readings`], once
//!    the node has acknowledged the grant and read the limit back.
//! 2. A raise is granted only in [`Gate::issue_grants`], if the charges leave room for it in every domain above
//!    the GPU and in its pool. It is charged at once, and flushed to the disk before it is sent.
//! 3. In any doubt the charge rises: for a new GPU, a late report, a node that goes back to its original
//!    limits, and a database from a backup.
//! 4. A node that has never reported is charged its maximum. Only one that is powered down or forgotten is
//!    charged nothing. `loads` adds the nodes up in that way.
//! 5. A node's charges never add up to less than the grants that it last acknowledged. So while the server is
//!    away, the node may move those watts among its own GPUs.
//! 6. A node goes to an engineer only in [`Gate::charge_in_full`], once the charges leave room for its GPUs'
//!    maximum. It keeps that charge until it has read its GPUs after the maintenance.

mod allowances;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};

use libpower::clock::ClockStep;
use libpower::pool::PoolId;
use libpower::protocol::sync::{Generation, GpuState, Term};
use libpower::topology::{Loads, NodeId};
use libpower::units::{Timestamp, Watts};

use crate::Timing;
use crate::change::Change;
use crate::cluster::Cluster;
use crate::loads::{NodeLoads, loads_with_full_nodes, node_loads};
use crate::node_index::{GpuSlot, NodeIndex, PerNode};
use crate::nodes::{GpuEntry, NodeEntry, Nodes};
use crate::reason::Reason;
use allowances::Allowances;

/// One GPU's charge and grant. The gate lends it out for reading only.
#[derive(Clone, Copy, Debug, Default)]
pub struct GateGpu {
    pub charge: Watts,
    /// Absent where the node decides about the GPU by itself.
    pub grant: Option<Watts>,
    /// The node's generation when `grant` last changed.
    pub granted_in: Generation,
    pub reason: Reason,
    /// The deadline of a lowering that has not been read back yet.
    pub lower_by: Option<Timestamp>,
    /// The GPU has missed that deadline, so the fit counts it as fixed load.
    pub is_overdue: bool,
}

impl GateGpu {
    /// The limit that the GPU has or is about to have.
    pub fn level(&self, gpu: &GpuEntry) -> Watts {
        self.grant.or(gpu.configured()).unwrap_or(self.charge)
    }
}

/// What the plan would like one GPU to be granted.
#[derive(Clone, Copy, Debug, Default)]
pub struct WantedGrant {
    pub limit: Option<Watts>,
    pub reason: Reason,
    /// Raises pass in this order, the smallest first.
    pub rank: u32,
    /// The fit counts on this limit, so a lowering to it has a deadline.
    pub has_deadline: bool,
}

/// The plan, as the gate sees it. The rule holds whatever limits it asks for.
pub trait Planner {
    /// The pool against whose budget the GPU counts.
    fn pool(&self, slot: GpuSlot) -> Option<PoolId>;
    /// `level` is the highest limit that the GPU can have without a raise.
    fn wanted(&self, cluster: &Cluster, slot: GpuSlot, level: Watts, last: Reason) -> WantedGrant;
}

#[derive(Clone, Debug, Default)]
struct GateNode {
    /// By slot.
    gpus: Vec<GateGpu>,
    generation: Generation,
    acknowledged: Generation,
    /// Set by the node's first report to this server. Until the node has acknowledged this generation, an
    /// earlier server's answer may still raise a GPU.
    first_generation: Option<Generation>,
    /// The database's newest generation at start, until the node first reports.
    stored_generation: Option<Generation>,
    is_beneath_excess: bool,
}

/// What the charges leave of each limit.
struct Headroom {
    domains: Loads,
    /// Negative where a pool is over its budget.
    pools: HashMap<PoolId, i64>,
}

impl Headroom {
    fn is_exceeded_above(&mut self, node: Option<NodeId>) -> bool {
        !self.take(node, None, Watts(0))
    }

    /// Takes these watts from the pool and from every domain above the node, if all of them have room.
    fn take(&mut self, node: Option<NodeId>, pool: Option<PoolId>, watts: Watts) -> bool {
        let mut unlimited = i64::MAX;
        let in_pool = pool.and_then(|pool| self.pools.get_mut(&pool));
        let in_pool = in_pool.unwrap_or(&mut unlimited);
        let fits = *in_pool >= watts.0.into()
            && node.is_none_or(|node| self.domains.try_add(node, watts.as_f64()).is_ok());
        if fits {
            *in_pool -= i64::from(watts.0);
        }
        fits
    }
}

#[derive(Clone, Debug, Default)]
pub struct Gate {
    nodes: PerNode<GateNode>,
    newest_generation: Generation,
    allowances: Allowances,
    next_deadline: Option<Timestamp>,
    /// Something has changed that may allow or call for other grants, on every node or on these.
    is_stale: bool,
    stale_nodes: BTreeSet<NodeIndex>,
    /// These wait for a raise or a lowering, so any other change may bear on them.
    unsettled_nodes: Vec<NodeIndex>,
    had_excess: bool,
    term: Term,
    changes: Vec<Change>,
}

impl Gate {
    pub fn new(newest_generation: Generation, term: Term, now: Timestamp) -> Gate {
        Gate {
            term,
            newest_generation,
            allowances: Allowances::at_start(now),
            is_stale: true,
            ..Gate::default()
        }
    }

    pub fn load_node(&mut self, node: NodeIndex, generation: Generation, gpus: Vec<GateGpu>) {
        self.nodes[node] = GateNode {
            gpus,
            generation,
            ..GateNode::default()
        };
        if generation > Generation(0) {
            self.nodes[node].stored_generation = Some(generation.max(self.newest_generation));
        }
    }

    pub fn on(&self, node: NodeIndex) -> &[GateGpu] {
        &self.nodes[node].gpus
    }

    pub fn of(&self, GpuSlot(node, at): GpuSlot) -> &GateGpu {
        &self.nodes[node].gpus[at]
    }

    fn of_mut(&mut self, GpuSlot(node, at): GpuSlot) -> &mut GateGpu {
        &mut self.nodes[node].gpus[at]
    }

    pub fn has_grants(&self, node: NodeIndex) -> bool {
        self.on(node).iter().any(|gpu| gpu.grant.is_some())
    }

    pub fn generation(&self, node: NodeIndex) -> Generation {
        self.nodes[node].generation
    }

    pub fn newest_generation(&self) -> Generation {
        self.newest_generation
    }

    pub fn acknowledged(&self, node: NodeIndex) -> Generation {
        self.nodes[node].acknowledged
    }

    /// Whether a domain above the node was over its limit at the last grants.
    pub fn is_beneath_excess(&self, node: NodeIndex) -> bool {
        self.nodes[node].is_beneath_excess
    }

    /// Whether agents that are alive may not yet have reported since the server started.
    pub fn is_warming_up(&self) -> bool {
        self.allowances.is_warming_up()
    }

    pub fn node_charges(&self, cluster: &Cluster) -> NodeLoads {
        node_loads(cluster, |slot| self.of(slot).charge)
    }

    pub fn domain_charges(&self, cluster: &Cluster) -> Loads {
        cluster.site.loads(&self.node_charges(cluster).watts)
    }

    /// Grants the plan's lowerings, and those of its raises that fit, the most important first.
    pub fn issue_grants(&mut self, cluster: &Cluster, plan: &impl Planner, now: Timestamp) {
        self.allowances.allow_for_start(cluster, now);
        if !self.is_stale && self.stale_nodes.is_empty() {
            return;
        }
        let mut room = self.headroom(cluster, plan);
        self.follow_excesses(cluster, &mut room);
        let deadline = now + cluster.timing.lower_deadline;
        self.next_deadline = None;
        let mut raises = Vec::new();
        for index in self.take_nodes_to_visit(cluster) {
            let node = &cluster.nodes[index];
            let is_beneath_excess = self.is_beneath_excess(index);
            let mut is_settled = true;
            for (slot, gpu) in node.slots() {
                let mut level = self.of(slot).level(gpu);
                // While a domain above is over its limit, a raise that the node has not applied is taken back.
                if is_beneath_excess && let Some(configured) = gpu.configured() {
                    level = level.min(configured);
                }
                let wanted = plan.wanted(cluster, slot, level, self.of(slot).reason);
                let is_budgeted = node.topology_id.is_some() || plan.pool(slot).is_some();
                match wanted.limit {
                    Some(to) if to > level && is_budgeted => {
                        raises.push((slot, level, to, wanted));
                        is_settled = false;
                    }
                    limit => self.grant(slot, limit, wanted.reason, now),
                }
                self.time_lowering(slot, wanted.has_deadline, deadline);
                is_settled &= self.of(slot).lower_by.is_none();
            }
            if !is_settled {
                self.unsettled_nodes.push(index);
            }
        }

        let may_raise = self.allowances.may_raise();
        let is_room_coming = self.next_deadline.is_some() || !may_raise;
        raises.sort_by_key(|(.., wanted)| wanted.rank);
        for (slot, level, to, wanted) in raises {
            let extra = to.above(self.of(slot).charge);
            if may_raise && room.take(cluster.nodes[slot.0].topology_id, plan.pool(slot), extra) {
                self.grant(slot, Some(to), wanted.reason, now);
            } else if wanted.reason == Reason::Steered {
                // A steered GPU draws less than it has, so it is not shown as waiting.
                self.grant(slot, Some(level), Reason::Steered, now);
            } else if is_room_coming {
                self.grant(slot, Some(level), Reason::Waiting, now);
            } else {
                self.grant(slot, Some(level), Reason::Blocked, now);
            }
            self.time_lowering(slot, wanted.has_deadline, deadline);
        }
    }

    /// Notes which nodes lie beneath a domain that is over its limit.
    fn follow_excesses(&mut self, cluster: &Cluster, room: &mut Headroom) {
        let has_excess = !room.domains.excesses().is_empty();
        if !std::mem::replace(&mut self.had_excess, has_excess) && !has_excess {
            return;
        }
        for node in cluster.nodes.iter() {
            let is_beneath = has_excess && room.is_exceeded_above(node.topology_id);
            if is_beneath != self.is_beneath_excess(node.index) {
                self.nodes[node.index].is_beneath_excess = is_beneath;
                self.stale_nodes.insert(node.index);
            }
        }
    }

    fn take_nodes_to_visit(&mut self, cluster: &Cluster) -> Vec<NodeIndex> {
        let mut nodes = std::mem::take(&mut self.stale_nodes);
        nodes.extend(self.unsettled_nodes.drain(..));
        if std::mem::take(&mut self.is_stale) {
            return cluster.nodes.iter().map(|node| node.index).collect();
        }
        Vec::from_iter(nodes)
    }

    fn headroom(&self, cluster: &Cluster, plan: &impl Planner) -> Headroom {
        let mut pools = HashMap::new();
        for (pool, budget) in cluster.pool_budgets() {
            pools.insert(pool, i64::from(budget.0));
        }
        if !pools.is_empty() {
            for (slot, _) in cluster.nodes.iter().flat_map(NodeEntry::slots) {
                if let Some(left) = plan.pool(slot).and_then(|pool| pools.get_mut(&pool)) {
                    *left -= i64::from(self.of(slot).charge.0);
                }
            }
        }
        let domains = self.domain_charges(cluster);
        Headroom { domains, pools }
    }

    fn grant(&mut self, slot: GpuSlot, grant: Option<Watts>, reason: Reason, now: Timestamp) {
        let old = *self.of(slot);
        if old.grant == grant && old.reason == reason {
            return;
        }
        let generation = self.reissue(slot.0, now);
        let entry = self.of_mut(slot);
        entry.reason = reason;
        if old.grant != grant {
            entry.grant = grant;
            entry.granted_in = generation;
        }
        if let Some(raised) = grant
            && raised > old.charge
        {
            entry.charge = raised;
            self.changes.push(Change::GrantRow(slot.0));
            self.changes.push(Change::NeedsFsync);
        }
    }

    /// Starts the clock if the GPU has yet to come down, and stops it otherwise.
    fn time_lowering(&mut self, slot: GpuSlot, has_deadline: bool, deadline: Timestamp) {
        let entry = self.of(slot);
        if has_deadline && entry.grant.is_some_and(|grant| entry.charge > grant) {
            let due = *self.of_mut(slot).lower_by.get_or_insert(deadline);
            self.next_deadline = Some(self.next_deadline.unwrap_or(due).min(due));
        } else if entry.lower_by.is_some() {
            self.of_mut(slot).lower_by = None;
        }
    }

    /// Takes the generation that a report acknowledges. Returns whether that is newer than any in the
    /// database, which must then have come from a backup.
    pub fn acknowledge(&mut self, node: NodeIndex, generation: Generation, now: Timestamp) -> bool {
        let own = &mut self.nodes[node];
        own.acknowledged = generation;
        let stored = own.stored_generation.take();
        if generation > own.generation {
            own.generation = generation;
            self.reissue(node, now);
        }
        stored.is_some_and(|stored| generation > stored)
    }

    /// Sets a node's charges from the states that it has just reported.
    pub fn take_readings(
        &mut self,
        cluster: &Cluster,
        node: &NodeEntry,
        is_budgeted: bool,
        now: Timestamp,
    ) {
        let is_handed_over = cluster.maintenance.is_handed_over(node.index);
        if self.nodes[node.index].first_generation.is_none() {
            self.take_first_readings(node, is_budgeted, now);
        }
        let own = &mut self.nodes[node.index];
        let first_generation = own.first_generation.unwrap_or_default();
        for (entry, gpu) in own.gpus.iter_mut().zip(&node.gpus) {
            let is_confirmed = gpu.configured().is_some()
                && own.acknowledged >= entry.granted_in.max(first_generation);
            let on_its_way = if is_handed_over {
                maximum_of(gpu)
            } else if is_confirmed {
                entry.grant.unwrap_or_default()
            } else {
                entry.charge
            };
            let on_the_node = match (node.topology_id, gpu.configured()) {
                // Only a pool counts this GPU. The limit that it gets back after the job is outside the pool.
                (None, Some(configured)) => configured,
                _ => gpu.state.max_pending_limit,
            };
            let charge = on_the_node.max(on_its_way);
            if charge > entry.charge {
                self.changes
                    .extend([Change::Charge(node.index), Change::GrantRow(node.index)]);
            } else if charge < entry.charge {
                entry.lower_by = None;
                self.changes.push(Change::Charge(node.index));
            }
            entry.charge = charge;
            if entry.is_overdue && entry.grant.is_none_or(|grant| charge <= grant) {
                entry.is_overdue = false;
                self.changes.push(Change::FixedLoad(node.index));
            }
        }
        self.take_up_offline_moves(node, now);
    }

    /// The node has moved watts among its GPUs. Its grants follow, or its job would be lowered only to rise again.
    /// This raises no GPU, since none is granted more than it was read back at.
    fn take_up_offline_moves(&mut self, node: &NodeEntry, now: Timestamp) {
        for (slot, gpu) in node.slots() {
            let entry = *self.of(slot);
            let moved_to = gpu.state.offline_limit.min(gpu.configured());
            let is_current = self.acknowledged(node.index) >= entry.granted_in;
            if moved_to.is_some() && entry.grant.is_some() && is_current && moved_to != entry.grant
            {
                self.grant(slot, moved_to, entry.reason, now);
                self.reconsider(node.index);
            }
        }
    }

    /// A stored grant may be older than what the node last had, so any raise in it must pass again.
    fn take_first_readings(&mut self, node: &NodeEntry, is_budgeted: bool, now: Timestamp) {
        if !is_budgeted && !self.has_grants(node.index) {
            self.nodes[node.index].first_generation = Some(Generation(0));
            return;
        }
        self.reissue(node.index, now);
        self.reconsider(node.index);
        let own = &mut self.nodes[node.index];
        own.first_generation = Some(own.generation);
        for (entry, gpu) in own.gpus.iter_mut().zip(&node.gpus) {
            if gpu.configured().is_some() && gpu.configured() < entry.grant {
                entry.grant = gpu.configured();
                entry.granted_in = own.generation;
            }
        }
    }

    /// A report that arrives after a newer one still counts for a GPU that could not be read since.
    pub fn take_overtaken_readings(&mut self, node: &NodeEntry, states: &[GpuState]) {
        for state in states {
            if let Some((slot, gpu)) = node.find(&state.uuid)
                && node.topology_id.is_some()
                && gpu.state.reading.is_none()
            {
                self.charge_at_least(slot, state.max_pending_limit);
            }
        }
    }

    /// A new GPU is charged its maximum until it has been read.
    pub fn replace_gpus(&mut self, node: &NodeEntry, old_slots: &[Option<GpuSlot>]) {
        let old = old_slots.iter().map(|slot| slot.map(|slot| *self.of(slot)));
        self.nodes[node.index].gpus = old.map(Option::unwrap_or_default).collect();
        for ((slot, gpu), old_slot) in node.slots().zip(old_slots) {
            if old_slot.is_none() {
                self.charge_at_least(slot, maximum_of(gpu));
            }
        }
    }

    /// Inside a topology, a GPU is charged all that its node may give it without asking.
    pub fn follow_topology(&mut self, nodes: &Nodes) {
        for node in nodes.iter() {
            for (slot, gpu) in node.slots() {
                // The reason may name a domain by its old number.
                self.of_mut(slot).reason = Reason::Satisfied;
                if node.topology_id.is_some() {
                    self.charge_at_least(slot, gpu.state.max_pending_limit);
                }
            }
        }
    }

    /// The node is about to write its limits as it found them, whatever the budget says.
    pub fn charge_for_restore(&mut self, node: &NodeEntry, now: Timestamp) {
        self.hold_charges(node, now);
        for (slot, gpu) in node.slots() {
            self.charge_at_least(slot, gpu.state.found_limit.unwrap_or_default());
        }
    }

    /// Lets no report lower the node's charges, until it has acknowledged a new generation.
    pub fn hold_charges(&mut self, node: &NodeEntry, now: Timestamp) {
        let generation = self.reissue(node.index, now);
        for (slot, _) in node.slots() {
            self.of_mut(slot).granted_in = generation;
        }
    }

    /// Charges these nodes' GPUs their maximum, where every domain above has room. Returns those nodes.
    pub fn charge_in_full(
        &mut self,
        cluster: &Cluster,
        nodes: &BTreeSet<NodeIndex>,
    ) -> Vec<NodeIndex> {
        let mut charged = Vec::new();
        if !self.allowances.may_raise() {
            return charged;
        }
        let present = self.node_charges(cluster).watts;
        let full = loads_with_full_nodes(cluster, nodes, |slot| self.of(slot).charge).watts;
        let mut room = cluster.site.loads(&present);
        for node in nodes.iter().map(|node| &cluster.nodes[*node]) {
            if let Some(id) = node.topology_id
                && room
                    .try_add(id, full[id.index()] - present[id.index()])
                    .is_err()
            {
                continue;
            }
            for (slot, gpu) in node.slots() {
                self.charge_at_least(slot, maximum_of(gpu));
            }
            charged.push(node.index);
        }
        charged
    }

    /// The node has rebooted and has not reported since. Its GPUs have their default limits, or the site's.
    pub fn charge_for_reboot(&mut self, node: &NodeEntry) {
        for (slot, gpu) in node.slots() {
            let default = gpu.info.default_limit.unwrap_or_else(|| maximum_of(gpu));
            self.charge_at_least(slot, default.max(gpu.state.found_limit.unwrap_or_default()));
        }
    }

    /// The database is older than what the nodes were told, so any that has not reported may be above its
    /// stored charge. Returns those nodes.
    pub fn charge_unheard_in_full(&mut self, nodes: &Nodes) -> Vec<NodeIndex> {
        let mut unheard = Vec::new();
        for node in nodes.iter() {
            if self.nodes[node.index].stored_generation.take().is_some() {
                for (slot, gpu) in node.slots() {
                    self.charge_at_least(slot, maximum_of(gpu));
                }
                unheard.push(node.index);
            }
        }
        self.changes
            .extend([Change::Constraints, Change::NeedsFsync]);
        unheard
    }

    fn charge_at_least(&mut self, slot: GpuSlot, watts: Watts) {
        if watts > self.of(slot).charge {
            self.of_mut(slot).charge = watts;
            self.changes.push(Change::FixedLoad(slot.0));
            self.changes.push(Change::NodeRow(slot.0));
        }
    }

    /// Gives the node's desired state a new generation. Generations follow the term and the clock, so that even a
    /// new database starts above what the nodes have.
    pub fn reissue(&mut self, node: NodeIndex, now: Timestamp) -> Generation {
        let generation = &mut self.nodes[node].generation;
        *generation = generation.next(self.term, now);
        self.newest_generation = self.newest_generation.max(*generation);
        self.changes.push(Change::Generation(node));
        *generation
    }

    /// The GPU's demand has changed, so its grant may change with the next fit.
    pub fn mark_waiting(&mut self, slot: GpuSlot) {
        let entry = self.of_mut(slot);
        if entry.grant.is_some() {
            entry.reason = Reason::Waiting;
        }
    }

    /// Makes the next [`Gate::issue_grants`] look at this node's GPUs again.
    pub fn reconsider(&mut self, node: NodeIndex) {
        self.stale_nodes.insert(node);
    }

    pub fn reconsider_all(&mut self) {
        self.is_stale = true;
    }

    pub fn note_backlog(&mut self, timing: &Timing, now: Timestamp) {
        self.allowances.note_backlog(timing, now);
    }

    /// Whether a node that was to confirm something by this deadline has missed it.
    pub fn is_missed(&self, deadline: Timestamp, now: Timestamp) -> bool {
        self.allowances.is_missed(deadline, now)
    }

    pub fn pause_raises(&mut self, until: Timestamp) {
        self.allowances.pause_raises(until);
    }

    pub fn follow_step(&mut self, step: ClockStep) {
        self.allowances.follow_step(step);
        self.next_deadline += step;
        for gpu in self.nodes.iter_mut().flat_map(|node| &mut node.gpus) {
            gpu.lower_by += step;
        }
    }

    /// Ends the pauses that are over. Returns the nodes whose GPUs have just missed their deadline to lower.
    pub fn tick<'a>(&mut self, nodes: &'a Nodes, now: Timestamp) -> Vec<&'a str> {
        if self.allowances.end_warm_up(nodes, now) {
            self.is_stale = true;
            self.changes.push(Change::Constraints);
        }
        self.is_stale |= self.allowances.end_pause(now);
        let mut overdue = Vec::new();
        if self
            .next_deadline
            .is_some_and(|deadline| self.is_missed(deadline, now))
            && self.allowances.do_deadlines_count(now)
        {
            self.is_stale = true;
            for node in nodes.iter() {
                for (slot, _) in node.slots() {
                    if self
                        .of(slot)
                        .lower_by
                        .is_some_and(|deadline| self.is_missed(deadline, now))
                    {
                        let entry = self.of_mut(slot);
                        entry.is_overdue = true;
                        entry.lower_by = None;
                        overdue.push(node.name.as_str());
                        self.changes.push(Change::Constraints);
                    }
                }
            }
        }
        overdue
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}

fn maximum_of(gpu: &GpuEntry) -> Watts {
    gpu.info.range.map(|range| range.max).unwrap_or_default()
}
