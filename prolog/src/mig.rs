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

use crate::node::Node;
use crate::nvml::{Driver, Others, Reached};
use crate::status::Status;
use crate::watchdog::{Call, watch};
use crate::{HookError, log};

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
    fn take(node: &'a Node) -> Result<LockedNode<'a>, String> {
        let (driver, inventory) = node.gpus().map_err(|why| format!("NVML failed: {why}"))?;
        let lock = node.lock().map_err(|error| error.to_string())?;
        let mut record = node
            .files
            .read_record()
            .map_err(|error| error.to_string())?;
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
        watch(Call::Mig, || work(self.driver))
    }

    fn check_unused(&self, gpu: &Gpu) -> Result<(), String> {
        let may_be_on_it = |allocation: &&NodeAllocation| {
            allocation.has_unknown_gpus || allocation.gpu(&gpu.uuid).is_some()
        };
        match (
            self.allocations.iter().find(may_be_on_it),
            self.driver.processes(gpu),
        ) {
            (Some(allocation), _) => Err(format!(
                "GPU {} is assigned to job {}",
                gpu.index, allocation.job.id
            )),
            (None, 0) => Ok(()),
            (None, processes) => Err(format!(
                "GPU {} is in use by {} that no job accounts for; `nvidia-smi` shows what to stop",
                gpu.index,
                count(processes as usize, "program")
            )),
        }
    }

    /// All of the node's GPUs or none: after a failure, each gets back what it had.
    fn obey(&self, partitions: u32) -> Result<MigOutcome, String> {
        if let Some(index) = self.inventory.unreadable.first() {
            return Err(format!(
                "NVML cannot open GPU {index}, so nothing was changed"
            ));
        }
        let mut capable = Vec::new();
        for gpu in &self.inventory.gpus {
            self.check_unused(gpu)
                .map_err(|why| format!("nothing was changed: {why}"))?;
            let shape = self
                .work(|driver| driver.shape(gpu))
                .map_err(|why| format!("nothing was changed: GPU {}: {why}", gpu.index))?;
            capable.extend(shape.map(|shape| (gpu, shape)));
        }
        if capable.is_empty() && partitions > 0 {
            let model = self.inventory.gpus.first().map(|gpu| gpu.model.clone());
            return Err(model
                .map_or(Obstacle::NoGpus(None), Obstacle::NoMig)
                .to_string());
        }
        let mut pending = Vec::new();
        for (at, (gpu, _)) in capable.iter().enumerate() {
            match self.work(|driver| driver.partition(gpu, partitions, Others::Destroy)) {
                Ok(Reached::Layout) => {}
                Ok(Reached::PendingMode) => pending.push(gpu.index),
                Err(why) => {
                    let stuck = capable[..=at].iter().filter_map(|(gpu, old)| {
                        let why = self.work(|driver| driver.put_back(gpu, old)).err()?;
                        Some(format!("GPU {} could not be put back: {why}", gpu.index))
                    });
                    let aftermath = stuck.reduce(|all, next| format!("{all}; {next}"));
                    let aftermath = aftermath.as_deref().unwrap_or("The GPUs are as they were");
                    return Err(format!("GPU {}: {why}. {aftermath}", gpu.index));
                }
            }
        }
        Ok(if pending.is_empty() {
            MigOutcome::Done
        } else {
            MigOutcome::NeedsReset(pending)
        })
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
    pub mig_inventory: MigInventory,
    /// The GPUs as they were when each was surveyed.
    surveyed: Vec<Gpu>,
    next_try: Instant,
}

impl Partitioner {
    pub fn new(node: &Node) -> Partitioner {
        // The server has a copy of the layout.
        let record = node
            .files
            .mig_record()
            .inspect_err(|error| log::problem(error));
        Partitioner {
            mig_inventory: MigInventory {
                record: record.unwrap_or_default(),
                ..MigInventory::default()
            },
            surveyed: Vec::new(),
            next_try: Instant::now(),
        }
    }

    /// Carries out a new order, or else restores the standing layout. Returns whether GPUs may have changed.
    pub fn tend(&mut self, node: &Node, told: MigDesired) -> bool {
        let record = &self.mig_inventory.record;
        let is_new = |order: &Layout| {
            record
                .last_order
                .as_ref()
                .is_none_or(|(id, _)| *id != order.change)
        };
        if let Some(order) = told.order.filter(is_new) {
            self.obey(node, order);
        } else if told.standing > record.standing {
            self.mig_inventory.record.standing = told.standing;
            self.save(node, None);
            self.restore(node);
        } else if Instant::now() < self.next_try || !self.restore(node) {
            return false;
        }
        self.surveyed.clear();
        true
    }

    fn obey(&mut self, node: &Node, order: Layout) {
        let locked = LockedNode::take(node);
        let outcome = locked
            .as_ref()
            .map_err(String::clone)
            .and_then(|locked| locked.obey(order.count));
        match &outcome {
            Ok(_) => self.mig_inventory.record.standing = Some(order),
            Err(why) => log::problem(format_args!("cannot partition the GPUs: {why}")),
        }
        self.mig_inventory.record.last_order =
            Some((order.change, outcome.unwrap_or_else(MigOutcome::Failed)));
        self.mig_inventory.trouble = None;
        self.save(node, locked.ok().map(|locked| locked.lock));
    }

    fn save(&self, node: &Node, lock: Option<NodeLock>) {
        let lock = lock.map_or_else(|| node.lock(), Ok);
        lock.and_then(|lock| {
            node.files
                .save_mig_record(&lock, &self.mig_inventory.record)
        })
        .unwrap_or_else(log::problem);
    }

    /// Returns whether it has tried to change a GPU.
    fn restore(&mut self, node: &Node) -> bool {
        let (Some(layout), Ok((driver, inventory))) =
            (self.mig_inventory.record.standing, node.gpus())
        else {
            return false;
        };
        let was_pending = matches!(
            self.mig_inventory.record.last_order,
            Some((_, MigOutcome::NeedsReset(_)))
        );
        let may_differ = |gpu: &&Gpu| {
            was_pending || layout.count > 0 && gpu.slices.len() != layout.count as usize
        };
        let (mut troubles, mut lacking) = (Vec::new(), Vec::new());
        for gpu in inventory.gpus.iter().filter(may_differ) {
            match driver.mig_mode(gpu) {
                Ok(None) => {}
                Ok(Some(mode)) if mode.needs_reset() || layout.count == 0 && mode.is_on => {
                    troubles.push(awaits_reset(gpu))
                }
                Ok(Some(_)) => {
                    lacking.extend((gpu.slices.len() != layout.count as usize).then_some(gpu))
                }
                Err(why) => troubles.push(format!("GPU {}: {why}", gpu.index)),
            }
        }
        if !lacking.is_empty() {
            match LockedNode::take(node) {
                Ok(locked) => troubles.extend(
                    lacking
                        .iter()
                        .filter_map(|gpu| locked.restore(gpu, layout.count).err()),
                ),
                Err(why) => troubles.push(why),
            }
        }
        troubles.dedup();
        let trouble = (!troubles.is_empty()).then(|| {
            format!(
                "the GPUs lack the layout of `gpupower mig set --count {}`: {}",
                layout.count,
                troubles.join("; ")
            )
        });
        if trouble.is_some() {
            self.next_try = Instant::now() + RETRY_INTERVAL;
        }
        if let Some(trouble) = trouble
            .as_ref()
            .filter(|_| trouble != self.mig_inventory.trouble)
        {
            log::problem(trouble);
        }
        let has_ended_wait = was_pending && trouble.is_none() && inventory.unreadable.is_empty();
        self.mig_inventory.trouble = trouble;
        if has_ended_wait {
            self.mig_inventory.record.last_order = Some((layout.change, MigOutcome::Done));
            self.save(node, None);
        }
        has_ended_wait || !lacking.is_empty()
    }

    /// Surveys the GPUs that are `due` or have changed, and stops when the time is up. Returns whether the survey is whole.
    pub fn look(&mut self, node: &Node, due: &[GpuIndex], until: Option<Instant>) -> bool {
        let Ok((driver, inventory)) = node.gpus() else {
            return true;
        };
        self.surveyed.retain(|gpu| inventory.gpus.contains(gpu));
        let is_current = |uuid: &str| self.surveyed.iter().any(|gpu| gpu.uuid == uuid);
        self.mig_inventory
            .gpus
            .retain(|mig_inventory| is_current(&mig_inventory.uuid));
        for gpu in &inventory.gpus {
            if !self.surveyed.contains(gpu) {
                if until.is_some_and(|until| until < Instant::now()) {
                    return false;
                }
                self.surveyed.push(gpu.clone());
            } else if !due.contains(&gpu.index) {
                continue;
            }
            let mig_inventory = driver.mig_inventory(gpu, self.mig_inventory.of(&gpu.uuid));
            self.mig_inventory.gpus.retain(|old| old.uuid != gpu.uuid);
            self.mig_inventory.gpus.extend(mig_inventory.ok());
        }
        self.mig_inventory.gpus.sort_by(|a, b| a.uuid.cmp(&b.uuid));
        true
    }

    /// Whether a GPU's MIG mode waits for a reset.
    pub fn awaits_reset(&self) -> bool {
        let mut modes = self.mig_inventory.gpus.iter().filter_map(|gpu| gpu.mode);
        modes.any(MigMode::needs_reset)
    }
}

/// `gpupower-hook restore-mig`, for the moment before slurmd starts.
pub fn restore_once(config: &Config, name: &str) -> Result<Status, HookError> {
    let mut node = Node::new(config.clone(), name)?;
    let record = node.files.mig_record()?;
    if record.standing.is_none_or(|layout| layout.count == 0) {
        return Ok(Status::Done);
    }
    node.attach();
    node.gpus()
        .map_err(|why| HookError::Incomplete(why.to_owned()))?;
    let mut partitioner = Partitioner::new(&node);
    partitioner.restore(&node);
    Ok(Status::faulted_if(
        partitioner.mig_inventory.trouble.is_some(),
    ))
}
