//! Stores what the GPUs had, writes their target settings, and notes what was read back.

use super::ReadScope;
use super::machine::{NodeStorage, ReadBack};
use super::plan::{Aligner, PlannedWrite};
use crate::allocation::{AllocationId, Cause, NodeAllocation};
use crate::gpu::Inventory;
use crate::node::{GrantFreshness, Record};
use crate::protocol::sync::GpuState;

const WILL_NOT_HOLD: &str = "the driver forgets this GPU's settings when the hook exits, because \
                             persistence mode cannot be turned on; an admin can run \
                             nvidia-persistenced or gpupower's agent";
const SET_AGAIN: &str = "something changed the GPUs after gpupower's Prolog, most likely a later \
                         prolog script, so they were set again";

impl<D: NodeStorage> Aligner<'_, D> {
    /// Reads every GPU before it writes any, and lowers before it raises.
    pub fn align(
        &self,
        inventory: &Inventory,
        saved: &mut Record,
        record: &mut Record,
    ) -> Result<(), D::Error> {
        let visible = inventory.gpus.iter().filter(|gpu| self.driver.can_see(gpu));
        let mut plans = Vec::from_iter(visible.map(|gpu| self.plan(gpu, saved, record)));
        let starting = starting_allocations(saved);
        let stored = self.store_before_writing(&plans, saved, record);
        plans.sort_by_key(|plan| !plan.lowers());

        let mut states = Vec::new();
        let mut set_again = Vec::new();
        for mut plan in plans {
            let mut read_back = self.write(&mut plan, record);
            let drifted = note_drift(&plan, &starting, record);
            if plan.change().is_some() && self.will_hold(&read_back) {
                set_again.extend(drifted);
            } else if plan.change().is_some() {
                read_back =
                    self.after_volatile_write(&plan, read_back, &starting, &drifted, record);
            }
            let mut state = self.note_result(&plan, read_back, record);
            if self.scope.samples(plan.gpu) {
                self.sample(plan.gpu, &mut state, record);
            }
            self.align_clock(plan.gpu, &mut state, saved, record);
            states.push(state);
        }
        record.update_states(states);
        record.note_satisfied_allocations();
        // Only now, because any notice would keep a strict job from being satisfied.
        for allocation in &mut record.allocations {
            if set_again.contains(&allocation.id) {
                allocation.add_notice(SET_AGAIN.to_owned());
            }
        }
        stored
    }

    /// Without the server, new jobs get watts from the node's other GPUs, once those have been read back lower.
    pub fn align_offline(
        mut self,
        inventory: &Inventory,
        saved: &mut Record,
        record: &mut Record,
    ) -> Result<(), D::Error> {
        let gpus = Vec::from_iter(inventory.gpus.iter().filter(|gpu| self.driver.can_see(gpu)));
        let policy = self.writer.policy;
        let mut freshness = GrantFreshness::Lost;
        // If a GPU cannot be lowered, the second try goes without it.
        for _ in 0..2 {
            if !record.lend_watts(&gpus, policy) {
                break;
            }
            self.freshness = Some(GrantFreshness::Pending);
            self.align(inventory, saved, record)?;
            self.scope = ReadScope::Nothing;

            let mut moved = record.clone();
            let may_rise = moved.borrow_watts(&gpus, policy);
            self.writer.disk.save(saved, &moved)?;
            saved.clone_from(&moved);
            *record = moved;
            if may_rise {
                freshness = GrantFreshness::Kept;
                break;
            }
        }
        self.freshness = Some(freshness);
        self.align(inventory, saved, record)
    }

    /// What a GPU had, and the grant that allows the change, are on disk before the first write.
    fn store_before_writing(
        &self,
        plans: &[PlannedWrite],
        saved: &mut Record,
        record: &mut Record,
    ) -> Result<(), D::Error> {
        let disk = self.writer.disk;
        let mut will_write = false;
        let mut unsaved = disk.lag();
        for plan in plans {
            if let Some((reading, _)) = plan.change() {
                let found = record.found.entry(plan.gpu.uuid.clone());
                found.or_insert(reading.settings);
                will_write = true;
                unsaved = unsaved.with_write(plan.gpu.index);
            }
        }
        if !will_write {
            return Ok(());
        }
        // Or the next process would take these writes for another writer's.
        disk.note_lag(unsaved);
        let is_stored = record.found == saved.found
            && record.desired == saved.desired
            && record.site_limits() == saved.site_limits()
            && record.handed_over() == saved.handed_over()
            && record.unread_since_boot() == saved.unread_since_boot();
        if is_stored {
            return Ok(());
        }
        let stored = disk.save(saved, record);
        match stored {
            Ok(()) => saved.clone_from(record),
            Err(_) => record.found.clone_from(&saved.found),
        }
        stored
    }

    fn write(&self, plan: &mut PlannedWrite, record: &mut Record) -> ReadBack {
        let gpu = plan.gpu;
        let Some((&before, target)) = plan.change() else {
            return plan.reading.clone().map(|reading| (reading, None));
        };
        let Some(found) = record.found.get(&gpu.uuid) else {
            let fault = "its present settings cannot be saved, so it is left alone";
            return Ok((before, Some(fault.to_owned())));
        };
        if record.is_forgetful(&gpu.uuid) && !self.writer.is_agent {
            return Ok((before, Some(WILL_NOT_HOLD.to_owned())));
        }
        let wanted = target.settings;
        let (after, fault) = self.driver.write(gpu, &before, wanted)?;
        let got = after.settings;
        if got.profiles == before.settings.profiles || got.limit == wanted.limit {
            return Ok((after, fault));
        }
        // The new profiles have moved the limit. A job's profiles may keep it down, but never up.
        if let (Some(profiles), Some(limit)) = (got.profiles, got.limit)
            && got.profiles != found.profiles
            && got.limit != before.settings.limit
        {
            record.note_profile_limit(&gpu.uuid, profiles, limit);
            let limit = limit.round_up();
            let line = format!(
                "{profiles} has set its limit to {limit}, which is its ceiling with those profiles"
            );
            self.log(gpu, &line);
            plan.target_settings = self.target_settings(gpu, &before, record);
        }
        match &plan.target_settings {
            Some(target) => self.driver.write(gpu, &after, target.settings),
            None => Ok((after, fault)),
        }
    }

    /// Whether the settings outlast this process.
    fn will_hold(&self, read_back: &ReadBack) -> bool {
        self.writer.is_agent
            || matches!(read_back, Ok((reading, _)) if reading.settings.persistence == Some(true))
    }

    /// Another client of the driver may keep the settings alive, which only a check before the job's task can tell.
    /// Where that check has found them `drifted`, the write is undone, so that the record shows what the job will run at.
    fn after_volatile_write(
        &self,
        plan: &PlannedWrite,
        read_back: ReadBack,
        starting: &[AllocationId],
        drifted: &[AllocationId],
        record: &mut Record,
    ) -> ReadBack {
        let uuid = &plan.gpu.uuid;
        for allocation in &Vec::from_iter(record.open_on(uuid).cloned()) {
            let local = record.local_state_mut(&allocation.id);
            if drifted.contains(&allocation.id) {
                local.forgetful_gpus.insert(uuid.clone());
            } else if !is_checked_now(allocation, uuid, starting)
                && !local.forgetful_gpus.contains(uuid)
            {
                local.needs_check = true;
            }
        }
        if !drifted.is_empty()
            && let (Ok(before), Ok((after, _))) = (&plan.reading, &read_back)
        {
            let (reading, _) = self.driver.write(plan.gpu, after, before.settings)?;
            return Ok((reading, Some(WILL_NOT_HOLD.to_owned())));
        }
        read_back
    }

    fn note_result(&self, plan: &PlannedWrite, result: ReadBack, record: &mut Record) -> GpuState {
        let gpu = plan.gpu;
        let uuid = &gpu.uuid;
        let (reading, fault) = match result {
            Ok((reading, fault)) => (Some(reading), fault),
            Err(error) => (None, Some(error)),
        };
        if let Some((before, target)) = plan.change() {
            let limit = reading.and_then(|reading| reading.settings.limit);
            if limit.is_none() || target.settings.limit != before.settings.limit {
                record.note_write(uuid, limit);
            }
        } else if reading.is_none() {
            record.note_unreadable(uuid);
        }
        match (&reading, &plan.target_settings, &fault) {
            (Some(reading), Some(target), _) => {
                if record.ends_period(uuid, target, reading) {
                    let counters = self.writer.counters(self.driver, gpu);
                    record.advance_totals(uuid, counters, &self.writer.system.now());
                }
                let now = self.writer.system.now();
                record.audit(gpu, target, reading, fault.as_deref(), &now);
                if plan.change().is_some() {
                    if target.cause == Cause::BootedOffline {
                        self.log(gpu, &target.cause.to_string());
                    }
                    record.note_limit_written(uuid, &now);
                }
                if target.restores && fault.is_none() {
                    record.let_go(uuid);
                }
            }
            (None, _, Some(fault)) => record.audit_unreadable(fault, |it| it == uuid),
            _ => {}
        }
        if self.hands_over(plan, record) {
            record.hand_over(uuid, reading.map(|reading| reading.settings));
        }
        let known_fault = record.state(uuid).and_then(|state| state.fault.as_ref());
        if let Some(fault) = fault.as_ref().filter(|fault| Some(*fault) != known_fault) {
            self.log(gpu, fault);
        }
        record.gpu_state(uuid, reading, fault)
    }

    /// Whether this pass has had its one try at putting the GPU back for an engineer.
    fn hands_over(&self, plan: &PlannedWrite, record: &Record) -> bool {
        match &plan.target_settings {
            Some(target) => target.hands_over,
            None => {
                plan.reading.is_err()
                    && self.freshness == Some(GrantFreshness::Fresh)
                    && record.awaits_handover(&plan.gpu.uuid)
            }
        }
    }
}

/// The allocations whose next task has yet to start.
fn starting_allocations(saved: &Record) -> Vec<AllocationId> {
    let ids = saved.open_allocations().map(|open| open.id.clone());
    ids.filter(|id| saved.local_state(id).needs_check).collect()
}

/// Whether the GPU was set for this allocation earlier, and is now read again before its task.
fn is_checked_now(allocation: &NodeAllocation, uuid: &str, starting: &[AllocationId]) -> bool {
    starting.contains(&allocation.id) && allocation.gpu(uuid).and_then(|it| it.latest()).is_some()
}

/// Gives the starting allocations that have lost their settings on this GPU. They are no longer satisfied.
fn note_drift(
    plan: &PlannedWrite,
    starting: &[AllocationId],
    record: &mut Record,
) -> Vec<AllocationId> {
    let mut drifted = Vec::new();
    for allocation in record.open_allocations_mut() {
        if plan.has_drifted
            && allocation.dps.is_none()
            && is_checked_now(allocation, &plan.gpu.uuid, starting)
        {
            allocation.satisfied = false;
            drifted.push(allocation.id.clone());
        }
    }
    drifted
}
