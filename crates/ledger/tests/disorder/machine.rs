//! A node's disk, GPUs and clock, in memory, for the real converge function to work on.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::fmt::Display;
use std::time::Duration;

use libpower::allocation::{AllocationId, LocalAllocation, NodeAllocation};
use libpower::clock::{ClockStep, NodeTime, Uptime};
use libpower::converge::LoadDetail;
use libpower::converge::{
    ConvergeStep, GpuDriver, Lag, NodeStorage, OriginalSettings, System, UnsavedAllocations, Writer,
};
use libpower::counters::Counters;
use libpower::gpu::{Gpu, GpuSettings, Inventory, Reading, SlurmDevice};
use libpower::node::Record;
use libpower::policy::Policy;
use libpower::profile::{OfferedProfile, ProfileId, ProfileSet};
use libpower::protocol::sync::{Generation, NodeReport};
use libpower::saving::GpuLoad;
use libpower::units::Megahertz;
use libpower::units::{GpuIndex, Timestamp, Watts};

use crate::site::{GPUS, NODES, OUTSIDER, RANGE};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Trouble {
    #[default]
    None,
    IgnoredWrites,
    LostGpu(usize),
    NoDriver,
    FullDisk,
}

pub const KEPT_VERSIONS: usize = 6;

#[derive(Clone, Copy, Debug)]
pub enum Reboot {
    Orderly,
    /// It empties every file that was not flushed, but may leave the record as it was this many writes ago.
    PowerCut {
        writes_lost: usize,
    },
}

#[derive(Default)]
pub struct Files {
    pub record: Option<Record>,
    /// The latest versions of `record` since it was flushed. A power cut can bring back any of them.
    versions: VecDeque<Record>,
    pub generation: Generation,
    lag: Lag,
    pub original_settings: OriginalSettings,
    /// What a power cut leaves of `original_settings`.
    pub flushed: OriginalSettings,
    pub outbox: BTreeMap<AllocationId, NodeAllocation>,
    /// The open allocations in the jobs' files.
    pub published: BTreeMap<AllocationId, LocalAllocation>,
}

/// A limit that a process wrote.
pub struct Write {
    pub slot: usize,
    pub limit: Watts,
}

pub struct Machine {
    pub name: &'static str,
    pub inventory: Inventory,
    /// From its own config, which is never edited.
    policy: Policy,
    /// A reboot takes all its files, and its config names a topology.
    pub is_diskless: bool,
    /// What each GPU has after a boot.
    pub as_found: GpuSettings,
    pub settings: [Cell<GpuSettings>; GPUS],
    /// What each GPU would draw without a limit. Absent where it reports no draw.
    pub demands: [Option<Watts>; GPUS],
    /// Every limit that another writer has given each GPU.
    pub set_by_hand: [Vec<Watts>; GPUS],
    pub trouble: Trouble,
    pub files: RefCell<Files>,
    /// In memory. The simulation's hooks share it with each other, as if an agent did their work.
    pub unsaved: UnsavedAllocations,
    /// How many more writes, to a file or a GPU, the next process lives to make.
    pub fuse: Cell<Option<usize>>,
    /// Since they were last taken.
    pub writes: RefCell<Vec<Write>>,
    pub booted: Timestamp,
    /// Each node's clock is off by its own amount.
    clock_error: ClockStep,
    now: Timestamp,
    /// Each energy counter, with the time of its last reading.
    energies: [Cell<(Timestamp, u64)>; GPUS],
    is_killed: Cell<bool>,
    boots: u32,
    uptime_ns: Cell<u64>,
}

impl Machine {
    pub fn new(node: usize, policy: Policy, now: Timestamp) -> Machine {
        let name = NODES[node];
        let offer = |id| OfferedProfile {
            id,
            priority: 0,
            conflicts: ProfileSet::default(),
        };
        let gpu = |index| Gpu {
            index: GpuIndex(index),
            uuid: format!("{name}/{index}"),
            range: Some(RANGE),
            default_limit: Some(RANGE.max),
            profiles: vec![offer(ProfileId::LLM_TRAINING)],
            ..Gpu::default()
        };
        let gpus: Vec<Gpu> = (0..GPUS as u32).map(gpu).collect();
        let device = |gpu: &Gpu| {
            Some(SlurmDevice {
                gpu_uuid: gpu.uuid.clone(),
                slice_uuid: None,
            })
        };
        let as_found = GpuSettings {
            limit: Some(
                if node == OUTSIDER {
                    Watts(600)
                } else {
                    RANGE.max
                }
                .into(),
            ),
            profiles: Some(ProfileSet::default()),
            persistence: Some(false),
        };
        Machine {
            name,
            inventory: Inventory {
                slurm_order: gpus.iter().map(device).collect(),
                gpus,
                ..Inventory::default()
            },
            policy,
            is_diskless: false,
            as_found,
            settings: [as_found; GPUS].map(Cell::new),
            demands: [None; GPUS],
            set_by_hand: Default::default(),
            trouble: Trouble::None,
            files: RefCell::default(),
            unsaved: UnsavedAllocations::default(),
            fuse: Cell::default(),
            writes: RefCell::default(),
            booted: now - Duration::from_secs(600),
            clock_error: ClockStep(700 * node as i64 - 1400),
            now,
            energies: std::array::from_fn(|_| Cell::new((now, 0))),
            is_killed: Cell::default(),
            boots: 0,
            uptime_ns: Cell::default(),
        }
    }

    pub fn limits(&self) -> [Watts; GPUS] {
        self.settings
            .each_ref()
            .map(|settings| settings.get().limit.unwrap().round_up())
    }

    /// One step of one process. There is no report if the process was killed on the way.
    pub fn converge(
        &mut self,
        now: Timestamp,
        is_agent: bool,
        step: ConvergeStep,
    ) -> Option<NodeReport> {
        self.now = now + self.clock_error;
        let uptime_ns = now.since(self.booted).as_nanos() as u64;
        self.uptime_ns.set(self.uptime_ns.get().max(uptime_ns));
        let writer = Writer {
            node: self.name,
            policy: &self.policy,
            has_server: true,
            expects_budget: self.is_diskless,
            is_agent,
            disk: &*self,
            unsaved: &self.unsaved,
            gpus: match self.trouble {
                Trouble::NoDriver => Err("no driver"),
                _ => Ok((&*self, &self.inventory)),
            },
            system: &*self,
        };
        let report = writer.converge(step).unwrap();
        if self.is_killed.take() {
            self.unsaved.clear();
            return None;
        }
        Some(report)
    }

    pub fn reboot(&mut self, how: Reboot, now: Timestamp) {
        self.booted = now;
        self.boots += 1;
        self.unsaved.clear();
        self.uptime_ns.set(0);
        self.settings = [self.as_found; GPUS].map(Cell::new);
        if self.is_diskless {
            self.files.take();
        } else if let Reboot::PowerCut { writes_lost } = how {
            let Files {
                flushed, versions, ..
            } = self.files.take();
            self.files.replace(Files {
                record: versions.into_iter().nth(writes_lost),
                original_settings: flushed.clone(),
                flushed,
                ..Files::default()
            });
        }
    }

    /// Whether the process is still there to make one more write.
    fn lives_to_write(&self) -> bool {
        if let Some(left) = self.fuse.get() {
            self.fuse.set(left.checked_sub(1));
            self.is_killed.set(left == 0);
        }
        !self.is_killed.get()
    }

    fn write_file(&self, write: impl FnOnce(&mut Files)) -> Result<(), &'static str> {
        if self.trouble == Trouble::FullDisk {
            return Err("no space left on device");
        }
        if self.lives_to_write() {
            write(&mut self.files.borrow_mut());
        }
        Ok(())
    }

    /// The record as a process would rebuild it now.
    pub fn rebuild(&self) -> Record {
        let files = self.files.borrow();
        files.original_settings.clone().rebuild(
            self.boots.to_string(),
            files.published.values().cloned().collect(),
        )
    }

    /// Whether they were flushed.
    fn update_original_settings(
        &self,
        old: &OriginalSettings,
        record: &Record,
    ) -> Result<bool, &'static str> {
        let Some((original_settings, is_flushed)) = old.update(record) else {
            return Ok(false);
        };
        self.write_file(|files| {
            if is_flushed {
                files.flushed = original_settings.clone();
            }
            files.original_settings = original_settings;
        })?;
        Ok(is_flushed)
    }
}

impl NodeStorage for Machine {
    type Error = &'static str;

    fn load(&self) -> Result<Record, Self::Error> {
        let Some(record) = self.files.borrow().record.clone() else {
            return Ok(self.rebuild());
        };
        let spare = self.files.borrow().original_settings.clone();
        self.update_original_settings(&spare, &record).ok();
        Ok(record)
    }

    fn newest_generation(&self) -> Generation {
        self.files.borrow().generation
    }

    /// It is written in place, which a full disk allows.
    fn note_generation(&self, generation: Generation) -> bool {
        if self.lives_to_write() {
            self.files.borrow_mut().generation = generation;
        }
        true
    }

    fn lag(&self) -> Lag {
        self.files.borrow().lag
    }

    fn note_lag(&self, lag: Lag) {
        if self.lag() != lag && self.lives_to_write() {
            self.files.borrow_mut().lag = lag;
        }
    }

    fn save(&self, before: &Record, record: &Record) -> Result<(), Self::Error> {
        let is_flushed = self.update_original_settings(&OriginalSettings::of(before), record)?;
        if record == before {
            return Ok(());
        }
        self.write_file(|files| {
            files.record = Some(record.clone());
            files.versions.push_front(record.clone());
            files
                .versions
                .truncate(if is_flushed { 1 } else { KEPT_VERSIONS });
        })
    }

    fn post(&self, allocation: &NodeAllocation) -> Result<(), Self::Error> {
        self.write_file(|files| {
            drop(
                files
                    .outbox
                    .insert(allocation.id.clone(), allocation.clone()),
            )
        })
    }

    fn outbox(&self, most: usize) -> Result<Vec<NodeAllocation>, Self::Error> {
        Ok(self
            .files
            .borrow()
            .outbox
            .values()
            .take(most)
            .cloned()
            .collect())
    }

    fn publish(&self, entry: &LocalAllocation) -> Result<(), Self::Error> {
        let allocation = &entry.allocation;
        self.write_file(|files| {
            if allocation.is_open() {
                files.published.insert(allocation.id.clone(), entry.clone());
            } else {
                files.published.remove(&allocation.id);
            }
        })
    }

    fn publish_gpus(&self, _: &Record) -> Result<(), Self::Error> {
        self.write_file(|_| {})
    }

    fn publish_holders(&self, _: &Record) {}
}

impl GpuDriver for Machine {
    fn can_see(&self, _: &Gpu) -> bool {
        true
    }

    fn read_again(&self, gpu: &Gpu, _: &Reading, _: bool) -> Result<Reading, String> {
        self.read(gpu)
    }

    fn load(&self, _: &Gpu, _: LoadDetail) -> GpuLoad {
        GpuLoad::default()
    }

    fn set_clock_ceiling(&self, _: &Gpu, _: Option<Megahertz>) -> Result<(), String> {
        unreachable!("no job here has a bound on its slowdown")
    }

    fn read(&self, gpu: &Gpu) -> Result<Reading, String> {
        let slot = gpu.index.0 as usize;
        if self.trouble == Trouble::LostGpu(slot) {
            return Err("the GPU is lost".to_owned());
        }
        let settings = self.settings[slot].get();
        Ok(Reading {
            settings,
            enforced_limit: settings.limit,
            enforced_profiles: settings.profiles.unwrap(),
            draw: self.demands[slot].map(|watts| watts.min(self.limits()[slot]).into()),
            module_limit: None,
        })
    }

    /// One part at a time, in the hook's order, so that a process can die between them.
    fn write(
        &self,
        gpu: &Gpu,
        from: &Reading,
        wanted: GpuSettings,
    ) -> Result<(Reading, Option<String>), String> {
        let slot = gpu.index.0 as usize;
        let from = from.settings;
        let held = GpuSettings {
            persistence: from.persistence.max(wanted.persistence),
            ..from
        };
        let with_limit = GpuSettings {
            limit: wanted.limit,
            ..held
        };
        let with_profiles = GpuSettings {
            profiles: wanted.profiles,
            ..with_limit
        };
        for next in [held, with_limit, with_profiles, wanted] {
            let before = self.settings[slot].get();
            if next == before || self.trouble == Trouble::IgnoredWrites || !self.lives_to_write() {
                continue;
            }
            self.check_rule_3(gpu, next);
            self.settings[slot].set(next);
            if next.limit != before.limit {
                let limit = self.limits()[slot];
                self.writes.borrow_mut().push(Write { slot, limit });
            }
        }
        let reading = self.read(gpu)?;
        Ok((
            reading,
            (reading.settings != wanted).then(|| "not kept".to_owned()),
        ))
    }

    fn counters(&self, gpu: &Gpu) -> Counters {
        let slot = gpu.index.0 as usize;
        let draw = self.demands[slot].map(|watts| watts.min(self.limits()[slot]));
        let (last, counted_mj) = self.energies[slot].get();
        let energy_mj =
            counted_mj + self.now.0.saturating_sub(last.0) * u64::from(draw.unwrap_or_default().0);
        self.energies[slot].set((self.now, energy_mj));
        Counters {
            energy_mj: draw.and(Some(energy_mj)),
            throttled_ns: None,
        }
    }
}

impl Machine {
    /// Whether these settings are the boot's or another writer's, and not gpupower's own.
    pub fn is_the_site_s(&self, slot: usize, settings: GpuSettings) -> bool {
        let by_hand = self.set_by_hand[slot]
            .iter()
            .map(|limit| Some((*limit).into()));
        settings == self.as_found
            || settings.profiles == self.as_found.profiles
                && !self.set_by_hand[slot].is_empty()
                && by_hand
                    .chain([self.as_found.limit])
                    .any(|limit| limit == settings.limit)
    }

    fn check_rule_3(&self, gpu: &Gpu, next: GpuSettings) {
        let found_in = |record: &Record| record.found.get(&gpu.uuid).copied();
        let spare = found_in(&self.rebuild());
        // On a full disk, a copy that a killed process left behind cannot be mended.
        let record = self
            .files
            .borrow()
            .record
            .as_ref()
            .and_then(found_in)
            .filter(|_| self.trouble == Trouble::FullDisk);
        let slot = gpu.index.0 as usize;
        assert!(
            spare
                .or(record)
                .is_some_and(|found| self.is_the_site_s(slot, found)),
            "rule 3: {} is written, and its settings as found are not on disk",
            gpu.uuid
        );
        if next.limit > self.settings[slot].get().limit {
            let saved = self
                .files
                .borrow()
                .record
                .clone()
                .unwrap_or_else(|| self.rebuild());
            let site_limit = saved
                .settings_to_restore(&gpu.uuid)
                .and_then(|site| site.limit);
            assert!(
                next.limit <= site_limit || self.trouble == Trouble::FullDisk,
                "rule 3: {} is raised above its site limit",
                gpu.uuid
            );
        }
        assert!(
            next.persistence == Some(true) || next == self.as_found,
            "rule 3: {} holds a setting without persistence mode",
            gpu.uuid
        );
    }
}

impl System for Machine {
    fn now(&self) -> NodeTime {
        self.uptime_ns.set(self.uptime_ns.get() + 1);
        let uptime = Uptime {
            boot_id: self.boots.to_string(),
            uptime_ns: self.uptime_ns.get(),
        };
        NodeTime {
            wall: self.now,
            uptime,
        }
    }

    fn is_running(&self, _: u32) -> bool {
        true
    }

    fn log(&self, _: &dyn Display) {}
}
