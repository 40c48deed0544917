//! Shows without a fit that a job would get its targets, which is the usual case and takes a fraction of the time.

use libpower::protocol::sync::Mode;
use libpower::run::Run;
use libpower::topology::Loads;
use libpower::units::Watts;

use super::solve::Solver;
use super::{Reservations, WhatIf};
use crate::Ledger;
use crate::loads::loads_with_full_nodes;
use crate::node_index::GpuSlot;

/// Whether its targets fit beside the most that any other GPU could keep from it. If not, only a fit can tell.
pub fn surely_has_room(ledger: &Ledger, run: &Run, reservations: &Reservations) -> bool {
    let solver = WhatIf::JobStarts(run, reservations).solver(ledger);
    let cluster = &ledger.cluster;
    for (node, uuids) in reservations {
        for (slot, _) in uuids.iter().filter_map(|it| cluster.nodes[*node].find(it)) {
            if !depends_only_on_domains(&solver, slot, run) {
                return false;
            }
        }
    }
    let full = cluster.maintenance.making_room();
    let most = loads_with_full_nodes(cluster, &full, |slot| kept_from(&solver, slot, run));
    let mut loads = Loads::new(cluster.site.topology(), solver.limits(), &most.watts);
    let mut ids = reservations
        .keys()
        .filter_map(|it| cluster.nodes[*it].topology_id);
    most.unknown.is_empty() && ids.all(|id| loads.try_add(id, 0.0).is_ok())
}

/// A pool's budget or an admin's group could hold the GPU back too.
fn depends_only_on_domains(solver: &Solver, slot: GpuSlot, run: &Run) -> bool {
    let Some(demand) = solver.plan_of(slot).demand else {
        return false;
    };
    (demand.group, demand.priority, demand.pool) == (run.id, run.priority, None)
        && solver.fixed_load(slot, &[Mode::Enforce]).is_none()
}

/// A less important GPU keeps no more than its floor, and an idle one only its minimum.
fn kept_from(solver: &Solver, slot: GpuSlot, run: &Run) -> Watts {
    if let Some(charge) = solver.fixed_load(slot, &[Mode::Enforce]) {
        return charge;
    }
    match solver.plan_of(slot).demand {
        Some(demand) if demand.priority.0 > run.priority.0 => demand.floor,
        Some(demand) => demand.target,
        None => solver.cluster.nodes[slot]
            .info
            .range
            .map_or(Watts(0), |range| range.min),
    }
}
