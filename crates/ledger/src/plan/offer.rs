//! How many watts the budget has for jobs that wait in Slurm's queue, and how many each running job takes.
//!
//! Both count from the GPUs' minimum limits, since an idle GPU gives up all the rest.

use std::collections::{BTreeSet, HashMap};

use libpower::effective::EffectiveRequest;
use libpower::protocol::sync::Mode;
use libpower::run::GroupId;
use libpower::topology::{DomainId, Loads, NodeId};
use libpower::units::Watts;

use super::demand::watts_to_start;
use crate::Ledger;
use crate::cluster::Cluster;
use crate::loads::{loads_with_full_nodes, node_loads};
use crate::node_index::GpuSlot;
use crate::nodes::NodeEntry;

/// The load on each node that is no job's to take.
pub struct StandingLoads {
    watts: Vec<f64>,
    /// The nodes under a limit, each with the most that its GPUs could add.
    spans: Vec<(NodeId, Watts)>,
}

pub struct Offer<'a> {
    ledger: &'a Ledger,
    /// The domains that have a limit now, or will have one.
    limited: BTreeSet<DomainId>,
}

impl<'a> Offer<'a> {
    pub fn new(ledger: &'a Ledger, cut_domains: impl Iterator<Item = DomainId>) -> Offer<'a> {
        let limits = (0..).map(DomainId).zip(ledger.cluster.site.limits());
        let limited = limits.filter(|(_, limit)| limit.is_finite());
        let limited = limited.map(|(id, _)| id).chain(cut_domains).collect();
        Offer { ledger, limited }
    }

    fn is_limited(&self, node: &NodeEntry) -> bool {
        let site = &self.ledger.cluster.site;
        site.lies_under(node.topology_id, &self.limited)
    }

    /// Whether a job on this node could be short of power, and so should wait for it.
    pub fn is_rationed(&self, node: &NodeEntry) -> bool {
        self.is_limited(node) && self.ledger.cluster.mode_of(node) == Mode::Enforce
    }

    /// The job on a GPU, and the watts that it holds there.
    fn job_on(&self, slot: GpuSlot) -> Option<(GroupId, Watts)> {
        let cluster = &self.ledger.cluster;
        let demand = self.ledger.plan.of(slot).demand?;
        let run = &cluster.jobs.get(demand.group)?.run;
        let gpu = &cluster.nodes[slot];
        let asked = EffectiveRequest::of_job(run.request, &run.job_policy);
        let bounds = cluster.bounds_for(&cluster.nodes[slot.0], gpu, asked)?;
        // A step may lower the floor for a while, and the job needs it back afterwards.
        let needed = watts_to_start(cluster, run, gpu, bounds).max(demand.floor);
        Some((run.id, needed.above(bounds.range.min)))
    }

    pub fn watts_of_jobs(&self) -> HashMap<GroupId, Watts> {
        let mut watts = HashMap::<GroupId, Watts>::new();
        let nodes = self.ledger.cluster.nodes.present();
        for node in nodes.filter(|node| self.is_rationed(node)) {
            for (job, held) in node.slots().filter_map(|(slot, _)| self.job_on(slot)) {
                watts.entry(job).or_default().0 += held.0;
            }
        }
        watts
    }

    fn minimum(&self, slot: GpuSlot) -> Watts {
        match self.ledger.cluster.nodes[slot].info.range {
            Some(range) => range.min,
            None => self.ledger.gate.of(slot).charge,
        }
    }

    fn standing_load(&self, slot: GpuSlot) -> Watts {
        let Ledger {
            cluster,
            plan,
            gate,
            ..
        } = self.ledger;
        let solver = plan.solver(cluster, gate);
        if let Some(charge) = solver.fixed_load(slot, &[Mode::Enforce]) {
            return match self.job_on(slot) {
                // Its job's licence covers this part already.
                Some((_, held)) if self.is_rationed(&cluster.nodes[slot.0]) => {
                    charge.above(held).max(self.minimum(slot))
                }
                _ => charge,
            };
        }
        match plan.of(slot).demand {
            Some(demand) if cluster.groups.get(demand.group).is_some() => demand.floor,
            _ => self.minimum(slot),
        }
    }

    /// With fixed loads and admins' groups as they are now. Absent where no job need wait.
    pub fn present_loads(&self) -> Option<StandingLoads> {
        let cluster = &self.ledger.cluster;
        if !cluster.nodes.iter().any(|node| self.is_rationed(node)) {
            return None;
        }
        let full = cluster.maintenance.making_room();
        let watts = loads_with_full_nodes(cluster, &full, |slot| self.standing_load(slot)).watts;
        let spans = self.spans(|node| self.is_rationed(node));
        Some(StandingLoads { watts, spans })
    }

    /// With every GPU at its minimum. Absent until a node under a limit has told of its GPUs.
    pub fn least_loads(&self) -> Option<StandingLoads> {
        let cluster = &self.ledger.cluster;
        let mut watts = node_loads(cluster, |slot| self.minimum(slot)).watts;
        // A node that has not reported yet may turn out to need far less than it is charged.
        let unheard = cluster.nodes.present().filter(|node| node.driver.is_none());
        for id in unheard.filter_map(|node| node.topology_id) {
            watts[id.index()] = cluster.site.topology().nodes()[id.index()].base_w;
        }
        let spans = self.spans(|node| self.is_limited(node));
        let has_gpus = spans.iter().any(|(_, span)| *span > Watts(0));
        has_gpus.then_some(StandingLoads { watts, spans })
    }

    fn spans(&self, counts: impl Fn(&NodeEntry) -> bool) -> Vec<(NodeId, Watts)> {
        let cluster = &self.ledger.cluster;
        let mut spans = Vec::new();
        for node in cluster.nodes.iter().filter(|node| counts(node)) {
            let Some(id) = node.topology_id else { continue };
            let bounds = node.gpus.iter().flat_map(|it| cluster.bounds_of(node, it));
            spans.push((id, bounds.map(|it| it.ceiling.above(it.range.min)).sum()));
        }
        spans
    }
}

impl StandingLoads {
    /// The most that jobs can add under these limits, if they land where there is room.
    pub fn room(&self, cluster: &Cluster, limits: &[f64]) -> Watts {
        let mut loads = Loads::new(cluster.site.topology(), limits, &self.watts);
        let mut taken = Vec::with_capacity(self.spans.len() + 1);
        for (node, span) in &self.spans {
            let watts = loads.room_for(*node).min(*span);
            loads.add(*node, watts.as_f64());
            taken.push(watts);
        }
        // What is spare even then counts too, so that an ample budget holds no estimate back.
        let spare = self.spans.iter().map(|(node, _)| loads.room_for(*node));
        taken.extend(spare.min().filter(|spare| spare.0 < u32::MAX));
        taken.into_iter().sum()
    }
}
