//! How a change went on one node, judged by what the node has read back.

use libpower::allocation::summary;
use libpower::policy::profiles_to_enforce;
use libpower::protocol::operation::{GpuPolicyResult, Operation, OperationStatus};
use libpower::protocol::sync::{Generation, Mode};
use libpower::units::Timestamp;

use super::tracked::Awaited;
use crate::Ledger;
use crate::gpu_ref::{GpuRef, gpus_of};
use crate::nodes::{GpuEntry, NodeEntry, Nodes};
use crate::reason::Reason;

/// What a change is judged by, beyond its having been read back.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// It sets a mode, so it need not reach any GPU.
    Mode,
    /// It changes how the watts are shared, as a cut does, so a job beneath its target is no failing of it.
    Budget,
    /// It asks for settings, and falls short if the GPUs do not have them.
    Settings,
    /// The same, but it is undone if it falls short.
    StrictSettings,
}

/// Absent while the result is not yet known.
pub fn status(
    ledger: &Ledger,
    awaited: &Awaited,
    generation: Generation,
    goal: Goal,
    now: Timestamp,
) -> Option<OperationStatus> {
    let is_strict = goal == Goal::StrictSettings;
    let node = &ledger.cluster.nodes[awaited.node];
    if node.absent {
        let why = "the node is powered down or forgotten";
        return Some(if is_strict {
            OperationStatus::failed(why)
        } else {
            OperationStatus::partial(format!("{why}; the change applies when it is back"), false)
        });
    }
    if ledger.cluster.maintenance.is_handed_over(node.index) {
        let why = "the node is in maintenance, and gpupower leaves its GPUs alone";
        return Some(OperationStatus::partial(why, is_strict));
    }
    if !expects_agent(ledger, node, now) {
        let then = if is_strict {
            "try again"
        } else {
            "the change applies"
        };
        return Some(OperationStatus::failed(format!(
            "no agent is reporting; start `gpupower-hook agent` there, and {then}"
        )));
    }
    let gpus =
        Vec::from_iter(gpus_of(ledger, node).filter(|gpu| awaited.includes(gpu.entry.info.index)));
    let acknowledged = ledger.gate.acknowledged(node.index);
    let mut gated_gpus = gpus.iter().map(|gpu| gpu.gate);
    if acknowledged < generation
        || gated_gpus.any(|it| acknowledged < it.granted_in || it.reason == Reason::Waiting)
    {
        return None;
    }
    if let Some(problem) = node.problem.clone().or(gpus.iter().find_map(fault_of)) {
        return Some(OperationStatus::failed(problem));
    }
    // Between two steps of a hook, a node can have stored a grant that it has not yet written.
    let mut granted = gpus.iter().filter(|gpu| gpu.gate.grant.is_some());
    if granted.any(|gpu| gpu.gate.grant != gpu.entry.configured()) {
        return None;
    }
    let mode = ledger.cluster.mode_of(node);
    if mode != Mode::Enforce && goal == Goal::Mode {
        return Some(OperationStatus::ok(format!("the node is in {mode} mode")));
    }
    if mode != Mode::Enforce {
        let why = format!(
            "no GPU was changed, because the node is in {mode} mode; `gpupower mode enforce` applies it"
        );
        return Some(OperationStatus::partial(why, false));
    }
    let shortcomings = gpus
        .iter()
        .filter_map(|gpu| Some((shortcoming_of(gpu)?, gpu.entry.info.index)));
    let shortcomings = summary::by_gpus(shortcomings);
    if shortcomings.is_empty() || matches!(goal, Goal::Mode | Goal::Budget) {
        return Some(OperationStatus::ok("applied, and read back from the GPUs"));
    }
    Some(OperationStatus::partial(shortcomings.join("; "), is_strict))
}

pub fn expects_agent(ledger: &Ledger, node: &NodeEntry, now: Timestamp) -> bool {
    ledger.cluster.agent_is_alive(node, now) || node.has_agent && ledger.gate.is_warming_up()
}

pub fn fault_of(gpu: &GpuRef) -> Option<String> {
    let fault = gpu.entry.state.fault.as_ref()?;
    Some(format!("GPU {}: {fault}", gpu.entry.info.index))
}

fn shortcoming_of(gpu: &GpuRef) -> Option<String> {
    let info = &gpu.entry.info;
    if let Some(demand) = gpu.plan.demand
        && !matches!(gpu.gate.reason, Reason::Satisfied | Reason::Steered)
    {
        let (level, target, cause) = (gpu.level(), demand.target, gpu.cause());
        return Some(format!(
            "the limit is {level} instead of {target} ({cause})"
        ));
    }
    let of_group = gpu.group_profiles();
    if let Some(allocated) = gpu.allocations().find_map(|it| it.gpu(&info.uuid)) {
        // A job's own profiles come first, and what it lacks is not the group's failing.
        if of_group.is_some() {
            return None;
        }
        return allocated.warnings.first().cloned();
    }
    let mut wanted = of_group.unwrap_or_default();
    if wanted.is_empty() {
        wanted = gpu.node.preset_of(info.index).profiles;
    }
    let missing =
        profiles_to_enforce(info, wanted).without(gpu.entry.state.reading?.enforced_profiles);
    if missing.is_empty() {
        return info
            .clamping_of(gpu.node.preset_of(info.index).cap?)
            .filter(|_| gpu.plan.demand.is_none());
    }
    Some(format!(
        "{missing} is not enforced; `gpupower profiles` shows what {} offers",
        info.model
    ))
}

/// The results of `gpu-policy`, with what was read back in place of what was planned.
pub fn gpu_results(nodes: &Nodes, operation: &Operation) -> Vec<GpuPolicyResult> {
    let mut results = operation.results.clone();
    for result in &mut results {
        let gpu = nodes
            .named(&result.resource_name)
            .and_then(|node| node.gpu(result.gpu_id));
        let limit = gpu.and_then(GpuEntry::configured).unwrap_or_default();
        if let Some(status) = operation.node_statuses.get(&result.resource_name)
            && limit != result.set_limit
        {
            result.ok = status.ok;
            result.set_limit = limit;
            result.diag_msg.clone_from(&status.diag_msg);
        }
    }
    results
}
