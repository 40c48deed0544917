//! `gpupower mig set`: one change at a time, stored at every step so that a restart goes on with it.
//!
//! The server drains the nodes in Slurm and looks for jobs once more. A node then gets its order only after
//! its agent has answered, so that a dead one is given up quickly. When every node has a result, the server
//! undoes its drain.

use std::time::Duration;

use libpower::clock::ClockStep;
use libpower::gpu::mig::{ChangeId, Layout, MigDesired, MigOutcome, TIME_PER_GPU};
use libpower::protocol::mig::{MigPhase, MigRequest};
use libpower::protocol::obstacle::Obstacle;
use libpower::units::Timestamp;
use serde::{Deserialize, Serialize};

use crate::change::Change;
use crate::node_index::{NodeIndex, PerNode};
use crate::nodes::{NodeEntry, Nodes};
use crate::{Actor, Result};

#[cfg(test)]
mod tests;

const TIME_TO_ANSWER: Duration = Duration::from_secs(15);
const UNFINISHED: &str = "the agent did not finish in time, so the GPUs may be half changed; look at \
                          them with `gpupower-hook probe`, and run the command again";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MigChange {
    pub layout: Layout,
    pub who: String,
    pub started: Timestamp,
    pub keep_drained: bool,
    pub phase: MigPhase,
    /// Why no node was changed.
    pub refusal: Option<String>,
    /// Why the drain has not been undone yet.
    pub slurm_trouble: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NodeMig {
    /// The layout that the node restores after a reboot.
    standing: Option<Layout>,
    /// The node's part in the last change that named it.
    part: Option<(ChangeId, MigStage)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MigStage {
    Queued,
    /// The server waits for a sign of life from the agent.
    Called(Timestamp),
    Ordered(Timestamp),
    Ended(MigOutcome),
    LeftOut(String),
}

#[derive(Clone, Debug)]
pub struct Partitioning {
    last_change: Option<MigChange>,
    nodes: PerNode<NodeMig>,
    server_started: Timestamp,
    changes: Vec<Change>,
}

impl Partitioning {
    pub fn new(last_change: Option<MigChange>, now: Timestamp) -> Partitioning {
        Partitioning {
            last_change,
            nodes: PerNode::default(),
            server_started: now,
            changes: Vec::new(),
        }
    }

    pub fn load_node(&mut self, node: NodeIndex, mig: NodeMig) {
        self.nodes[node] = mig;
    }

    pub fn follow_step(&mut self, step: ClockStep) {
        self.server_started += step;
        for node in self.nodes.iter_mut() {
            if let Some((_, MigStage::Called(since) | MigStage::Ordered(since))) = &mut node.part {
                *since += step;
            }
        }
    }

    pub fn on(&self, node: NodeIndex) -> &NodeMig {
        &self.nodes[node]
    }

    pub fn last_change(&self) -> Option<&MigChange> {
        self.last_change.as_ref()
    }

    pub fn open_change(&self) -> Option<&MigChange> {
        self.last_change()
            .filter(|change| change.phase != MigPhase::Finished)
    }

    pub fn is_in(&self, phase: MigPhase) -> bool {
        self.last_change()
            .is_some_and(|change| change.phase == phase)
    }

    /// The node's part in the last change, if that names it.
    pub fn stage_of(&self, node: &NodeEntry) -> Option<&MigStage> {
        let (id, stage) = self.nodes[node.index].part.as_ref()?;
        if *id == self.last_change()?.layout.change {
            Some(stage)
        } else {
            None
        }
    }

    /// Whether the last change may have left a GPU in MIG mode without partitions, where CUDA finds no device.
    pub fn may_lack_devices(&self, node: &NodeEntry) -> bool {
        let (Some(change), Some(MigStage::Ended(outcome))) =
            (self.last_change(), self.stage_of(node))
        else {
            return false;
        };
        match outcome {
            MigOutcome::Failed(why) if why == UNFINISHED => true,
            MigOutcome::NeedsReset(_) if change.layout.count == 0 => true,
            _ => {
                let mut unsplit = node.gpus.iter().filter(|gpu| gpu.info.slices.is_empty());
                change.refusal.is_none() && unsplit.any(|gpu| node.is_in_mig_mode(gpu))
            }
        }
    }

    pub fn refuse_while_changing(&self, node: &NodeEntry) -> Result<()> {
        if let Some(MigStage::Queued | MigStage::Called(_) | MigStage::Ordered(_)) =
            self.stage_of(node)
        {
            refuse!(
                "{} is being partitioned; try again when `gpupower mig status` shows that finished",
                node.name
            );
        }
        Ok(())
    }

    pub fn desired(&self, node: &NodeEntry) -> MigDesired {
        let mut desired = MigDesired {
            order: None,
            standing: self.nodes[node.index].standing,
            wants_inventory: node.has_agent && node.mig_inventory.is_none(),
        };
        if let Some(MigStage::Ordered(_)) = self.stage_of(node) {
            desired.order = self.open_change().map(|change| change.layout);
        }
        desired
    }

    /// `nodes` each come with the reason why they are left out, if they are.
    pub fn start(
        &mut self,
        request: &MigRequest,
        nodes: Vec<(NodeIndex, Option<String>)>,
        actor: Actor,
    ) -> ChangeId {
        let last_id = self.last_change().map_or(0, |last| last.layout.change.0);
        let id = ChangeId(actor.now.0.max(last_id + 1));
        for (node, obstacle) in nodes {
            let stage = obstacle.map_or(MigStage::Queued, MigStage::LeftOut);
            self.set_stage(node, id, stage);
        }
        self.last_change = Some(MigChange {
            layout: Layout {
                change: id,
                count: request.count,
            },
            who: actor.name.to_owned(),
            started: actor.now,
            keep_drained: request.keep_drained,
            phase: MigPhase::Draining,
            refusal: None,
            slurm_trouble: None,
        });
        self.changes.push(Change::SiteRow);
        id
    }

    /// Calls the drained nodes, or with a refusal gives them all up.
    pub fn call_nodes(&mut self, nodes: &[NodeIndex], refusal: Option<String>, now: Timestamp) {
        let stage = match refusal {
            Some(_) => MigStage::Ended(MigOutcome::Failed("not changed".to_owned())),
            None => MigStage::Called(now),
        };
        let Some(change) = self.enter(MigPhase::Partitioning) else {
            return;
        };
        change.refusal = refusal;
        let id = change.layout.change;
        for node in nodes {
            self.set_stage(*node, id, stage.clone());
        }
    }

    /// Moves a node on after a report of its agent.
    pub fn hear_agent(&mut self, node: &NodeEntry, now: Timestamp) {
        let mig = &mut self.nodes[node.index];
        let record = node.mig_inventory.as_ref().map(|it| &it.record);
        if let Some(record) = record
            && record.standing > mig.standing
        {
            mig.standing = record.standing;
            self.changes.push(Change::NodeRow(node.index));
        }
        let Some((id, stage)) = &mig.part else { return };
        let next = match (stage, record.and_then(|record| record.last_order.as_ref())) {
            (_, Some((done, outcome))) if done == id => MigStage::Ended(outcome.clone()),
            (MigStage::Called(_), _) => MigStage::Ordered(now),
            _ => return,
        };
        if next != *stage {
            let id = *id;
            self.set_stage(node.index, id, next);
        }
    }

    /// Gives up on nodes that take too long, and moves on when all have a result.
    pub fn tick(&mut self, nodes: &Nodes, now: Timestamp) {
        let Some(MigChange {
            phase: MigPhase::Partitioning,
            layout,
            ..
        }) = self.last_change
        else {
            return;
        };
        let mut awaits_any = false;
        for node in nodes.iter() {
            let (since, time_allowed, failure) = match self.stage_of(node) {
                Some(MigStage::Called(since)) => {
                    (*since, TIME_TO_ANSWER, Obstacle::Silent.to_string())
                }
                Some(MigStage::Ordered(since)) => (
                    *since,
                    TIME_PER_GPU * (node.gpus.len() as u32 + 1),
                    UNFINISHED.to_owned(),
                ),
                _ => continue,
            };
            awaits_any = true;
            // The time in which the server was down does not count against a node.
            if now.since(since.max(self.server_started)) > time_allowed {
                let failed = MigStage::Ended(MigOutcome::Failed(failure));
                self.set_stage(node.index, layout.change, failed);
            }
        }
        if !awaits_any {
            self.enter(MigPhase::Resuming);
        }
    }

    /// Ends the change, or with `trouble` says why its drain cannot be undone yet.
    pub fn finish(&mut self, trouble: Option<String>) {
        let phase = if trouble.is_some() {
            MigPhase::Resuming
        } else {
            MigPhase::Finished
        };
        if let Some(change) = self.enter(phase) {
            change.slurm_trouble = trouble;
        }
    }

    fn enter(&mut self, phase: MigPhase) -> Option<&mut MigChange> {
        let change = self.last_change.as_mut()?;
        change.phase = phase;
        self.changes.extend([Change::SiteRow, Change::NeedsFsync]);
        Some(change)
    }

    fn set_stage(&mut self, node: NodeIndex, change: ChangeId, stage: MigStage) {
        self.nodes[node].part = Some((change, stage));
        self.changes
            .extend([Change::NodeRow(node), Change::DesiredState(node)]);
    }

    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }
}
