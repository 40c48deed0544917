//! What the budget without a file leaves to the GPUs.

use libpower::hostlist::fold;
use libpower::protocol::settings::BudgetView;
use libpower::protocol::sync::Mode;
use libpower::units::{Timestamp, Watts};

use super::domains::default_floor;
use crate::Ledger;
use crate::cluster::Cluster;
use crate::gpu_ref::gpus_of;
use crate::loads::node_loads;

/// Absent where there is no budget, or a topology file gives it.
pub fn budget(ledger: &Ledger, now: Timestamp) -> Option<BudgetView> {
    budget_in(ledger, &ledger.cluster, now)
}

/// `cluster` may be a copy of the ledger's, with another budget.
pub fn budget_in(ledger: &Ledger, cluster: &Cluster, now: Timestamp) -> Option<BudgetView> {
    let budget = cluster.site.settings().budget?;
    let in_force = Watts(*cluster.site.limits_in_force().first()? as u32);
    let charges = node_loads(cluster, |slot| ledger.gate.of(slot).charge).watts;
    let (mut names, mut unreported, mut not_enforced) = (Vec::new(), Vec::new(), Vec::new());
    let (mut floors, mut site_limits, mut unreported_w) = (Vec::new(), Vec::new(), 0.0);
    for node in cluster.nodes.present() {
        let Some(id) = node.topology_id else { continue };
        names.push(&node.name);
        if node.driver.is_none() {
            unreported.push(&node.name);
            unreported_w += charges[id.index()] - budget.base_load_w.as_f64();
        } else if !cluster.agent_is_alive(node, now) || cluster.mode_of(node) != Mode::Enforce {
            not_enforced.push(&node.name);
        }
        for gpu in gpus_of(ledger, node) {
            floors.push(default_floor(cluster, gpu));
            let bounds = cluster.bounds_of(node, gpu.entry);
            site_limits.push(bounds.map_or(gpu.gate.charge, |bounds| bounds.ceiling));
        }
    }
    let base_loads = Watts(budget.base_load_w.0.saturating_mul(names.len() as u32));
    let gpu_share_w = budget.limit_w.above(base_loads);
    let floors_w: Watts = floors.into_iter().sum();
    let floors_fit = if floors_w > gpu_share_w {
        Some(false)
    } else if floors_w.as_f64() + unreported_w <= gpu_share_w.as_f64() {
        Some(true)
    } else {
        None
    };
    Some(BudgetView {
        limit_w: budget.limit_w,
        cut_to_w: (in_force < budget.limit_w).then_some(in_force),
        base_load_w: budget.base_load_w,
        node_count: names.len(),
        nodes: fold(names),
        gpu_share_w,
        gpus: site_limits.len(),
        site_limits_w: site_limits.into_iter().sum(),
        floors_w,
        floors_fit,
        unreported: fold(unreported),
        unreported_w: Watts(unreported_w as u32),
        not_enforced: fold(not_enforced),
    })
}
