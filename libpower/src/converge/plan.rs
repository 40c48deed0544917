//! Reads a GPU where that is needed, and works out what to write. A call to the driver can take 100 ms.

use super::{Disk, Driver, Look, Writer};
use crate::allocation::{NodeAllocation, allocations_on};
use crate::gpu::{Gpu, Reading};
use crate::node::{Contact, Record, TargetSettings};

/// One GPU before any write. It has no goal while it is unreadable or is only to be read.
pub(super) struct Plan<'a> {
    pub gpu: &'a Gpu,
    pub reading: Result<Reading, String>,
    pub target_settings: Option<TargetSettings>,
    /// The limit or the profiles are not as gpupower left them.
    pub has_drifted: bool,
}

impl Plan<'_> {
    /// The reading and the goal, if they differ.
    pub fn change(&self) -> Option<(&Reading, &TargetSettings)> {
        let both = self
            .reading
            .as_ref()
            .ok()
            .zip(self.target_settings.as_ref());
        both.filter(|(reading, target_settings)| reading.settings != target_settings.settings)
    }

    pub fn lowers(&self) -> bool {
        self.change().is_some_and(|(reading, target_settings)| {
            target_settings.settings.limit < reading.settings.limit
        })
    }
}

impl<D: Disk> Writer<'_, D> {
    /// With no `contact`, there is no goal.
    pub(super) fn plan<'g>(
        &self,
        driver: &dyn Driver,
        gpu: &'g Gpu,
        saved: &Record,
        record: &mut Record,
        contact: Option<Contact>,
        look: Look,
    ) -> Plan<'g> {
        let uuid = &gpu.uuid;
        let contact = contact.filter(|_| !record.awaits_job_policy(uuid));
        let last = record.last_reading(uuid);
        let is_due =
            look.samples(gpu) || matches!(look, Look::Governed) && record.desired.governs();
        let reading = match last.filter(|_| !is_due) {
            Some(last) => {
                let target_settings = self.target_settings(gpu, &last, record, contact);
                let would_write = target_settings
                    .as_ref()
                    .is_some_and(|target_settings| target_settings.settings != last.settings);
                if !would_write && !has_news_for(uuid, saved, record, contact) {
                    return Plan {
                        gpu,
                        reading: Ok(last),
                        target_settings,
                        has_drifted: false,
                    };
                }
                // Never write over what another writer has just set. What is saved as found must all be fresh.
                let is_found = record.found.contains_key(uuid);
                if is_found || would_write {
                    driver.read_again(gpu, &last, !is_found)
                } else {
                    driver.read(gpu)
                }
            }
            None => driver.read(gpu),
        };
        let mut plan = Plan {
            gpu,
            reading,
            target_settings: None,
            has_drifted: false,
        };
        if let Ok(reading) = &plan.reading {
            // A reset lifts a limit too, and the energy counter tells it from an admin.
            if record
                .settings_left(uuid)
                .is_some_and(|left| left.limit < reading.settings.limit)
            {
                record.note_energy(uuid, driver.counters(gpu).energy_mj);
            }
            if let Some(line) = record.notice_other_writer(gpu, reading, self.policy) {
                self.system.log(&format_args!("GPU {}: {line}", gpu.index));
            }
            record.complete_found(uuid, reading.settings);
            record.audit_ending(uuid, reading, |allocation| {
                saved
                    .open_allocations()
                    .any(|open| open.id == allocation.id)
            });
            plan.target_settings = self.target_settings(gpu, reading, record, contact);
            plan.has_drifted = last.is_some_and(|last| {
                (last.settings.limit, last.settings.profiles)
                    != (reading.settings.limit, reading.settings.profiles)
            });
        }
        plan
    }

    pub(super) fn target_settings(
        &self,
        gpu: &Gpu,
        reading: &Reading,
        record: &Record,
        contact: Option<Contact>,
    ) -> Option<TargetSettings> {
        let target_settings = record.target_settings(gpu, reading, self.policy, contact?);
        // The GPU may have come down since the server last heard, which turns a lowering into a raise.
        if record.desired.is_beneath_excess
            && target_settings.settings.limit > reading.settings.limit
        {
            return Some(record.target_settings(gpu, reading, self.policy, Contact::Pending));
        }
        Some(target_settings)
    }
}

/// Whether a user is about to be told of this GPU, or a job's record of it to be closed. Both need a fresh reading.
fn has_news_for(uuid: &str, saved: &Record, record: &Record, contact: Option<Contact>) -> bool {
    allocations_on(&record.allocations, uuid)
        .into_iter()
        .any(|allocation| {
            let before = saved
                .open_allocations()
                .find(|before| before.id == allocation.id);
            let is_unrecorded = allocation
                .gpu(uuid)
                .is_some_and(|gpu| gpu.latest().is_none());
            !allocation.is_open()
                || contact.is_some() && is_unrecorded
                || before.is_some_and(|before| {
                    before.needs_check && !allocation.needs_check
                        || has_new_step(before, allocation, uuid)
                })
        })
}

fn has_new_step(before: &NodeAllocation, allocation: &NodeAllocation, uuid: &str) -> bool {
    allocation.steps.iter().any(|step| {
        step.gpus.iter().any(|gpu| gpu == uuid) && before.steps.iter().all(|old| old.id != step.id)
    })
}
