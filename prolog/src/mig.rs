//! Brings the node's GPUs to the partition count that an admin chose.
//!
//! Only the server's order destroys anything, and it comes while the node is drained. At any other time
//! the agent only adds what a reboot or a reset has taken away.

use std::time::{Duration, Instant};

use host::config::Config;
use host::node_files::NodeLock;
use libpower::hold::Hold;
use libpower::inventory::{Gpu, Inventory};
use libpower::ledger::Obstacle;
use libpower::mig::{Layout, MigDesired, Outcome, Survey};
use libpower::sync::Mode;
use libpower::text::count;

use crate::entry::Status;
use crate::nvml::{Driver, Others, Reached};
use crate::station::{Station, open_driver};
use crate::{HookError, log};

const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const SURVEY_INTERVAL: Duration = Duration::from_secs(60);

/// The node under its lock, with the jobs that are on it.
struct Workbench<'a> {
    driver: &'a Driver,
    inventory: &'a Inventory,
    holds: Vec<Hold>,
    mode: Mode,
    lock: NodeLock,
    /// Tells the watchdog that one GPU's work begins.
    before_gpu: &'a dyn Fn(),
}

impl<'a> Workbench<'a> {
    fn take(station: &'a Station, before_gpu: &'a dyn Fn()) -> Result<Workbench<'a>, String> {
        let (driver, inventory) = station
            .gpus
            .as_ref()
            .map_err(|why| format!("NVML failed: {why}"))?;
        let lock = station
            .files
            .lock(station.config.hook.deadline.0 / 4)
            .map_err(|error| error.to_string())?;
        let mut record = station
            .files
            .read_record()
            .map_err(|error| error.to_string())?;
        record.note_boot(&host::system::stamp().boot_id, host::system::now());
        Ok(Workbench {
            driver,
            inventory,
            holds: record.open_holds().cloned().collect(),
            mode: record.desired.mode,
            lock,
            before_gpu,
        })
    }

    fn check_unused(&self, gpu: &Gpu) -> Result<(), String> {
        let may_be_on_it = |hold: &&Hold| hold.has_unknown_gpus || hold.gpu(&gpu.uuid).is_some();
        match (
            self.holds.iter().find(may_be_on_it),
            self.driver.processes(gpu),
        ) {
            (Some(hold), _) => Err(format!(
                "GPU {} is assigned to job {}",
                gpu.index, hold.job.id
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
    fn obey(&self, partitions: u32) -> Result<Outcome, String> {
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
                .driver
                .shape(gpu)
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
            (self.before_gpu)();
            match self.driver.partition(gpu, partitions, Others::Destroy) {
                Ok(Reached::Layout) => {}
                Ok(Reached::PendingMode) => pending.push(gpu.index),
                Err(why) => {
                    let stuck = capable[..=at].iter().filter_map(|(gpu, old)| {
                        (self.before_gpu)();
                        let why = self.driver.put_back(gpu, old).err()?;
                        Some(format!("GPU {} could not be put back: {why}", gpu.index))
                    });
                    let aftermath = stuck.reduce(|all, next| format!("{all}; {next}"));
                    let aftermath = aftermath.as_deref().unwrap_or("The GPUs are as they were");
                    return Err(format!("GPU {}: {why}. {aftermath}", gpu.index));
                }
            }
        }
        Ok(if pending.is_empty() {
            Outcome::Done
        } else {
            Outcome::NeedsReset(pending)
        })
    }

    fn restore(&self, gpu: &Gpu, partitions: u32) -> Result<(), String> {
        if self.mode != Mode::Enforce {
            return Err(format!("the node is in {} mode", self.mode));
        }
        self.check_unused(gpu)?;
        (self.before_gpu)();
        match self.driver.partition(gpu, partitions, Others::Keep) {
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
    pub survey: Survey,
    /// The GPUs that the survey is of, and when it was made.
    surveyed: Option<(Instant, Vec<Gpu>)>,
    next_try: Instant,
}

impl Partitioner {
    pub fn new(station: &Station) -> Partitioner {
        // The server has a copy of the layout.
        let record = station
            .files
            .mig_record()
            .inspect_err(|error| log::problem(error));
        Partitioner {
            survey: Survey {
                record: record.unwrap_or_default(),
                ..Survey::default()
            },
            surveyed: None,
            next_try: Instant::now(),
        }
    }

    /// Carries out a new order, or else restores the standing layout. Returns whether GPUs may have changed.
    pub fn tend(&mut self, station: &Station, told: MigDesired, before_gpu: &dyn Fn()) -> bool {
        let record = &self.survey.record;
        let is_new = |order: &Layout| {
            record
                .last_order
                .as_ref()
                .is_none_or(|(id, _)| *id != order.change)
        };
        if let Some(order) = told.order.filter(is_new) {
            self.obey(station, order, before_gpu);
        } else if told.standing > record.standing {
            self.survey.record.standing = told.standing;
            self.save(station, None);
            self.restore(station, before_gpu);
        } else if Instant::now() < self.next_try || !self.restore(station, before_gpu) {
            return false;
        }
        self.surveyed = None;
        true
    }

    fn obey(&mut self, station: &Station, order: Layout, before_gpu: &dyn Fn()) {
        let bench = Workbench::take(station, before_gpu);
        let outcome = bench
            .as_ref()
            .map_err(String::clone)
            .and_then(|bench| bench.obey(order.count));
        match &outcome {
            Ok(_) => self.survey.record.standing = Some(order),
            Err(why) => log::problem(format_args!("cannot partition the GPUs: {why}")),
        }
        self.survey.record.last_order =
            Some((order.change, outcome.unwrap_or_else(Outcome::Failed)));
        self.survey.trouble = None;
        self.save(station, bench.ok().map(|bench| bench.lock));
    }

    fn save(&self, station: &Station, lock: Option<NodeLock>) {
        let lock = lock.map_or_else(
            || station.files.lock(station.config.hook.deadline.0 / 4),
            Ok,
        );
        lock.and_then(|lock| station.files.save_mig_record(&lock, &self.survey.record))
            .unwrap_or_else(log::problem);
    }

    /// Returns whether it has tried to change a GPU.
    fn restore(&mut self, station: &Station, before_gpu: &dyn Fn()) -> bool {
        let (Some(layout), Ok((driver, inventory))) = (self.survey.record.standing, &station.gpus)
        else {
            return false;
        };
        let was_pending = matches!(
            self.survey.record.last_order,
            Some((_, Outcome::NeedsReset(_)))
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
            match Workbench::take(station, before_gpu) {
                Ok(bench) => troubles.extend(
                    lacking
                        .iter()
                        .filter_map(|gpu| bench.restore(gpu, layout.count).err()),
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
        if let Some(trouble) = trouble.as_ref().filter(|_| trouble != self.survey.trouble) {
            log::problem(trouble);
        }
        let has_ended_wait = was_pending && trouble.is_none() && inventory.unreadable.is_empty();
        self.survey.trouble = trouble;
        if has_ended_wait {
            self.survey.record.last_order = Some((layout.change, Outcome::Done));
            self.save(station, None);
        }
        has_ended_wait || !lacking.is_empty()
    }

    /// Reads the GPUs' modes, profiles and sizes again, if they may have changed.
    pub fn look(&mut self, station: &Station) {
        let Ok((driver, inventory)) = &station.gpus else {
            return;
        };
        let is_current = |(when, gpus): &(Instant, Vec<Gpu>)| {
            when.elapsed() < SURVEY_INTERVAL && *gpus == inventory.gpus
        };
        if !self.surveyed.as_ref().is_some_and(is_current) {
            self.survey.gpus = inventory
                .gpus
                .iter()
                .filter_map(|gpu| driver.survey(gpu).ok())
                .collect();
            let is_whole = self.survey.gpus.len() == inventory.gpus.len();
            self.surveyed = is_whole.then(|| (Instant::now(), inventory.gpus.clone()));
        }
    }
}

/// `gpupower-hook restore-mig`, for the moment before slurmd starts.
pub fn restore_once(config: &Config, node: &str) -> Result<Status, HookError> {
    let record = Station::new(config, node, Err(String::new()))?
        .files
        .mig_record()?;
    if record.standing.is_none_or(|layout| layout.count == 0) {
        return Ok(Status::Done);
    }
    let station = Station::new(config, node, open_driver(config))?;
    if let Err(why) = &station.gpus {
        return Err(HookError::Incomplete(why.clone()));
    }
    let mut partitioner = Partitioner::new(&station);
    partitioner.restore(&station, &|| {});
    Ok(Status::faulted_if(partitioner.survey.trouble.is_some()))
}
