//! Hands the idle GPUs and the watts that no job wants to `libpower::fit::idle`, and says when to even them out.

use std::time::Duration;

use libpower::fit::idle::{IdleGpu, rest};
use libpower::protocol::sync::Mode;
use libpower::units::{Timestamp, Watts};

use super::GpuPlan;
use crate::cluster::Cluster;
use crate::gate::Gate;
use crate::loads::loads_with_full_nodes;
use crate::node_index::{GpuSlot, PerNode};

/// Idle GPUs are evened out once no job has started or ended for this long, since the next would undo it.
const CALM: Duration = Duration::from_secs(5);
/// On a cluster that is never calm, they wait no longer than this.
const LONGEST_UNEVEN: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct IdleSchedule {
    has_new_demands: bool,
    last_new_demands: Option<Timestamp>,
    uneven_since: Option<Timestamp>,
    is_due: bool,
}

impl IdleSchedule {
    pub fn note_new_demands(&mut self) {
        self.has_new_demands = true;
    }

    pub fn note_new_limits(&mut self) {
        self.is_due = true;
    }

    pub fn tick(&mut self, now: Timestamp) {
        self.is_due |= self.uneven_since.is_some() && self.may_even_out(now);
    }

    fn may_even_out(&self, now: Timestamp) -> bool {
        self.last_new_demands
            .is_none_or(|then| has_passed(CALM, then, now))
            || self
                .uneven_since
                .is_some_and(|then| has_passed(LONGEST_UNEVEN, then, now))
    }

    /// Sets `resting` on every idle GPU that can move, if that is due. Returns whether it was.
    pub fn apply(
        &mut self,
        cluster: &Cluster,
        gate: &Gate,
        plans: &mut PerNode<Vec<GpuPlan>>,
        now: Timestamp,
    ) -> bool {
        if !std::mem::take(&mut self.is_due) {
            return false;
        }
        if std::mem::take(&mut self.has_new_demands) {
            self.last_new_demands = Some(now);
        }
        let site = &cluster.site;
        let full = cluster.maintenance.making_room();
        let fixed =
            loads_with_full_nodes(cluster, &full, |slot| match planned(cluster, plans, slot) {
                Some(_) if plans[slot].demand.is_none() => Watts(0),
                Some(watts) => watts,
                None => gate.of(slot).charge,
            });
        let blocked = site.limited_domains_above(&fixed.unknown, site.limits());
        let (mut slots, mut gpus) = (Vec::new(), Vec::new());
        for node in cluster.nodes.iter() {
            let Some(id) = node.topology_id else { continue };
            let is_blocked = site.lies_under(node.topology_id, &blocked);
            let is_beside_raise = node.slots().any(|(slot, gpu)| {
                plans[slot].demand.is_some()
                    && planned(cluster, plans, slot) > Some(gate.of(slot).level(gpu))
            });
            for (slot, gpu) in node.slots() {
                if plans[slot].demand.is_none()
                    && let Some(minimum) = planned(cluster, plans, slot)
                    && let Some(ceiling) = cluster.idle_limit(node, gpu)
                {
                    let level = gate.of(slot).level(gpu).max(minimum);
                    slots.push(slot);
                    gpus.push(IdleGpu {
                        node: id,
                        minimum,
                        ceiling: if is_blocked {
                            ceiling.min(level)
                        } else {
                            ceiling
                        },
                        level,
                        // A drained node starts no job, and is likely to fall silent.
                        is_out_of_reach: !node.has_agent || node.is_drained,
                        is_beside_raise,
                    });
                }
            }
        }
        let resting = rest(
            site.topology(),
            site.limits(),
            &fixed.watts,
            &gpus,
            self.may_even_out(now),
        );
        for (slot, limit) in slots.into_iter().zip(resting.limits) {
            plans[slot].resting = Some(limit);
        }
        if resting.is_uneven {
            self.uneven_since.get_or_insert(now);
        } else {
            self.uneven_since = None;
        }
        true
    }
}

/// The higher of the fitted and the steered limit, since a loan can be called in at any time. An idle GPU is
/// fitted at its minimum, and fixed load not at all.
fn planned(cluster: &Cluster, plans: &PerNode<Vec<GpuPlan>>, slot: GpuSlot) -> Option<Watts> {
    if cluster.mode_of(&cluster.nodes[slot.0]) != Mode::Enforce {
        return None;
    }
    let fitted = plans[slot].fitted?;
    Some(
        fitted
            .watts
            .max(plans[slot].steered.unwrap_or(fitted).watts),
    )
}

/// A time in the future comes from a clock that was set back.
fn has_passed(span: Duration, then: Timestamp, now: Timestamp) -> bool {
    now < then || now.since(then) >= span
}
