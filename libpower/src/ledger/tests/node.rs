//! A node: the real record, over GPUs in memory.

use crate::gres::SlurmDevice;
use crate::hold::{GpuUse, Hold, HoldId};
use crate::inventory::{Gpu, Inventory, LimitRange, Reading, Settings};
use crate::job::Job;
use crate::node::{Contact, Record};
use crate::policy::Policy;
use crate::request::Request;
use crate::sync::{Report, Stamp};
use crate::units::{GpuIndex, SlurmIndex, Timestamp, Watts};

pub const GPUS: usize = 3;
pub const RANGE: LimitRange = LimitRange {
    min: Watts(200),
    max: Watts(700),
};

pub struct Node {
    pub name: String,
    pub record: Record,
    pub settings: [Settings; GPUS],
    /// What each GPU would draw without a limit. Absent where it reports no draw.
    pub demands: [Option<Watts>; GPUS],
    /// Its GPUs take no writes.
    pub stuck: bool,
    /// No message reaches it or leaves it.
    pub cut_off: bool,
    reports: u64,
}

impl Node {
    pub fn new(name: &str) -> Node {
        let gpu = |index| Gpu {
            index: GpuIndex(index),
            uuid: format!("{name}/{index}"),
            range: Some(RANGE),
            ..Gpu::default()
        };
        let gpus: Vec<Gpu> = (0..GPUS as u32).map(gpu).collect();
        let device = |gpu: &Gpu| {
            Some(SlurmDevice {
                gpu_uuid: gpu.uuid.clone(),
                slice_uuid: None,
            })
        };
        let inventory = Inventory {
            slurm_order: gpus.iter().map(device).collect(),
            gpus,
            ..Inventory::default()
        };
        let as_found = Settings {
            limit: Some(RANGE.max.into()),
            persistence: Some(false),
            ..Settings::default()
        };
        Node {
            name: name.to_owned(),
            record: Record {
                inventory,
                ..Record::default()
            },
            settings: [as_found; GPUS],
            demands: [None; GPUS],
            stuck: false,
            cut_off: false,
            reports: 0,
        }
    }

    pub fn limits(&self) -> [Watts; GPUS] {
        self.settings
            .map(|settings| settings.limit.unwrap().round_up())
    }

    pub fn prolog(&mut self, job: &Job, request: Request, gpus: &[SlurmIndex], now: Timestamp) {
        let used = |index: &SlurmIndex| GpuUse {
            uuid: self.record.inventory.gpus[index.0 as usize].uuid.clone(),
            ..GpuUse::default()
        };
        let hold = Hold {
            id: HoldId(format!("{}/{}", self.name, job.id)),
            job: job.clone(),
            request,
            started: now,
            gpus: gpus.iter().map(used).collect(),
            ..Hold::default()
        };
        self.record.open(hold, now);
    }

    fn read(&self, slot: usize) -> Reading {
        Reading {
            settings: self.settings[slot],
            draw: self.demands[slot].map(|watts| watts.min(self.limits()[slot]).into()),
            ..Reading::default()
        }
    }

    /// Brings one GPU to its goal, and returns whether that was a raise.
    pub fn align(&mut self, slot: usize, policy: &Policy, contact: Contact) -> bool {
        let (gpu, before) = (&self.record.inventory.gpus[slot], self.read(slot));
        let goal = self.record.goal(gpu, &before, policy, contact);
        if self.stuck || goal.settings == before.settings {
            return false;
        }
        let found = self.record.found.entry(gpu.uuid.clone());
        found.or_insert(before.settings);
        self.settings[slot] = goal.settings;
        goal.settings.limit > before.settings.limit
    }

    pub fn report(&mut self) -> Report {
        self.reports += 1;
        let state = |(slot, gpu): (usize, &Gpu)| {
            self.record
                .gpu_state(&gpu.uuid, Some(self.read(slot)), None)
        };
        let inventory = &self.record.inventory;
        Report {
            node: self.name.clone(),
            from_agent: true,
            stamp: Stamp {
                uptime_ns: self.reports,
                ..Stamp::default()
            },
            generation: self.record.desired.generation,
            inventory: Some(inventory.clone()),
            gpus: inventory.gpus.iter().enumerate().map(state).collect(),
            holds: self.record.holds.clone(),
            ..Report::default()
        }
    }
}
