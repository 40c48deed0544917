//! Reads a GPU where that is needed, and works out what to write. A call to the driver can take 100 ms.

use super::{GpuDriver, NodeStorage, ReadScope, Writer};
use crate::clock::NodeTime;
use crate::gpu::{Gpu, Reading};
use crate::node::{GrantFreshness, Record, TargetSettings};

/// One GPU before any write. It has no target while it is unreadable or is only to be read.
pub(super) struct PlannedWrite<'a> {
    pub gpu: &'a Gpu,
    pub reading: Result<Reading, String>,
    pub target_settings: Option<TargetSettings>,
    /// The limit or the profiles are not as gpupower left them.
    pub has_drifted: bool,
}

impl PlannedWrite<'_> {
    /// The reading and the target, if they differ.
    pub fn change(&self) -> Option<(&Reading, &TargetSettings)> {
        match (&self.reading, &self.target_settings) {
            (Ok(now), Some(target)) if now.settings != target.settings => Some((now, target)),
            _ => None,
        }
    }

    pub fn lowers(&self) -> bool {
        self.change()
            .is_some_and(|(reading, target)| target.settings.limit < reading.settings.limit)
    }
}

/// One pass over a node's GPUs.
pub(super) struct Aligner<'a, D> {
    pub writer: &'a Writer<'a, D>,
    pub driver: &'a dyn GpuDriver,
    /// Absent while the GPUs are only to be read.
    pub freshness: Option<GrantFreshness>,
    pub scope: ReadScope<'a>,
    /// By UUID: the energy counters of the GPUs that are sampled.
    pub energies: &'a [(String, Option<u64>, NodeTime)],
}

impl<D: NodeStorage> Aligner<'_, D> {
    pub fn plan<'g>(&self, gpu: &'g Gpu, saved: &Record, record: &mut Record) -> PlannedWrite<'g> {
        let uuid = &gpu.uuid;
        let last = record.last_reading(uuid);
        let is_due = self.scope.samples(gpu)
            || record.is_handed_over(uuid)
            || matches!(self.scope, ReadScope::Governed) && record.desired.governs();
        let reading = if !is_due && let Some(last) = last {
            let plan = PlannedWrite {
                gpu,
                reading: Ok(last),
                target_settings: self.target_settings(gpu, &last, record),
                has_drifted: false,
            };
            let would_write = plan.change().is_some();
            if !would_write && !has_news_for(&plan, saved, record) {
                return plan;
            }
            // Never write over what another writer has just set. What is saved as found must all be fresh.
            let is_found = record.found.contains_key(uuid);
            if is_found || would_write {
                self.driver.read_again(gpu, &last, !is_found)
            } else {
                self.driver.read(gpu)
            }
        } else {
            self.driver.read(gpu)
        };
        let mut plan = PlannedWrite {
            gpu,
            reading,
            target_settings: None,
            has_drifted: false,
        };
        if let Ok(reading) = &plan.reading {
            self.note_reading(gpu, reading, saved, record);
            plan.target_settings = self.target_settings(gpu, reading, record);
            plan.has_drifted = last.is_some_and(|last| {
                last.settings.limit != reading.settings.limit
                    || last.settings.profiles != reading.settings.profiles
            });
        }
        plan
    }

    /// Notes what has happened to the GPU since gpupower last saw it.
    fn note_reading(&self, gpu: &Gpu, reading: &Reading, saved: &Record, record: &mut Record) {
        let uuid = &gpu.uuid;
        // A reset lifts a limit too, and the energy counter tells it from an admin.
        let left = record.settings_left(uuid);
        if left.is_some_and(|left| left.limit < reading.settings.limit) {
            record.note_energy(uuid, self.driver.counters(gpu).energy_mj);
        }
        if let Some(line) = record.notice_other_writer(gpu, reading, self.writer.policy) {
            self.log(gpu, &line);
        }
        record.complete_found(uuid, reading.settings);
        record.audit_ending(uuid, reading, |ended| {
            saved.open_allocations().any(|open| open.id == ended.id)
        });
    }

    /// `None` while the GPU is only to be read.
    pub fn target_settings(
        &self,
        gpu: &Gpu,
        reading: &Reading,
        record: &Record,
    ) -> Option<TargetSettings> {
        if record.awaits_job_policy(&gpu.uuid) {
            return None;
        }
        let policy = self.writer.policy;
        let target = record.target_settings(gpu, reading, policy, self.freshness?);
        // The GPU may have come down since the server last heard, which turns a lowering into a raise.
        if record.desired.is_beneath_excess && target.settings.limit > reading.settings.limit {
            return Some(record.target_settings(gpu, reading, policy, GrantFreshness::Pending));
        }
        Some(target)
    }

    pub fn log(&self, gpu: &Gpu, line: &str) {
        let system = self.writer.system;
        system.log(&format_args!("GPU {}: {line}", gpu.index));
    }
}

/// Whether a user is about to be told of this GPU, or a job's record of it to be closed. Both need a fresh reading.
fn has_news_for(plan: &PlannedWrite, saved: &Record, record: &Record) -> bool {
    let uuid = &plan.gpu.uuid;
    record.allocations.iter().any(|allocation| {
        let Some(used) = allocation.gpu(uuid) else {
            return false;
        };
        if !allocation.is_open() || plan.target_settings.is_some() && used.latest().is_none() {
            return true;
        }
        let id = &allocation.id;
        let Some(before) = saved.open_allocations().find(|before| before.id == *id) else {
            return false;
        };
        let is_being_checked =
            saved.local_state(id).needs_check && !record.local_state(id).needs_check;
        let mut steps = allocation.steps.iter().filter(|step| step.counts_on(uuid));
        is_being_checked || steps.any(|step| before.steps.iter().all(|old| old.id != step.id))
    })
}
