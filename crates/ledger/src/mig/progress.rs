//! How far a change of the partition count has come, and how it went on each node.

use libpower::gpu::DetectedGpu;
use libpower::gpu::mig::{ChangeId, MigOutcome};
use libpower::hostlist::fold;
use libpower::protocol::mig::{ConfLines, MigChangeView, NodeResult, NodeVerdict};
use libpower::protocol::operation::OperationStatus;
use libpower::text::count;

use super::Stage;
use super::plan::present_layout;
use crate::node::NodeEntry;
use crate::{Ledger, Refusal};

fn result_of(node: &NodeEntry, stage: &Stage, partitions: u32) -> NodeResult {
    let (result, message) = match stage {
        Stage::Queued => (NodeVerdict::Pending, "being drained".to_owned()),
        Stage::Called(_) => (NodeVerdict::Pending, "waiting for its agent".to_owned()),
        Stage::Ordered(_) => (NodeVerdict::Pending, "being changed".to_owned()),
        Stage::LeftOut(why) => (NodeVerdict::Skipped, why.clone()),
        Stage::Ended(MigOutcome::Failed(why)) => (NodeVerdict::Failed, why.clone()),
        Stage::Ended(MigOutcome::Done) => {
            let gpus = count(node.gpus.len(), "GPU");
            (
                NodeVerdict::Done,
                format!("{gpus}, each {}", present_layout(node)),
            )
        }
        Stage::Ended(MigOutcome::NeedsReset(gpus)) => {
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
    let parts = verdicts.iter().filter_map(|(verdict, words)| {
        let names = fold(
            nodes
                .iter()
                .filter(|it| it.result == *verdict)
                .map(|it| &it.node),
        );
        (!names.is_empty()).then(|| format!("{words} {names}"))
    });
    OperationStatus {
        diag_msg: Vec::from_iter(parts).join("; "),
        ok: nodes
            .iter()
            .all(|it| matches!(it.result, NodeVerdict::Done | NodeVerdict::Pending)),
    }
}

impl Ledger {
    /// The last change, without its `lines`. With an id, it must be that one.
    pub fn mig_change(&self, id: Option<ChangeId>) -> Result<MigChangeView, Refusal> {
        let change = self.site.mig.as_ref().ok_or_else(|| {
            Refusal("no partitions have been set yet; `gpupower mig set` does that".to_owned())
        })?;
        if id.is_some_and(|id| id != change.layout.change) {
            return Err(Refusal(
                "a later change has taken this one's place; `gpupower events` has its result"
                    .into(),
            ));
        }
        let nodes = self.node_order.iter().filter_map(|place| {
            let node = &self.nodes[*place];
            let mut result = result_of(node, node.stage_in(change)?, change.layout.count);
            if node.may_lack_devices(change) {
                result.message = format!(
                    "{}. The node stays drained, because jobs might find no device there. Once it \
                     has devices, run `scontrol update NodeName={} State=RESUME`",
                    result.message.trim_end_matches('.'),
                    node.name
                );
            }
            Some(result)
        });
        let nodes: Vec<NodeResult> = nodes.collect();
        let mut status = change
            .refusal
            .clone()
            .map_or_else(|| status_of(&nodes), OperationStatus::failed);
        status.ok &= change.slurm_trouble.is_none();
        Ok(MigChangeView {
            id: change.layout.change,
            count: change.layout.count,
            who: change.who.clone(),
            started_ms: change.started,
            phase: change.phase,
            completed: !self.is_partitioning(),
            status,
            slurm_trouble: change.slurm_trouble.clone(),
            keep_drained: change.keep_drained,
            nodes,
            lines: ConfLines::default(),
        })
    }

    /// The GPUs of the nodes on which a change is done.
    pub fn partitioned_nodes(&self, change: &MigChangeView) -> Vec<(String, Vec<DetectedGpu>)> {
        let done = change
            .nodes
            .iter()
            .filter(|it| it.result == NodeVerdict::Done);
        let nodes = done.filter_map(|it| self.node_named(&it.node));
        let gpus = |node: &NodeEntry| node.gpus.iter().map(|gpu| gpu.info.detected()).collect();
        nodes.map(|node| (node.name.clone(), gpus(node))).collect()
    }
}
