//! Reads GPUs, stores what they had, writes their goals, and notes what was read back.

use super::{Disk, Driver, Writer};
use crate::inventory::{Gpu, Reading};
use crate::node::{Contact, Goal, Record};
use crate::sync::GpuState;

/// One GPU before any write. It has no goal while it is unreadable or is only to be read.
struct Plan<'a> {
    gpu: &'a Gpu,
    reading: Result<Reading, String>,
    goal: Option<Goal>,
}

impl Plan<'_> {
    /// The reading and the goal, if they differ.
    fn change(&self) -> Option<(&Reading, &Goal)> {
        let both = self.reading.as_ref().ok().zip(self.goal.as_ref());
        both.filter(|(reading, goal)| reading.settings != goal.settings)
    }
}

impl<D: Disk> Writer<'_, D> {
    /// With no `contact`, the GPUs are only read.
    pub(super) fn align(
        &self,
        driver: &dyn Driver,
        gpus: &[&Gpu],
        saved: &mut Record,
        record: &mut Record,
        contact: Option<Contact>,
    ) -> Result<(), D::Error> {
        let plan = |gpu| self.plan(driver, gpu, saved, record, contact);
        let plans: Vec<Plan> = gpus.iter().copied().map(plan).collect();
        let stored = self.store_before_writing(&plans, saved, record);
        let carry_out = |plan| self.carry_out(driver, plan, record);
        let states = plans.into_iter().map(carry_out).collect();
        record.update_states(states);
        record.note_satisfied_holds();
        stored
    }

    fn plan<'g>(
        &self,
        driver: &dyn Driver,
        gpu: &'g Gpu,
        saved: &Record,
        record: &mut Record,
        contact: Option<Contact>,
    ) -> Plan<'g> {
        let reading = driver.read(gpu);
        let goal = reading.as_ref().ok().and_then(|reading| {
            record.complete_found(&gpu.uuid, reading.settings);
            record.audit_ending(&gpu.uuid, reading, |hold| {
                saved.open_holds().any(|open| open.id == hold.id)
            });
            let contact = contact.filter(|_| !record.awaits_ruling(&gpu.uuid))?;
            let goal = record.goal(gpu, reading, self.policy, contact);
            // The GPU may have come down since the server last heard, which turns a lowering into a raise.
            if record.desired.is_beneath_excess && goal.settings.limit > reading.settings.limit {
                return Some(record.goal(gpu, reading, self.policy, Contact::Pending));
            }
            Some(goal)
        });
        Plan { gpu, reading, goal }
    }

    /// What a GPU had, and the grant that allows the change, are on disk before the first write.
    fn store_before_writing(
        &self,
        plans: &[Plan],
        saved: &mut Record,
        record: &mut Record,
    ) -> Result<(), D::Error> {
        let mut will_write = false;
        for plan in plans {
            if let Some((reading, _)) = plan.change() {
                let found = record.found.entry(plan.gpu.uuid.clone());
                found.or_insert(reading.settings);
                will_write = true;
            }
        }
        if !will_write || (record.found == saved.found && record.desired == saved.desired) {
            return Ok(());
        }
        let stored = self.disk.save(saved, record);
        match stored {
            Ok(()) => saved.clone_from(record),
            Err(_) => record.found.clone_from(&saved.found),
        }
        stored
    }

    fn carry_out(&self, driver: &dyn Driver, plan: Plan, record: &mut Record) -> GpuState {
        let (gpu, uuid) = (plan.gpu, &plan.gpu.uuid);
        let outcome = match plan.change() {
            None => plan.reading.map(|reading| (reading, None)),
            Some((reading, _)) if !record.found.contains_key(uuid) => {
                let fault = "its present settings cannot be saved, so it is left alone";
                Ok((*reading, Some(fault.to_owned())))
            }
            Some((reading, goal)) => driver.write(gpu, reading.settings, goal.settings),
        };
        let (reading, fault) = outcome.map_or_else(
            |error| (None, Some(error)),
            |(reading, fault)| (Some(reading), fault),
        );
        match (reading, plan.goal, &fault) {
            (Some(reading), Some(goal), _) => {
                let (counters, now) = (|| driver.counters(gpu), self.system.now());
                record.audit(gpu, &goal, &reading, fault.as_deref(), counters, now);
                if goal.restores && reading.settings == goal.settings {
                    record.found.remove(uuid);
                }
            }
            (None, _, Some(fault)) => record.audit_unreadable(uuid, fault),
            _ => {}
        }
        let is_known = |old: &GpuState| (&old.uuid, &old.fault) == (uuid, &fault);
        if let Some(fault) = fault.as_ref().filter(|_| !record.gpus.iter().any(is_known)) {
            self.system.log(&format_args!("GPU {}: {fault}", gpu.index));
        }
        record.gpu_state(uuid, reading, fault)
    }
}
