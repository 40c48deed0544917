//! One round of the agent: from the server's answer, or from the passing of time, to the next report.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use host::node_files::FileError;
use libpower::allocation::AllocationId;
use libpower::converge::{AgentSyncState, ConvergeStep, ReadScope, SyncStage};
use libpower::gpu::Gpu;
use libpower::gpu::mig::MigDesired;
use libpower::protocol::sync::{DesiredState, Generation, Mode, NodeReport};
use libpower::request::Request;
use libpower::searches::Searches;
use libpower::units::{GpuIndex, JobId};

use super::attachment::Attachment;
use super::sampler::Sampler;
use super::slurm_watch::SlurmWatch;
use crate::changes::{self, RecordChange, SLURM_CHECK_INTERVAL};
use crate::mig::Partitioner;
use crate::node::NodeContext;

/// How long a round may spend on telemetry, and on the MIG inventory, while hooks may be waiting.
const TIME_TO_SAMPLE: Duration = Duration::from_secs(1);
/// The same when the server has news, which may be a lowering.
const TIME_TO_SAMPLE_BEFORE_NEWS: Duration = Duration::from_millis(100);

/// What the agent keeps between rounds.
pub struct Rounds {
    attachment: Attachment,
    sampler: Sampler,
    partitioner: Partitioner,
    slurm_watch: SlurmWatch,
    /// Where there is no server to run them.
    searches: Searches<AllocationId>,
    sync: AgentSyncState,
    newest_generation: Generation,
    /// The server's last answer, without its generation.
    desired: DesiredState,
    has_news: bool,
    /// NVML has been started, and no GPU has been read since.
    is_unread: bool,
    /// When the GPUs that a Prolog could not identify were last tried again.
    identified: Instant,
}

fn gpus_of(node: &NodeContext) -> &[Gpu] {
    node.gpus().map_or(&[], |(_, inventory)| &inventory.gpus)
}

impl Rounds {
    pub fn new(node: &NodeContext) -> Rounds {
        Rounds {
            attachment: Attachment::new(),
            sampler: Sampler::default(),
            partitioner: Partitioner::new(node),
            slurm_watch: SlurmWatch::default(),
            searches: Searches::default(),
            sync: AgentSyncState::default(),
            newest_generation: Generation(0),
            desired: DesiredState::default(),
            has_news: false,
            is_unread: false,
            identified: Instant::now(),
        }
    }

    pub fn before_tasks(&mut self, node: &mut NodeContext) {
        if self.attachment.attach(node) {
            self.is_unread = true;
        } else if Attachment::has_trouble(node) {
            self.attachment.list(node);
        }
        self.attachment.stay_attached();
        self.sync.forget();
    }

    pub fn note_generation(&mut self, desired: &DesiredState) {
        self.newest_generation = self.newest_generation.max(desired.generation);
    }

    /// Returns whether no newer answer has come before this one.
    pub fn take_answer(&mut self, desired: &DesiredState) -> bool {
        self.sync.answered(desired);
        self.note_generation(desired);
        let content = DesiredState {
            generation: Generation(0),
            ..desired.clone()
        };
        self.has_news = content != self.desired;
        self.desired = content;
        desired.generation == self.newest_generation
    }

    pub fn pause_after_failure(&mut self) -> Duration {
        self.sync.failed(host::system::now().0)
    }

    /// Gives the report, and how long the next round can wait.
    pub fn run(
        &mut self,
        node: &mut NodeContext,
        stage: SyncStage,
    ) -> Result<(NodeReport, Duration), FileError> {
        let has_news = std::mem::take(&mut self.has_news);
        // An order counts only in the round after the answer that gave it, while the node is surely drained.
        let (mig, unknown_jobs) = match &stage {
            SyncStage::Answered(desired, _) => (desired.mig, desired.unknown_jobs.clone()),
            _ => (MigDesired::default(), Vec::new()),
        };
        let needs_nvml = if self.attachment.is_handed_over() {
            let has_ended = matches!(&stage, SyncStage::Answered(it, _) if !it.in_maintenance);
            has_ended || !unknown_jobs.is_empty()
        } else {
            has_news || !self.attachment.is_detached()
        };
        if needs_nvml || mig.order.is_some() {
            self.is_unread |= self.attachment.attach(node);
        }
        let has_let_go = node.driver.is_none() && node.inventory.is_ok();
        let has_partitioned = !has_let_go && self.partitioner.maintain(node, mig);
        if has_partitioned {
            self.attachment.list(node);
        }

        let changes = self.follow_jobs(node, unknown_jobs)?;
        let time_to_sample = if has_news {
            TIME_TO_SAMPLE_BEFORE_NEWS
        } else {
            TIME_TO_SAMPLE
        };
        let (mut report, due) = self.converge(node, &changes, stage, time_to_sample)?;

        // The server decides by this inventory whether a node may have jobs again, so after partitioning it is read whole.
        // Nor may a handover be reported before the agent has let go.
        let hands_over = Attachment::can_hand_over(node, &report);
        let until = if has_partitioned || hands_over {
            None
        } else {
            Some(Instant::now() + time_to_sample)
        };
        if !self.partitioner.refresh_inventory(node, &due, until) {
            return Ok((self.sync.shorten(report), Duration::ZERO));
        }
        let mig_inventory = &self.partitioner.mig;
        if node.has_server() {
            report.mig_inventory = Some(mig_inventory.clone());
        } else if node.files.read_record()?.mig_inventory.as_ref() != Some(mig_inventory) {
            node.converge(ConvergeStep {
                change: &|record| record.mig_inventory = Some(mig_inventory.clone()),
                ..ConvergeStep::after(SyncStage::Down)
            })?;
        }

        if hands_over {
            self.attachment.hand_over(node);
        } else {
            self.attachment
                .let_go_for(self.reason_to_let_go(), node, &report);
        }
        let (gpus, interval) = (gpus_of(node), node.config.agent.interval.0);
        let now = Instant::now();
        let wait = self.sampler.wait(gpus, interval, TIME_TO_SAMPLE, now);
        Ok((self.sync.shorten(report), wait))
    }

    /// Releases, adopts and identifies what the hooks have missed. The server has named the `unknown_jobs`.
    fn follow_jobs(
        &mut self,
        node: &mut NodeContext,
        unknown_jobs: Vec<(JobId, Request)>,
    ) -> Result<Vec<RecordChange>, FileError> {
        let mut changes = Vec::new();
        if !node.has_server() {
            changes = self.slurm_watch.poll(node);
            changes.push(self.clock_settings());
        }
        for (job, request) in unknown_jobs {
            if node.files.read_record()?.allocation_of(job).is_none() {
                changes.extend(changes::adoption(node, job, request));
            }
        }
        if node.driver.is_some() && self.identified.elapsed() > SLURM_CHECK_INTERVAL {
            self.identified = Instant::now();
            let record = node.record();
            for allocation in record.open_allocations() {
                changes.extend(changes::identification(node, &record, allocation));
            }
        }
        Ok(changes)
    }

    /// Also gives the GPUs that it has sampled.
    fn converge(
        &mut self,
        node: &mut NodeContext,
        changes: &[RecordChange],
        stage: SyncStage,
        time_to_sample: Duration,
    ) -> Result<(NodeReport, Vec<GpuIndex>), FileError> {
        let (gpus, interval) = (gpus_of(node), node.config.agent.interval.0);
        let from = Instant::now();
        let mut due = self.sampler.due(gpus, interval, time_to_sample, from);
        if std::mem::take(&mut self.is_unread) {
            due = gpus.iter().map(|gpu| gpu.index).collect();
        } else {
            self.attachment.follow_hardware(node, &due);
        }
        let report = node.apply(changes, stage, ReadScope::Telemetry(&due))?;
        self.sampler.note(&due, from, Instant::now());
        if !node.has_server() {
            self.search_alone(node, &report)?;
        }
        Ok((report, due))
    }

    fn clock_settings(&self) -> RecordChange {
        let jobs = self.searches.jobs();
        RecordChange::ClockSettings(
            jobs.filter_map(|id| Some((id.clone(), self.searches.setting(id)?)))
                .collect(),
        )
    }

    /// A new ceiling is set at once, so that the next sample is wholly under it.
    fn search_alone(&mut self, node: &NodeContext, report: &NodeReport) -> Result<(), FileError> {
        let mut ids = BTreeSet::from_iter(self.searches.jobs().cloned());
        ids.extend(report.allocations.iter().map(|it| it.id.clone()));
        let mut has_news = false;
        for id in ids {
            let before = self.searches.setting(&id).unwrap_or_default();
            let open = report
                .allocations
                .iter()
                .find(|it| it.id == id && it.is_open());
            self.searches.follow(id.clone(), open);
            for state in &report.gpus {
                self.searches.observe(&id, state);
            }
            has_news |= self.searches.setting(&id).unwrap_or_default() != before;
        }
        if has_news {
            node.apply(
                &[self.clock_settings()],
                SyncStage::Down,
                ReadScope::Nothing,
            )?;
        }
        Ok(())
    }

    fn reason_to_let_go(&self) -> Option<&'static str> {
        if self.partitioner.awaits_reset() {
            Some("a GPU waits for a reset")
        } else if self.desired.in_maintenance {
            Some("the node is in maintenance")
        } else if self.desired.is_drained || self.slurm_watch.is_drained {
            Some("the node is drained")
        } else if matches!(self.desired.mode, Mode::Pause | Mode::Restore) {
            Some("an admin has paused gpupower on this node")
        } else {
            None
        }
    }
}
