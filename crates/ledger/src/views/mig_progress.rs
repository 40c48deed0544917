//! How far a change of the partition count has come, and how it went on each node.

use libpower::gpu::DetectedGpu;
use libpower::gpu::mig::{ChangeId, MigOutcome};
use libpower::hostlist::fold;
use libpower::protocol::mig::{ConfLines, MigChangeView, MigPhase, NodeResult, NodeVerdict};
use libpower::protocol::operation::OperationStatus;
use libpower::text::count;

use super::mig_plan::present_layout;
use crate::nodes::NodeEntry;
use crate::partitioning::MigStage;
use crate::{Ledger, Result};

/// Whether a change is in progress, and not merely waiting for Slurm to come back.
pub fn is_partitioning(ledger: &Ledger) -> bool {
    let change = ledger.partitioning.open_change();
    change.is_some_and(|change| change.slurm_trouble.is_none())
}

/// The change in progress, with the nodes that are to be drained or, once it is over, resumed.
pub fn mig_work(ledger: &Ledger) -> Option<(ChangeId, MigPhase, Vec<String>)> {
    let change = ledger.partitioning.open_change()?;
    let mut names = Vec::new();
    if change.phase != MigPhase::Partitioning {
        for node in ledger.cluster.nodes.in_natural_order() {
            let is_ours_to_change = match ledger.partitioning.stage_of(node) {
                None | Some(MigStage::LeftOut(_)) => false,
                Some(MigStage::Ended(MigOutcome::Done | MigOutcome::NeedsReset(_))) => {
                    !change.keep_drained
                }
                Some(_) => true,
            };
            if is_ours_to_change && !ledger.partitioning.may_lack_devices(node) {
                names.push(node.name.clone());
            }
        }
    }
    Some((change.layout.change, change.phase, names))
}

/// The last change, without its `lines`. With an id, it must be that one.
pub fn mig_change(ledger: &Ledger, id: Option<ChangeId>) -> Result<MigChangeView> {
    let Some(change) = ledger.partitioning.last_change() else {
        refuse!("no partitions have been set yet; `gpupower mig set` does that");
    };
    if id.is_some_and(|id| id != change.layout.change) {
        refuse!("a later change has taken this one's place; `gpupower events` has its result");
    }
    let mut nodes = Vec::new();
    for node in ledger.cluster.nodes.in_natural_order() {
        let Some(stage) = ledger.partitioning.stage_of(node) else {
            continue;
        };
        let mut result = result_of(node, stage, change.layout.count);
        if ledger.partitioning.may_lack_devices(node) {
            result.message = format!(
                "{}. The node stays drained, because jobs might find no device there. Once it has \
                 devices, run `scontrol update NodeName={} State=RESUME`",
                result.message.trim_end_matches('.'),
                node.name
            );
        }
        nodes.push(result);
    }
    let mut status = match &change.refusal {
        Some(refusal) => OperationStatus::failed(refusal),
        None => status_of(&nodes),
    };
    status.ok &= change.slurm_trouble.is_none();
    Ok(MigChangeView {
        id: change.layout.change,
        count: change.layout.count,
        who: change.who.clone(),
        started_ms: change.started,
        phase: change.phase,
        completed: !is_partitioning(ledger),
        status,
        slurm_trouble: change.slurm_trouble.clone(),
        keep_drained: change.keep_drained,
        nodes,
        lines: ConfLines::default(),
        next_steps: Vec::new(),
    })
}

/// The GPUs of the nodes on which a change is done.
pub fn partitioned_nodes(
    ledger: &Ledger,
    change: &MigChangeView,
) -> Vec<(String, Vec<DetectedGpu>)> {
    let mut partitioned = Vec::new();
    for result in &change.nodes {
        if result.result == NodeVerdict::Done
            && let Some(node) = ledger.cluster.nodes.named(&result.node)
        {
            let gpus = node.gpus.iter().map(|gpu| gpu.info.detected());
            partitioned.push((node.name.clone(), gpus.collect()));
        }
    }
    partitioned
}

fn result_of(node: &NodeEntry, stage: &MigStage, partitions: u32) -> NodeResult {
    let (result, message) = match stage {
        MigStage::Queued => (NodeVerdict::Pending, "being drained".to_owned()),
        MigStage::Called(_) => (NodeVerdict::Pending, "waiting for its agent".to_owned()),
        MigStage::Ordered(_) => (NodeVerdict::Pending, "being changed".to_owned()),
        MigStage::LeftOut(why) => (NodeVerdict::Skipped, why.clone()),
        MigStage::Ended(MigOutcome::Failed(why)) => (NodeVerdict::Failed, why.clone()),
        MigStage::Ended(MigOutcome::Done) => {
            let gpus = count(node.gpus.len(), "GPU");
            let layout = present_layout(node);
            (NodeVerdict::Done, format!("{gpus}, each {layout}"))
        }
        MigStage::Ended(MigOutcome::NeedsReset(gpus)) => {
            let gpus = Vec::from_iter(gpus.iter().map(ToString::to_string)).join(",");
            let then = if partitions == 0 {
                ""
            } else {
                " The agent then makes the partitions."
            };
            let message = format!(
                "a GPU reset is needed to change the MIG mode: stop what uses the GPUs and run \
                 `nvidia-smi --gpu-reset -i {gpus}`, or reboot the node.{then}"
            );
            (NodeVerdict::NeedsReset, message)
        }
    };
    NodeResult {
        node: node.name.clone(),
        result,
        message,
    }
}

fn status_of(nodes: &[NodeResult]) -> OperationStatus {
    let verdicts = [
        (NodeVerdict::Done, "done on"),
        (NodeVerdict::Pending, "in progress on"),
        (NodeVerdict::NeedsReset, "a GPU reset is needed on"),
        (NodeVerdict::Failed, "failed on"),
        (NodeVerdict::Skipped, "skipped"),
    ];
    let mut parts = Vec::new();
    for (verdict, words) in verdicts {
        let with_verdict = nodes.iter().filter(|node| node.result == verdict);
        let names = fold(with_verdict.map(|node| &node.node));
        if !names.is_empty() {
            parts.push(format!("{words} {names}"));
        }
    }
    OperationStatus {
        diag_msg: parts.join("; "),
        is_partial: false,
        ok: nodes
            .iter()
            .all(|node| matches!(node.result, NodeVerdict::Done | NodeVerdict::Pending)),
    }
}
