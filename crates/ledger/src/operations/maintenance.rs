//! How the start or the end of a maintenance went on one node.

use libpower::protocol::maintenance::MaintenanceStage;
use libpower::protocol::operation::OperationStatus;
use libpower::protocol::sync::Generation;
use libpower::units::Timestamp;

use super::read_back::{self, Goal};
use super::tracked::Awaited;
use crate::Ledger;
use crate::gpu_ref::gpus_of;
use crate::nodes::NodeEntry;

pub const MAINTENANCE_START: &str = "maintenance-start";
pub const MAINTENANCE_END: &str = "maintenance-end";

/// Absent while the result is not yet known.
pub fn start_status(
    ledger: &Ledger,
    awaited: &Awaited,
    generation: Generation,
    deadline: Timestamp,
    now: Timestamp,
) -> Option<OperationStatus> {
    let node = &ledger.cluster.nodes[awaited.node];
    let why = match ledger.cluster.maintenance.stage_of(node.index) {
        Some(MaintenanceStage::HandedOver) => {
            return handover_status(ledger, node, generation, now);
        }
        Some(MaintenanceStage::MakingRoom) if now < deadline => return None,
        Some(MaintenanceStage::MakingRoom) => {
            "other GPUs are still being lowered; start no work until `gpupower status` shows the \
             node handed over"
        }
        Some(MaintenanceStage::Suspended) => {
            "its maintenance is suspended until the budget has room for it"
        }
        None => "it was not handed over; `gpupower events` says why",
    };
    Some(OperationStatus::failed(why))
}

fn handover_status(
    ledger: &Ledger,
    node: &NodeEntry,
    generation: Generation,
    now: Timestamp,
) -> Option<OperationStatus> {
    if !read_back::expects_agent(ledger, node, now) {
        let mut states = node.gpus.iter().map(|gpu| &gpu.state);
        if states.all(|state| state.is_handed_over || state.found_limit.is_none()) {
            return Some(OperationStatus::ok(
                "it has its room, and no agent runs there",
            ));
        }
        return Some(OperationStatus::failed(
            "it is in maintenance and has its room, but no agent is reporting to put its GPUs back \
             as found; start `gpupower-hook agent` there, or run `gpupower-hook restore`",
        ));
    }
    if ledger.gate.acknowledged(node.index) < generation {
        return None;
    }
    if node.problem.is_none() && !node.has_let_go() {
        return None;
    }
    let fault = gpus_of(ledger, node).find_map(|gpu| read_back::fault_of(&gpu));
    if let Some(problem) = node.problem.clone().or(fault) {
        return Some(OperationStatus::failed(format!(
            "it is in maintenance and has its room, but is not wholly as found: {problem}"
        )));
    }
    let mut jobs = ledger.cluster.jobs.on(node.index).allocations();
    Some(OperationStatus::ok(if jobs.next().is_some() {
        "its GPUs are as found, and the agent lets go of NVML once no job runs there"
    } else {
        "its GPUs are as found, and the agent has let go of NVML"
    }))
}

/// It names the site limits that are beneath the default, since the engineer may have left one by mistake.
pub fn end_status(
    ledger: &Ledger,
    awaited: &Awaited,
    generation: Generation,
    now: Timestamp,
) -> Option<OperationStatus> {
    let node = &ledger.cluster.nodes[awaited.node];
    let mut status = read_back::status(ledger, awaited, generation, Goal::Budget, now)?;
    if status.ok && !node.absent && node.gpus.iter().any(|gpu| gpu.state.is_handed_over) {
        return None;
    }
    for gpu in &node.gpus {
        if let (Some(site), Some(default)) = (gpu.state.site_limit(), gpu.info.default_limit)
            && site < default
        {
            let index = gpu.info.index;
            status.diag_msg += &format!(
                "; GPU {index} has a site limit of {site}, beneath its default of {default}"
            );
        }
    }
    Some(status)
}
