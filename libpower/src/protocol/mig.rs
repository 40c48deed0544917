//! `gpupower mig set`: its request, its plan and its results.

use serde::{Deserialize, Serialize};

use super::operation::OperationStatus;
use crate::gpu::mig::ChangeId;
use crate::units::{JobId, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MigRequest {
    /// Partitions on each GPU. Zero turns MIG off.
    pub count: u32,
    /// Absent means every node that has GPUs.
    #[serde(default)]
    pub nodes: Option<Vec<String>>,
    /// Leaves the changed nodes drained, so that Slurm's files can be updated before the next job.
    #[serde(default)]
    pub keep_drained: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MigPlan {
    pub count: u32,
    pub nodes: Vec<NodePlan>,
    /// The jobs and admins' groups that have any of the GPUs.
    pub jobs: Vec<JobId>,
    pub groups: Vec<String>,
    /// Why the plan cannot be carried out now.
    pub refusal: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct NodePlan {
    pub node: String,
    pub gpus: usize,
    /// Each GPU's layout, such as `whole` or `2 x 3g.40gb`.
    pub from: String,
    pub to: String,
    /// Why the node is left out, with the remedy.
    pub obstacle: Option<String>,
}

impl MigPlan {
    pub fn nodes_to_change(&self) -> impl Iterator<Item = &String> {
        let able = self.nodes.iter().filter(|node| node.obstacle.is_none());
        able.map(|node| &node.node)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum MigPhase {
    Draining,
    Partitioning,
    Resuming,
    Finished,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MigChangeView {
    pub id: ChangeId,
    pub count: u32,
    pub who: String,
    pub started_ms: Timestamp,
    pub phase: MigPhase,
    /// Every node has its result, and the drain is undone or `slurm_trouble` says why not.
    pub completed: bool,
    pub status: OperationStatus,
    /// The server goes on trying to resume the nodes.
    pub slurm_trouble: Option<String>,
    /// The changed nodes are left drained on purpose.
    pub keep_drained: bool,
    pub nodes: Vec<NodeResult>,
    /// Slurm's lines for the nodes that are done, once the change is completed.
    pub lines: ConfLines,
    /// What an admin has yet to do, as sentences.
    #[serde(default)]
    pub next_steps: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct NodeResult {
    pub node: String,
    pub result: NodeVerdict,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum NodeVerdict {
    Pending,
    Done,
    NeedsReset,
    Failed,
    /// The plan left it out.
    Skipped,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ConfLines {
    pub slurm_conf: Vec<String>,
    pub gres_conf: Vec<String>,
    /// The lines that they take the place of, as `FILE:LINE`.
    pub replaces: Vec<String>,
    pub notes: Vec<String>,
}
