//! Brings the node's GPUs to the partition count that an admin chose.
//!
//! Only the server's order destroys anything, and it comes while the node is drained. At any other time
//! the agent only adds what a reboot or a reset has taken away.

use std::time::{Duration, Instant};

use host::config::Config;
use host::node_files::NodeLock;
use libpower::allocation::NodeAllocation;
use libpower::gpu::mig::{Layout, MigDesired, MigInventory, MigMode, MigOutcome};
use libpower::gpu::{Gpu, Inventory};
use libpower::protocol::obstacle::Obstacle;
use libpower::protocol::sync::Mode;
use libpower::text::count;
use libpower::units::GpuIndex;
use tracing::warn;

use crate::node::NodeContext;
use crate::nvml::{Driver, MigSnapshot, Others, Reached};
use crate::outcome::{HookError, Status, log_error};
use crate::watchdog::{DriverCall, watch};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The node under its lock, with the jobs that are on it.
struct LockedNode<'a> {
    driver: &'a Driver,
    inventory: &'a Inventory,
    allocations: Vec<NodeAllocation>,
    mode: Mode,
    lock: NodeLock,
}

impl<'a> LockedNode<'a> {
    fn take(node: &'a NodeContext) -> Result<LockedNode<'a>, HookError> {
        let gpus = node.gpus().map_err(|why| format!("NVML failed: {why}"));
        let (driver, inventory) = gpus.map_err(HookError::Incomplete)?;
        let lock = node.lock()?;
        let mut record = node.files.read_record()?;
        record.note_boot(&host::system::node_time());
        Ok(LockedNode {
            driver,
            inventory,
            allocations: record.open_allocations().cloned().collect(),
            mode: record.desired.mode,
            lock,
        })
    }

    /// One GPU's part of the work.
    fn work<T>(&self, work: impl FnOnce(&Driver) -> T) -> T {
        self.lock.show_progress();
        watch(DriverCall::Mig, || work(self.driver))
    }

    fn check_unused(&self, gpu: &Gpu) -> Result<(), String> {
        let index = gpu.index;
        for allocation in &self.allocations {
            if allocation.has_unknown_gpus || allocation.gpu(&gpu.uuid).is_some() {
                let job = allocation.job.id;
                return Err(format!("GPU {index} is assigned to job {job}"));
            }
        }
        match self.driver.processes(gpu) {
            0 => Ok(()),
            processes => Err(format!(
                "GPU {index} is in use by {} that no job accounts for; `nvidia-smi` shows what to stop",
                count(processes as usize, "program")
            )),
        }
    }

    /// All of the node's GPUs or none: after a failure, each gets back what it had.
    fn apply_order(&self, partitions: u32) -> Result<MigOutcome, String> {
        if let Some(index) = self.inventory.unreadable.first() {
            let why = format!("NVML cannot open GPU {index}, so nothing was changed");
            return Err(why);
        }
        let mut capable = Vec::new();
        for gpu in &self.inventory.gpus {
            self.check_unused(gpu)
                .map_err(|why| format!("nothing was changed: {why}"))?;
            let snapshot = self
                .work(|driver| driver.mig_snapshot(gpu))
                .map_err(|why| format!("nothing was changed: GPU {}: {why}", gpu.index))?;
            capable.extend(snapshot.map(|snapshot| (gpu, snapshot)));
        }
        if capable.is_empty() && partitions > 0 {
            let model = self.inventory.gpus.first().map(|gpu| gpu.model.clone());
            let obstacle = model.map_or(Obstacle::NoGpus(None), Obstacle::NoMig);
            return Err(obstacle.to_string());
        }
        let mut pending = Vec::new();
        for (at, (gpu, _)) in capable.iter().enumerate() {
            match self.work(|driver| driver.partition(gpu, partitions, Others::Destroy)) {
                Ok(Reached::Layout) => {}
                Ok(Reached::PendingMode) => pending.push(gpu.index),
                Err(why) => {
                    let rollback = self.roll_back(&capable[..=at]);
                    return Err(format!("GPU {}: {why}. {rollback}", gpu.index));
                }
            }
        }
        Ok(if pending.is_empty() {
            MigOutcome::Done
        } else {
            MigOutcome::NeedsReset(pending)
        })
    }

    /// Gives a sentence on how that went.
    fn roll_back(&self, changed: &[(&Gpu, MigSnapshot)]) -> String {
        let mut failures = Vec::new();
        for (gpu, old) in changed {
            if let Err(why) = self.work(|driver| driver.put_back(gpu, old)) {
                failures.push(format!("GPU {} could not be put back: {why}", gpu.index));
            }
        }
        if failures.is_empty() {
            return "The GPUs are as they were".to_owned();
        }
        failures.join("; ")
    }

    fn restore(&self, gpu: &Gpu, partitions: u32) -> Result<(), String> {
        if self.mode != Mode::Enforce {
            return Err(format!("the node is in {} mode", self.mode));
        }
        self.check_unused(gpu)?;
        match self.work(|driver| driver.partition(gpu, partitions, Others::Keep)) {
            Ok(Reached::Layout) => Ok(()),
            Ok(Reached::PendingMode) => Err(awaits_reset(gpu)),
            Err(why) => Err(format!("GPU {}: {why}", gpu.index)),
        }
    }
}

fn awaits_reset(gpu: &Gpu) -> String {
    format!("GPU {} needs a reset to change its MIG mode", gpu.index)
}

/// What the agent keeps between rounds.
pub struct Partitioner {
    pub mig: MigInventory,
    /// The GPUs that `mig` covers, as they were when each was read.
    covered: Vec<Gpu>,
    next_try: Instant,
}

impl Partitioner {
    pub fn new(node: &NodeContext) -> Partitioner {
        // The server has a copy of the layout.
        let record = node.files.mig_record().map_err(log_error);
        Partitioner {
            mig: MigInventory {
                record: record.unwrap_or_default(),
                ..MigInventory::default()
            },
            covered: Vec::new(),
            next_try: Instant::now(),
        }
    }

    /// Carries out a new order, or else restores the standing layout. Returns whether GPUs may have changed.
    pub fn maintain(&mut self, node: &NodeContext, desired: MigDesired) -> bool {
        let record = &self.mig.record;
        let last_change = record.last_order.as_ref().map(|(change, _)| *change);
        if let Some(order) = desired.order
            && Some(order.change) != last_change
        {
            self.apply_order(node, order);
        } else if desired.standing > record.standing {
            self.mig.record.standing = desired.standing;
            self.save(node, None);
            self.restore(node);
        } else if Instant::now() < self.next_try || !self.restore(node) {
            return false;
        }
        self.covered.clear();
        true
    }

    fn apply_order(&mut self, node: &NodeContext, order: Layout) {
        let locked = LockedNode::take(node);
        let outcome = match &locked {
            Ok(locked) => locked.apply_order(order.count),
            Err(error) => Err(error.to_string()),
        };
        match &outcome {
            Ok(_) => self.mig.record.standing = Some(order),
            Err(why) => warn!("cannot partition the GPUs: {why}"),
        }
        self.mig.record.last_order =
            Some((order.change, outcome.unwrap_or_else(MigOutcome::Failed)));
        self.mig.trouble = None;
        self.save(node, locked.ok().map(|locked| locked.lock));
    }

    fn save(&self, node: &NodeContext, lock: Option<NodeLock>) {
        let lock = lock.map_or_else(|| node.lock(), Ok);
        let saved = lock.and_then(|lock| node.files.save_mig_record(&lock, &self.mig.record));
        saved.unwrap_or_else(log_error);
    }

    /// Returns whether it has tried to change a GPU.
    fn restore(&mut self, node: &NodeContext) -> bool {
        let (Some(layout), Ok((driver, inventory))) = (self.mig.record.standing, node.gpus())
        else {
            return false;
        };
        let last_order = &self.mig.record.last_order;
        let was_pending = matches!(last_order, Some((_, MigOutcome::NeedsReset(_))));
        let mut troubles = Vec::new();
        let mut lacking = Vec::new();
        for gpu in &inventory.gpus {
            let has_other_count = gpu.slices.len() != layout.count as usize;
            let may_differ = was_pending || layout.count > 0 && has_other_count;
            if !may_differ {
                continue;
            }
            match driver.mig_mode(gpu) {
                Ok(Some(mode)) if mode.needs_reset() || layout.count == 0 && mode.is_on => {
                    troubles.push(awaits_reset(gpu))
                }
                Ok(Some(_)) if has_other_count => lacking.push(gpu),
                Ok(_) => {}
                Err(why) => troubles.push(format!("GPU {}: {why}", gpu.index)),
            }
        }
        if !lacking.is_empty() {
            match LockedNode::take(node) {
                Ok(locked) => {
                    for gpu in &lacking {
                        troubles.extend(locked.restore(gpu, layout.count).err());
                    }
                }
                Err(error) => troubles.push(error.to_string()),
            }
        }
        let has_ended_wait = was_pending && troubles.is_empty() && inventory.unreadable.is_empty();
        self.note_troubles(layout, troubles);
        if has_ended_wait {
            self.mig.record.last_order = Some((layout.change, MigOutcome::Done));
            self.save(node, None);
        }
        has_ended_wait || !lacking.is_empty()
    }

    fn note_troubles(&mut self, layout: Layout, mut troubles: Vec<String>) {
        let last = self.mig.trouble.take();
        if troubles.is_empty() {
            return;
        }
        troubles.dedup();
        let trouble = format!(
            "the GPUs lack the layout of `gpupower mig set --count {}`: {}",
            layout.count,
            troubles.join("; ")
        );
        if last.as_ref() != Some(&trouble) {
            warn!("{trouble}");
        }
        self.mig.trouble = Some(trouble);
        self.next_try = Instant::now() + RETRY_INTERVAL;
    }

    /// Reads the GPUs that are `due` or have changed, and stops when the time is up. Returns whether it got through.
    pub fn refresh_inventory(
        &mut self,
        node: &NodeContext,
        due: &[GpuIndex],
        until: Option<Instant>,
    ) -> bool {
        let Ok((driver, inventory)) = node.gpus() else {
            return true;
        };
        self.covered.retain(|gpu| inventory.gpus.contains(gpu));
        let infos = &mut self.mig.gpus;
        infos.retain(|info| self.covered.iter().any(|gpu| gpu.uuid == info.uuid));
        for gpu in &inventory.gpus {
            if !self.covered.contains(gpu) {
                if until.is_some_and(|until| until < Instant::now()) {
                    return false;
                }
                self.covered.push(gpu.clone());
            } else if !due.contains(&gpu.index) {
                continue;
            }
            let info = driver.mig_inventory(gpu, self.mig.of(&gpu.uuid));
            self.mig.gpus.retain(|old| old.uuid != gpu.uuid);
            self.mig.gpus.extend(info.ok());
        }
        self.mig.gpus.sort_by(|a, b| a.uuid.cmp(&b.uuid));
        true
    }

    /// Whether a GPU's MIG mode waits for a reset.
    pub fn awaits_reset(&self) -> bool {
        let mut modes = self.mig.gpus.iter().filter_map(|gpu| gpu.mode);
        modes.any(MigMode::needs_reset)
    }
}

/// `gpupower-hook restore-mig`, for the moment before slurmd starts.
pub fn restore_once(config: Config, name: Option<String>) -> Result<Status, HookError> {
    let mut node = NodeContext::for_command(config, name)?;
    let record = node.files.mig_record()?;
    if record.standing.is_none_or(|layout| layout.count == 0) {
        return Ok(Status::Done);
    }
    node.attach();
    node.gpus()
        .map_err(|why| HookError::Incomplete(why.to_owned()))?;
    let mut partitioner = Partitioner::new(&node);
    partitioner.restore(&node);
    Ok(Status::faulted_if(partitioner.mig.trouble.is_some()))
}
