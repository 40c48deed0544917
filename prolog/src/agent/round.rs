//! One round of the agent: from the server's answer, or from the passing of time, to the next report.

use std::time::{Duration, Instant};

use host::node_files::FileError;
use libpower::converge::{Link, Look, Step};
use libpower::gpu::Gpu;
use libpower::gpu::mig::MigDesired;
use libpower::pace::Pace;
use libpower::protocol::sync::{DesiredState, Generation, Mode, NodeReport};
use libpower::units::GpuIndex;

use super::attachment::Attachment;
use super::sampler::Sampler;
use super::slurm_watch::SlurmWatch;
use crate::changes::{self, Change, SLURM_CHECK_INTERVAL};
use crate::mig::Partitioner;
use crate::node::Node;

/// How long a round may spend on telemetry, and on the MIG survey, while hooks may be waiting.
const TIME_TO_LOOK: Duration = Duration::from_secs(1);
/// The same when the server has news, which may be a lowering.
const TIME_TO_LOOK_BEFORE_NEWS: Duration = Duration::from_millis(100);

/// What the agent keeps between rounds.
pub struct Rounds {
    attachment: Attachment,
    sampler: Sampler,
    partitioner: Partitioner,
    slurm_watch: SlurmWatch,
    pace: Pace,
    newest_generation: Generation,
    /// The server's last word, without its generation.
    desired: DesiredState,
    has_news: bool,
    /// NVML has been started, and no GPU has been read since.
    is_unread: bool,
    /// When the GPUs that a Prolog could not identify were last tried again.
    identified: Instant,
}

fn gpus_of(node: &Node) -> &[Gpu] {
    node.gpus().map_or(&[], |(_, inventory)| &inventory.gpus)
}

impl Rounds {
    pub fn new(node: &Node) -> Rounds {
        Rounds {
            attachment: Attachment::new(),
            sampler: Sampler::default(),
            partitioner: Partitioner::new(node),
            slurm_watch: SlurmWatch::default(),
            pace: Pace::default(),
            newest_generation: Generation(0),
            desired: DesiredState::default(),
            has_news: false,
            is_unread: false,
            identified: Instant::now(),
        }
    }

    pub fn before_tasks(&mut self, node: &mut Node) {
        if self.attachment.attach(node) {
            self.is_unread = true;
        } else if Attachment::has_trouble(node) {
            self.attachment.list(node);
        }
        self.attachment.stay();
        self.pace.forget();
    }

    pub fn note_generation(&mut self, desired: &DesiredState) {
        self.newest_generation = self.newest_generation.max(desired.generation);
    }

    /// Returns whether no newer answer has come before this one.
    pub fn take_answer(&mut self, desired: &DesiredState) -> bool {
        self.pace.answered(desired);
        self.note_generation(desired);
        let word = DesiredState {
            generation: Generation(0),
            ..desired.clone()
        };
        self.has_news = word != self.desired;
        self.desired = word;
        desired.generation == self.newest_generation
    }

    pub fn pause_after_failure(&mut self) -> Duration {
        self.pace.failed(host::system::now().0)
    }

    /// Gives the report, and how long the next round can wait.
    pub fn run(
        &mut self,
        node: &mut Node,
        link: Link,
    ) -> Result<(NodeReport, Duration), FileError> {
        let has_news = std::mem::take(&mut self.has_news);
        // An order counts only in the round after the answer that gave it, while the node is surely drained.
        let (mig, unknown_jobs) = match &link {
            Link::Answered(desired, _) => (desired.mig, desired.unknown_jobs.clone()),
            _ => (MigDesired::default(), Vec::new()),
        };
        if has_news || mig.order.is_some() || !self.attachment.is_away() {
            self.is_unread |= self.attachment.attach(node);
        }
        let has_let_go = node.driver.is_none() && node.inventory.is_ok();
        let has_partitioned = !has_let_go && self.partitioner.tend(node, mig);
        if has_partitioned {
            self.attachment.list(node);
        }

        let mut changes = Vec::new();
        if !node.has_server() {
            changes = self.slurm_watch.look(node);
        }
        for (job, request) in unknown_jobs {
            if node.files.read_record()?.allocation_of(job).is_none() {
                changes.extend(changes::adoption(node, job, request));
            }
        }
        if node.driver.is_some() && self.identified.elapsed() > SLURM_CHECK_INTERVAL {
            self.identified = Instant::now();
            for allocation in node
                .files
                .read_record()
                .unwrap_or_default()
                .open_allocations()
            {
                changes.extend(changes::identification(node, allocation));
            }
        }
        let time_to_look = if has_news {
            TIME_TO_LOOK_BEFORE_NEWS
        } else {
            TIME_TO_LOOK
        };
        let (mut report, due) = self.converge(node, &changes, link, time_to_look)?;

        // The server decides by this survey whether a partitioned node may have jobs again, so that one is whole.
        let until = (!has_partitioned).then(|| Instant::now() + time_to_look);
        let is_surveyed = self.partitioner.look(node, &due, until);
        let mig_inventory = &self.partitioner.mig_inventory;
        if is_surveyed && node.has_server() {
            report.mig_inventory = Some(mig_inventory.clone());
        } else if is_surveyed
            && node.files.read_record()?.mig_inventory.as_ref() != Some(mig_inventory)
        {
            node.converge(Step {
                change: &|record| record.mig_inventory = Some(mig_inventory.clone()),
                ..Step::after(Link::Down)
            })?;
        }
        if !is_surveyed {
            return Ok((self.pace.shorten(report), Duration::ZERO));
        }
        self.attachment
            .let_go_for(self.reason_to_let_go(), node, &report);
        let interval = node.config.agent.interval.0;
        let wait = self
            .sampler
            .wait(gpus_of(node), interval, TIME_TO_LOOK, Instant::now());
        Ok((self.pace.shorten(report), wait))
    }

    /// Also gives the GPUs that it has sampled.
    fn converge(
        &mut self,
        node: &mut Node,
        changes: &[Change],
        link: Link,
        time_to_look: Duration,
    ) -> Result<(NodeReport, Vec<GpuIndex>), FileError> {
        let (interval, from) = (node.config.agent.interval.0, Instant::now());
        let mut due = self
            .sampler
            .due(gpus_of(node), interval, time_to_look, from);
        if std::mem::take(&mut self.is_unread) {
            due = gpus_of(node).iter().map(|gpu| gpu.index).collect();
        } else {
            self.attachment.follow_hardware(node, &due);
        }
        let report = node.apply(changes, link, Look::Telemetry(&due))?;
        self.sampler.note(&due, from, Instant::now());
        Ok((report, due))
    }

    fn reason_to_let_go(&self) -> Option<&'static str> {
        if self.partitioner.awaits_reset() {
            Some("a GPU waits for a reset")
        } else if self.desired.is_drained || self.slurm_watch.is_drained {
            Some("the node is drained")
        } else if matches!(self.desired.mode, Mode::Pause | Mode::Restore) {
            Some("an admin has paused gpupower on this node")
        } else {
            None
        }
    }
}
