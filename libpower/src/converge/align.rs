//! Stores what the GPUs had, writes their goals, and notes what was read back.

use super::plan::Plan;
use super::{Disk, Driver, Look, Writer};
use crate::allocation::{AllocationId, NodeAllocation};
use crate::gpu::{Gpu, Inventory, Reading};
use crate::node::{Contact, ProfileLimit, Record};
use crate::protocol::sync::GpuState;

const WILL_NOT_HOLD: &str = "the driver forgets this GPU's settings when the hook exits, because \
                             persistence mode cannot be turned on; an admin can run \
                             nvidia-persistenced or gpupower's agent";
const SET_AGAIN: &str = "something changed the GPUs after gpupower's Prolog, most likely a later \
                         prolog script, so they were set again";

/// The read-back, and why it is not the goal.
type Outcome = Result<(Reading, Option<String>), String>;

impl<D: Disk> Writer<'_, D> {
    /// With no `contact`, nothing is written.
    pub(super) fn align(
        &self,
        driver: &dyn Driver,
        inventory: &Inventory,
        saved: &mut Record,
        record: &mut Record,
        contact: Option<Contact>,
        look: Look,
    ) -> Result<(), D::Error> {
        let mut plans = Vec::new();
        for gpu in inventory.gpus.iter().filter(|gpu| driver.can_see(gpu)) {
            plans.push(self.plan(driver, gpu, saved, record, contact, look));
        }
        let starting = starting_allocations(saved);
        let stored = self.store_before_writing(&plans, saved, record);
        plans.sort_by_key(|plan| !plan.lowers());

        let (mut states, mut set_again) = (Vec::new(), Vec::new());
        for mut plan in plans {
            let gpu = plan.gpu;
            let mut outcome = self.write(driver, &mut plan, record, contact);
            let has_written = plan.change().is_some();
            let will_hold = self.is_agent
                || matches!(&outcome, Ok((reading, _)) if reading.settings.persistence == Some(true));
            let mut is_forgotten = false;
            for allocation in record
                .allocations
                .iter_mut()
                .filter(|allocation| allocation.is_open())
            {
                let Some(used) = allocation
                    .gpus
                    .iter_mut()
                    .find(|used| used.uuid == gpu.uuid)
                else {
                    continue;
                };
                let is_second_look = used.latest().is_some() && starting.contains(&allocation.id);
                if !is_second_look {
                    // Another client of the driver may keep the settings alive. Only a second look tells.
                    allocation.needs_check |= has_written && !will_hold && !used.forgets_settings;
                } else if plan.has_drifted && allocation.dps.is_none() {
                    allocation.satisfied = false;
                    if has_written && will_hold {
                        set_again.push(allocation.id.clone());
                    } else if has_written {
                        used.forgets_settings = true;
                        is_forgotten = true;
                    }
                }
            }
            // The record is to show what the job will run at.
            if is_forgotten && let (Ok(before), Ok((after, _))) = (&plan.reading, &outcome) {
                let undone = driver.write(gpu, after, before.settings);
                outcome = undone.map(|(reading, _)| (reading, Some(WILL_NOT_HOLD.to_owned())));
            }
            let mut state = self.note_outcome(driver, &plan, outcome, record);
            if look.samples(gpu) {
                state.utilization_pct = driver.utilization(gpu);
            }
            states.push(state);
        }
        record.update_states(states);
        record.note_satisfied_allocations();
        // Only now, because any notice would keep a strict job from being satisfied.
        for allocation in record
            .allocations
            .iter_mut()
            .filter(|allocation| set_again.contains(&allocation.id))
        {
            allocation.add_notice(SET_AGAIN.to_owned());
        }
        stored
    }

    /// What a GPU had, and the grant that allows the change, are on disk before the first write.
    fn store_before_writing(
        &self,
        plans: &[Plan],
        saved: &mut Record,
        record: &mut Record,
    ) -> Result<(), D::Error> {
        let (mut will_write, mut unsaved) = (false, self.disk.lag());
        for plan in plans {
            if let Some((reading, _)) = plan.change() {
                let found = record.found.entry(plan.gpu.uuid.clone());
                found.or_insert(reading.settings);
                (will_write, unsaved) = (true, unsaved.with_write(plan.gpu.index));
            }
        }
        if !will_write {
            return Ok(());
        }
        // Or the next process would take these writes for another writer's.
        self.disk.note_lag(unsaved);
        let is_stored = (
            &record.found,
            &record.site_limits,
            &record.desired,
            &record.unread_since_boot,
        ) == (
            &saved.found,
            &saved.site_limits,
            &saved.desired,
            &saved.unread_since_boot,
        );
        if is_stored {
            return Ok(());
        }
        let stored = self.disk.save(saved, record);
        match stored {
            Ok(()) => saved.clone_from(record),
            Err(_) => record.found.clone_from(&saved.found),
        }
        stored
    }

    fn write(
        &self,
        driver: &dyn Driver,
        plan: &mut Plan,
        record: &mut Record,
        contact: Option<Contact>,
    ) -> Outcome {
        let gpu = plan.gpu;
        let Some((&before, target_settings)) = plan.change() else {
            return plan.reading.clone().map(|reading| (reading, None));
        };
        let Some(found) = record.found.get(&gpu.uuid) else {
            let fault = "its present settings cannot be saved, so it is left alone";
            return Ok((before, Some(fault.to_owned())));
        };
        let forgets = |allocation: &NodeAllocation| {
            allocation
                .gpu(&gpu.uuid)
                .is_some_and(|it| it.forgets_settings)
        };
        if !self.is_agent && record.open_allocations().any(forgets) {
            return Ok((before, Some(WILL_NOT_HOLD.to_owned())));
        }
        let wanted = target_settings.settings;
        let (after, fault) = driver.write(gpu, &before, wanted)?;
        let got = after.settings;
        if got.profiles == before.settings.profiles || got.limit == wanted.limit {
            return Ok((after, fault));
        }
        // The new profiles have moved the limit. A job's profiles may keep it down, but never up.
        if let (Some(profiles), Some(limit)) = (got.profiles, got.limit)
            && got.profiles != found.profiles
            && got.limit != before.settings.limit
        {
            let set = ProfileLimit { profiles, limit };
            record.profile_limits.insert(gpu.uuid.clone(), set);
            self.system.log(&format_args!(
                "GPU {}: {profiles} has set its limit to {}, which is its ceiling with those profiles",
                gpu.index,
                limit.round_up()
            ));
            plan.target_settings = self.target_settings(gpu, &before, record, contact);
        }
        match &plan.target_settings {
            Some(target_settings) => driver.write(gpu, &after, target_settings.settings),
            None => Ok((after, fault)),
        }
    }

    fn note_outcome(
        &self,
        driver: &dyn Driver,
        plan: &Plan,
        outcome: Outcome,
        record: &mut Record,
    ) -> GpuState {
        let (gpu, uuid) = (plan.gpu, &plan.gpu.uuid);
        let (reading, fault) = match outcome {
            Ok((reading, fault)) => (Some(reading), fault),
            Err(error) => (None, Some(error)),
        };
        if let Some((before, target_settings)) = plan.change() {
            let limit = reading.and_then(|reading| reading.settings.limit);
            if limit.is_none() || target_settings.settings.limit != before.settings.limit {
                record.note_write(uuid, limit);
            }
        } else if reading.is_none() {
            record.note_unreadable(uuid);
        }
        match (&reading, &plan.target_settings, &fault) {
            (Some(reading), Some(target_settings), _) => {
                if record.ends_period(uuid, target_settings, reading) {
                    let counters = self.counters(driver, gpu);
                    record.advance_meters(uuid, counters, &self.system.now());
                }
                let now = self.system.now();
                record.audit(gpu, target_settings, reading, fault.as_deref(), &now);
                if plan.change().is_some() {
                    record.note_limit_written(uuid, &now);
                }
                if target_settings.restores && fault.is_none() {
                    record.let_go(uuid);
                }
            }
            (None, _, Some(fault)) => record.audit_unreadable(uuid, fault),
            _ => {}
        }
        self.log_new_fault(gpu, fault.as_ref(), record);
        record.gpu_state(uuid, reading, fault)
    }

    fn log_new_fault(&self, gpu: &Gpu, fault: Option<&String>, record: &Record) {
        let known = record
            .state(&gpu.uuid)
            .and_then(|state| state.fault.as_ref());
        if let Some(fault) = fault.filter(|fault| Some(*fault) != known) {
            self.system.log(&format_args!("GPU {}: {fault}", gpu.index));
        }
    }
}

/// The allocations whose next task has yet to start.
fn starting_allocations(saved: &Record) -> Vec<AllocationId> {
    let starting = saved
        .open_allocations()
        .filter(|allocation| allocation.needs_check);
    starting.map(|allocation| allocation.id.clone()).collect()
}
