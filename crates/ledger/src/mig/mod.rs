//! `gpupower mig set`: one change at a time, stored at every step so that a restart goes on with it.
//!
//! The server drains the nodes in Slurm and calls [`Ledger::begin_partitioning`], which looks for jobs
//! once more. A node then gets its order only after its agent has answered, so that a dead one is given up
//! quickly. When every node has a result, the server undoes its drain and calls [`Ledger::end_partitioning`].

mod plan;
mod progress;

use std::time::Duration;

use libpower::gpu::mig::{ChangeId, Layout, MigDesired, MigInventory, MigOutcome, TIME_PER_GPU};
use libpower::hostlist::fold;
use libpower::job::SlurmJob;
use libpower::protocol::mig::{MigPhase, MigRequest};
use libpower::units::Timestamp;
use serde::{Deserialize, Serialize};

use crate::node::{GpuEntry, NodeEntry};
use crate::{Actor, Ledger, Refusal};

const TIME_TO_ANSWER: Duration = Duration::from_secs(15);
const UNFINISHED: &str = "the agent did not finish in time, so the GPUs may be half changed; look at \
                          them with `gpupower-hook probe`, and run the command again";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct MigChange {
    layout: Layout,
    who: String,
    started: Timestamp,
    keep_drained: bool,
    phase: MigPhase,
    /// Why no node was changed.
    refusal: Option<String>,
    /// Why the drain has not been undone yet.
    slurm_trouble: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct NodeMig {
    standing: Option<Layout>,
    /// The node's part in the last change that named it.
    part: Option<(ChangeId, Stage)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stage {
    Queued,
    /// Waits for a sign of life from the agent.
    Called(Timestamp),
    Ordered(Timestamp),
    Ended(MigOutcome),
    LeftOut(String),
}

impl NodeEntry {
    fn stage_in(&self, change: &MigChange) -> Option<&Stage> {
        let (id, stage) = self.mig.part.as_ref()?;
        (*id == change.layout.change).then_some(stage)
    }

    /// Whether a change may have left a GPU in MIG mode without partitions, where CUDA finds no device.
    fn may_lack_devices(&self, change: &MigChange) -> bool {
        let is_empty = |gpu: &GpuEntry| {
            let mode = self
                .mig_info_of(gpu)
                .and_then(|mig_inventory| mig_inventory.mode);
            gpu.info.slices.is_empty() && mode.is_some_and(|mode| mode.is_on)
        };
        match self.stage_in(change) {
            Some(Stage::Ended(MigOutcome::Failed(why))) if why == UNFINISHED => true,
            Some(Stage::Ended(MigOutcome::NeedsReset(_))) if change.layout.count == 0 => true,
            Some(Stage::Ended(_)) => change.refusal.is_none() && self.gpus.iter().any(is_empty),
            _ => false,
        }
    }
}

impl Ledger {
    fn open_change(&self) -> Option<&MigChange> {
        let change = self.site.mig.as_ref();
        change.filter(|change| change.phase != MigPhase::Finished)
    }

    fn change_in(&self, phase: MigPhase) -> Option<MigChange> {
        self.site.mig.clone().filter(|change| change.phase == phase)
    }

    fn amend_change(&mut self, amend: impl FnOnce(&mut MigChange)) {
        if let Some(change) = &mut self.site.mig {
            amend(change);
            (self.unsaved.site, self.unsaved.needs_fsync) = (true, true);
        }
    }

    fn set_stage(&mut self, place: usize, change: ChangeId, stage: Stage, now: Timestamp) {
        self.nodes[place].mig.part = Some((change, stage));
        self.unsaved.nodes.insert(place);
        self.reissue(place, now);
    }

    fn places_in(&self, change: &MigChange, wanted: impl Fn(&Stage) -> bool) -> Vec<usize> {
        let is_wanted = |place: &usize| self.nodes[*place].stage_in(change).is_some_and(&wanted);
        self.node_order.iter().copied().filter(is_wanted).collect()
    }

    pub(crate) fn refuse_while_partitioning(&self, node: &NodeEntry) -> Result<(), Refusal> {
        match self.open_change().and_then(|change| node.stage_in(change)) {
            Some(Stage::Queued | Stage::Called(_) | Stage::Ordered(_)) => Err(Refusal(format!(
                "{} is being partitioned; try again when `gpupower mig status` shows that finished",
                node.name
            ))),
            _ => Ok(()),
        }
    }

    /// Records a change, if its plan allows it. `jobs` are those with GPUs that Slurm shows on its nodes.
    pub fn start_partitioning(
        &mut self,
        request: &MigRequest,
        jobs: &[SlurmJob],
        actor: Actor,
    ) -> Result<ChangeId, Refusal> {
        let plan = self.mig_plan(request, jobs, actor.now)?;
        if let Some(refusal) = plan.refusal {
            return Err(Refusal(refusal));
        }
        let last = self.site.mig.as_ref().map(|last| last.layout.change.0);
        let id = ChangeId(actor.now.0.max(last.unwrap_or(0) + 1));
        let names = fold(plan.nodes_to_change());
        let what = match request.count {
            0 => format!("began to turn MIG off on {names}"),
            count => format!("began to split each GPU of {names} into {count}"),
        };
        self.log(actor, what);
        for node in plan.nodes {
            let place = self.enrol(&node.node);
            let stage = node.obstacle.map_or(Stage::Queued, Stage::LeftOut);
            self.set_stage(place, id, stage, actor.now);
        }
        self.site.mig = Some(MigChange {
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
        self.unsaved.site = true;
        Ok(id)
    }

    /// Whether a change is in progress, and not merely waiting for Slurm to come back.
    pub fn is_partitioning(&self) -> bool {
        self.open_change()
            .is_some_and(|change| change.slurm_trouble.is_none())
    }

    /// The change in progress, with the nodes that are to be drained or, once it is over, resumed.
    pub fn mig_work(&self) -> Option<(ChangeId, MigPhase, Vec<String>)> {
        let change = self.open_change()?;
        if change.phase == MigPhase::Partitioning {
            return Some((change.layout.change, change.phase, Vec::new()));
        }
        let mut places = self.places_in(change, |stage| match stage {
            Stage::LeftOut(_) => false,
            Stage::Ended(MigOutcome::Done | MigOutcome::NeedsReset(_)) => !change.keep_drained,
            _ => true,
        });
        if change.phase == MigPhase::Resuming {
            places.retain(|place| !self.nodes[*place].may_lack_devices(change));
        }
        let names = places.iter().map(|at| self.nodes[*at].name.clone());
        Some((change.layout.change, change.phase, names.collect()))
    }

    /// Takes the jobs that Slurm showed once the nodes were drained, or why it could not be told or asked.
    pub fn begin_partitioning(&mut self, jobs: Result<Vec<SlurmJob>, String>, now: Timestamp) {
        let Some(change) = self.change_in(MigPhase::Draining) else {
            return;
        };
        let places = self.places_in(&change, |stage| *stage == Stage::Queued);
        let nodes: Vec<&NodeEntry> = places.iter().map(|at| &self.nodes[*at]).collect();
        let refusal = match jobs {
            Ok(jobs) => self.occupants(&nodes, &jobs).refusal(),
            Err(why) => Some(format!(
                "Slurm cannot be kept from starting jobs on the nodes, so nothing was changed: {why}"
            )),
        };
        let stage = match &refusal {
            Some(why) => {
                self.log_own(now, format!("did not partition: {why}"));
                Stage::Ended(MigOutcome::Failed("not changed".to_owned()))
            }
            None => Stage::Called(now),
        };
        for place in places {
            self.set_stage(place, change.layout.change, stage.clone(), now);
        }
        self.amend_change(|change| {
            (change.phase, change.refusal) = (MigPhase::Partitioning, refusal)
        });
    }

    /// Gives up on nodes that take too long, and moves on when all have a result.
    pub(crate) fn watch_partitioning(&mut self, now: Timestamp) {
        let Some(change) = self.change_in(MigPhase::Partitioning) else {
            return;
        };
        let is_awaited = |stage: &Stage| matches!(stage, Stage::Called(_) | Stage::Ordered(_));
        let awaited = self.places_in(&change, is_awaited);
        if awaited.is_empty() {
            return self.amend_change(|change| change.phase = MigPhase::Resuming);
        }
        // The time in which the server was down does not count against a node.
        let started = self.started;
        let waited = |since: &Timestamp| now.since(started.max(*since));
        for place in awaited {
            let node = &self.nodes[place];
            let time_to_act = TIME_PER_GPU * (node.gpus.len() as u32 + 1);
            let why = match node.stage_in(&change) {
                Some(Stage::Called(since)) if waited(since) > TIME_TO_ANSWER => {
                    libpower::protocol::obstacle::Obstacle::Silent.to_string()
                }
                Some(Stage::Ordered(since)) if waited(since) > time_to_act => UNFINISHED.to_owned(),
                _ => continue,
            };
            let failed = Stage::Ended(MigOutcome::Failed(why));
            self.set_stage(place, change.layout.change, failed, now);
        }
    }

    /// Takes how undoing the drain went. After a failure it is to be tried again.
    pub fn end_partitioning(&mut self, resumed: Result<(), String>, now: Timestamp) {
        let Some(change) = self.change_in(MigPhase::Resuming) else {
            return;
        };
        match resumed {
            Err(why) if change.slurm_trouble.as_ref() == Some(&why) => {}
            Err(why) => {
                self.log_own(
                    now,
                    format!("cannot resume the partitioned nodes yet: {why}"),
                );
                self.amend_change(|change| change.slurm_trouble = Some(why));
            }
            Ok(()) => {
                self.amend_change(|it| (it.phase, it.slurm_trouble) = (MigPhase::Finished, None));
                if let Ok(view) = self.mig_change(None) {
                    self.log_own(
                        now,
                        format!("finished partitioning: {}", view.status.diag_msg),
                    );
                }
            }
        }
    }

    /// Takes an agent's report, which has a survey if that has changed.
    pub(crate) fn take_mig_inventory(
        &mut self,
        place: usize,
        mig_inventory: Option<MigInventory>,
        now: Timestamp,
    ) {
        let node = &mut self.nodes[place];
        if let Some(mig_inventory) = mig_inventory {
            if mig_inventory.record.standing > node.mig.standing {
                node.mig.standing = mig_inventory.record.standing;
                self.unsaved.nodes.insert(place);
            }
            node.live.mig_inventory = Some(Box::new(mig_inventory));
        }
        let Some((id, stage)) = &node.mig.part else {
            return;
        };
        let mig_inventory = node.live.mig_inventory.as_ref();
        let last_order =
            mig_inventory.and_then(|mig_inventory| mig_inventory.record.last_order.as_ref());
        let next = match (stage, last_order.filter(|(done, _)| done == id)) {
            (Stage::Ended(known), Some((_, outcome))) if known == outcome => return,
            (_, Some((_, outcome))) => Stage::Ended(outcome.clone()),
            (Stage::Called(_), None) => Stage::Ordered(now),
            _ => return,
        };
        let id = *id;
        self.set_stage(place, id, next, now);
    }

    pub(crate) fn mig_desired(&self, node: &NodeEntry) -> MigDesired {
        let is_ordered =
            |change: &&MigChange| matches!(node.stage_in(change), Some(Stage::Ordered(_)));
        MigDesired {
            order: self
                .open_change()
                .filter(is_ordered)
                .map(|change| change.layout),
            standing: node.mig.standing,
            wants_inventory: node.has_agent && node.live.mig_inventory.is_none(),
        }
    }
}
