//! Lowers one GPU's limit, tries each of its profiles, and puts it back as it was.

use std::time::{Duration, Instant};

use host::node_files::NodeLock;
use libpower::gpu::{Gpu, GpuSettings, Reading};
use libpower::node::Record;
use libpower::profile::{ProfileId, ProfileSet};
use libpower::units::Milliwatts;
use nix::sys::signal::{SigSet, Signal};
use serde::Serialize;

use super::{POLL, milliseconds, watts};
use crate::node::NodeContext;
use crate::nvml::{Driver, DriverError};
use crate::outcome::HookError;

const READ_BACK_PATIENCE: Duration = Duration::from_secs(1);
const DRAW_PATIENCE: Duration = Duration::from_secs(5);
/// NVML's draw is a mean over the last second.
const SETTLING_TIME: Duration = Duration::from_millis(1200);
/// The trial's limit, as a share of the draw. It has to bind, or the draw has nothing to follow.
const LOWERED_SHARE: f64 = 0.7;
/// A draw this close to the limit has followed it.
const TOLERANCE: f64 = 1.02;

#[derive(Serialize)]
pub struct Writes {
    pub limit: LimitTrial,
    pub profiles: Vec<ProfileTrial>,
}

#[derive(Serialize)]
pub struct LimitTrial {
    pub limit_w: f64,
    #[serde(flatten)]
    pub write: WriteTrial,
    /// Whether the GPU drew more than the new limit before.
    pub binds: bool,
    pub draw_followed_ms: Option<f64>,
    pub settled_draw_w: Option<f64>,
}

#[derive(Serialize)]
pub struct ProfileTrial {
    pub profile: String,
    #[serde(flatten)]
    pub write: WriteTrial,
    /// The limits with the profile on, and the limit after it is off again.
    pub limit_w: Option<f64>,
    pub enforced_limit_w: Option<f64>,
    pub limit_afterwards_w: Option<f64>,
}

#[derive(Serialize)]
pub struct WriteTrial {
    /// The write with its read-back, as a job's start pays for it.
    pub write_ms: f64,
    /// How much later NVML showed it as enforced. It is zero if the read-back did, and absent if nothing did.
    pub enforced_after_ms: Option<f64>,
    pub error: Option<String>,
}

impl Writes {
    pub fn has_faults(&self) -> bool {
        self.limit.write.error.is_some() || self.profiles.iter().any(|it| it.write.error.is_some())
    }
}

/// The GPU under trial, while the node's lock keeps the agent and the hooks away from it.
struct Trial<'a> {
    driver: &'a Driver,
    gpu: &'a Gpu,
    lock: &'a NodeLock,
    found: GpuSettings,
}

impl Trial<'_> {
    fn read(&self) -> Result<Reading, DriverError> {
        self.lock.show_progress();
        self.driver.read(self.gpu)
    }

    /// How long after `from` a reading first passes the test.
    fn wait_for(
        &self,
        from: Instant,
        patience: Duration,
        test: impl Fn(&Reading) -> bool,
    ) -> Result<Option<f64>, DriverError> {
        while from.elapsed() < patience {
            if test(&self.read()?) {
                return Ok(Some(milliseconds(from.elapsed())));
            }
            std::thread::sleep(POLL);
        }
        Ok(None)
    }

    fn write(
        &self,
        wanted: GpuSettings,
        is_enforced: impl Fn(&Reading) -> bool,
    ) -> Result<WriteTrial, DriverError> {
        let (before, from) = (self.read()?, Instant::now());
        let (after, mut error) = self.driver.write(self.gpu, &before, wanted)?;
        let write_ms = milliseconds(from.elapsed());
        let mut enforced_after_ms = Some(0.0);
        if !is_enforced(&after) {
            enforced_after_ms = self.wait_for(Instant::now(), READ_BACK_PATIENCE, is_enforced)?;
        }
        // A profile that moves the limit is a finding, and no failure.
        if after.settings.profiles != before.settings.profiles {
            error = None;
        }
        let error = error.map(|error| error.to_string());
        Ok(WriteTrial {
            write_ms,
            enforced_after_ms,
            error,
        })
    }

    fn lower(&self, least: Milliwatts, present: Milliwatts) -> Result<LimitTrial, DriverError> {
        let draw = self.read()?.draw;
        let whole_watts = (watts(draw.unwrap_or(present).min(present)) * LOWERED_SHARE) as u32;
        let limit = Milliwatts(whole_watts * 1000).max(least).min(present);
        let is_within = |draw: Milliwatts| watts(draw) <= watts(limit) * TOLERANCE;
        let wanted = GpuSettings {
            limit: Some(limit),
            ..self.found
        };
        let from = Instant::now();
        let mut trial = LimitTrial {
            limit_w: watts(limit),
            write: self.write(wanted, |it| it.enforced_limit.is_some_and(|it| it <= limit))?,
            binds: draw.is_some_and(|draw| !is_within(draw)),
            draw_followed_ms: None,
            settled_draw_w: None,
        };
        if trial.binds && trial.write.error.is_none() {
            trial.draw_followed_ms =
                self.wait_for(from, DRAW_PATIENCE, |it| it.draw.is_some_and(is_within))?;
            self.wait_for(Instant::now(), SETTLING_TIME, |_| false)?;
            trial.settled_draw_w = self.read()?.draw.map(watts);
        }
        Ok(trial)
    }

    fn try_profile(&self, profile: ProfileId) -> Result<ProfileTrial, DriverError> {
        let profiles = Some(ProfileSet::from_iter([profile]));
        let wanted = GpuSettings {
            profiles,
            ..self.found
        };
        let write = self.write(wanted, |it| it.enforced_profiles.contains(profile))?;
        let with_it = self.read()?;
        let without = GpuSettings {
            profiles: self.found.profiles,
            ..with_it.settings
        };
        let (afterwards, _) = self.driver.write(self.gpu, &with_it, without)?;
        Ok(ProfileTrial {
            profile: profile.to_string(),
            write,
            limit_w: with_it.settings.limit.map(watts),
            enforced_limit_w: with_it.enforced_limit.map(watts),
            limit_afterwards_w: afterwards.settings.limit.map(watts),
        })
    }

    fn run(&self, least: Milliwatts, present: Milliwatts) -> Result<Writes, DriverError> {
        let limit = self.lower(least, present)?;
        let mut profiles = Vec::new();
        // Profiles that cannot be read could not be put back.
        for offered in self
            .gpu
            .profiles
            .iter()
            .filter(|_| self.found.profiles.is_some())
        {
            self.put_back()?;
            profiles.push(self.try_profile(offered.id)?);
        }
        Ok(Writes { limit, profiles })
    }

    fn put_back(&self) -> Result<(), DriverError> {
        let (mut reading, mut error) = self.driver.write(self.gpu, &self.read()?, self.found)?;
        // The profiles are written last, and may have moved the limit again.
        if error.is_some() {
            (reading, error) = self.driver.write(self.gpu, &reading, self.found)?;
        }
        match error {
            Some(error) if reading.settings != self.found => Err(error),
            _ => Ok(()),
        }
    }
}

pub fn interrupts() -> SigSet {
    SigSet::from_iter([
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
        Signal::SIGQUIT,
    ])
}

fn objection(node: &NodeContext, record: &Record, gpu: &Gpu) -> Option<String> {
    if node.config.dps.is_some() {
        return Some("DPS owns this node's settings".to_owned());
    }
    if record.desired.budgeted {
        // A profile may move the limit up, which no budget has made room for.
        return Some("this node is inside a budget; use one that is not".to_owned());
    }
    // Before gpupower's hooks are in Slurm, only Slurm knows the jobs. A first node may have no Slurm either.
    let queue = node.slurm.queue_for(&node.files.node).unwrap_or_default();
    for (job, location) in &queue.0 {
        let is_recorded = record.open_allocations().any(|it| it.job.id == *job);
        if !is_recorded && location.nodes().contains(&node.files.node) {
            return Some(format!(
                "job {job} runs on this node, and may have this GPU; drain the node, and wait for the job to end"
            ));
        }
    }
    let mut allocations = record.open_allocations();
    let job = allocations
        .find(|it| it.gpus.iter().any(|held| held.uuid == gpu.uuid))?
        .job
        .id;
    Some(format!(
        "job {job} has this GPU; drain the node, and wait for the job to end"
    ))
}

pub fn try_writes(node: &NodeContext, driver: &Driver, gpu: &Gpu) -> Result<Writes, HookError> {
    let refuse = |why: &str| HookError::Incomplete(format!("nothing was written, because {why}"));
    let lock = node.lock()?;
    let (original, _) = node.files.load(&lock)?;
    if let Some(why) = objection(node, &original, gpu) {
        return Err(refuse(&why));
    }
    let found = driver.read(gpu)?.settings;
    let (Some(range), Some(present)) = (gpu.range, found.limit) else {
        return Err(refuse("this GPU has no limit that can be set"));
    };

    // As for a job, what was found is on disk first, so that `restore` mends even a crash.
    let (mut record, lag) = (original.clone(), lock.lag());
    record.note_boot(&host::system::node_time());
    record.found.entry(gpu.uuid.clone()).or_insert(found);
    node.files.save(&lock, &original, &record)?;
    lock.note_lag(lag.with_write(gpu.index))
        .map_err(|error| refuse(&error.to_string()))?;

    // The trial takes some seconds, and an interrupt waits until the GPU is back.
    interrupts()
        .thread_block()
        .map_err(|error| refuse(error.desc()))?;
    let trial = Trial {
        driver,
        gpu,
        lock: &lock,
        found,
    };
    let writes = trial.run(range.min.into(), present);
    if let Err(error) = trial.put_back() {
        return Err(HookError::Incomplete(format!(
            "the GPU is not back as it was found: {error}; run `gpupower-hook restore`"
        )));
    }
    node.files.save(&lock, &record, &original)?;
    lock.note_lag(lag).ok();
    interrupts().thread_unblock().ok();
    Ok(writes?)
}
