//! The one function that writes GPUs. The hooks, the agent and the simulation give it their own machine.

mod align;
mod clocks;
mod machine;
mod original_settings;
mod plan;
mod sync;
mod unsaved;

use std::collections::BTreeSet;

use crate::allocation::NodeAllocation;
use crate::clock::NodeTime;
use crate::counters::Counters;
use crate::gpu::{Gpu, Inventory};
use crate::node::{GrantFreshness, Record};
use crate::policy::Policy;
use crate::protocol::sync::{Generation, NodeReport};
use crate::units::GpuIndex;
use plan::Aligner;
use sync::OUTBOX_BATCH;

pub use machine::{GpuDriver, Lag, LoadDetail, NodeStorage, System};
pub use original_settings::OriginalSettings;
pub use sync::{AGENT_PATIENCE, AgentSyncState, HookSyncState, SyncStage};
pub use unsaved::UnsavedAllocations;

/// Which GPUs are read, besides those that the step changes.
#[derive(Clone, Copy)]
pub enum ReadScope<'a> {
    Nothing,
    /// All of them, if the server governs the node. This is how drift is repaired without an agent.
    Governed,
    /// These, with their counters.
    Telemetry(&'a [GpuIndex]),
}

impl ReadScope<'_> {
    fn samples(self, gpu: &Gpu) -> bool {
        matches!(self, ReadScope::Telemetry(due) if due.contains(&gpu.index))
    }
}

/// One step under the node's lock.
pub struct ConvergeStep<'a> {
    pub stage: SyncStage,
    pub scope: ReadScope<'a>,
    pub change: &'a dyn Fn(&mut Record),
}

impl ConvergeStep<'_> {
    pub fn after(stage: SyncStage) -> ConvergeStep<'static> {
        ConvergeStep {
            stage,
            scope: ReadScope::Nothing,
            change: &|_| {},
        }
    }
}

/// The process that holds a node's lock.
pub struct Writer<'a, D> {
    pub node: &'a str,
    pub policy: &'a Policy,
    pub has_server: bool,
    /// The config names a topology, so a node that the server has never answered may lie inside a budget.
    pub expects_budget: bool,
    /// The agent stays a client of the driver, so its settings hold even without persistence mode.
    pub is_agent: bool,
    pub disk: &'a D,
    pub unsaved: &'a UnsavedAllocations,
    /// The driver and its GPUs, or why there are none.
    pub gpus: Result<(&'a dyn GpuDriver, &'a Inventory), &'a str>,
    pub system: &'a dyn System,
}

impl<D: NodeStorage> Writer<'_, D> {
    /// Changes the record, brings the GPUs in line with it, and reports what was read back.
    pub fn converge(&self, step: ConvergeStep) -> Result<NodeReport, D::Error> {
        let mut record = self.disk.load()?;
        let mut saved = record.clone();
        let published = record.clone();

        record.note_boot(&self.system.now());
        self.unsaved.add_to(&mut record, &self.system.now());
        self.forget_outdated_readings(&mut record);
        let mut newest = self.disk.newest_generation().max(record.desired.generation);
        let freshness = self.take_answer(&mut record, &mut newest, step.stage);
        record.end_steps(|step| !self.system.is_running(step.keeper_pid));
        (step.change)(&mut record);
        let energies = self.read_counters(&mut record, step.scope);

        let mut problem = None;
        match self.gpus {
            Ok((driver, inventory)) => {
                record.note_inventory(inventory);
                record.note_base_load(self.policy.base_load);
                let aligner = Aligner {
                    writer: self,
                    driver,
                    freshness,
                    scope: step.scope,
                    energies: &energies,
                };
                // An older record than the newest answer has grants that the server may have taken back.
                let keeps_watts =
                    freshness == Some(GrantFreshness::Lost) && record.desired.generation == newest;
                let aligned = if keeps_watts {
                    aligner.align_offline(inventory, &mut saved, &mut record)
                } else {
                    aligner.align(inventory, &mut saved, &mut record)
                };
                problem = aligned.err();
            }
            Err(why) => record.audit_unreadable(why, |_| true),
        }
        record.drop_handed_over_readings(|uuid| self.visible(uuid).is_some());

        // A node that cannot write its files still reports, so that the server and its admins learn of it.
        let mut ended = record.allocations.clone();
        ended.retain(|allocation| !allocation.is_open());
        match self.write_files(&published, &saved, &mut record) {
            Ok(()) => self.unsaved.clear(),
            Err(error) => {
                self.unsaved.keep(&record, &saved);
                problem = Some(error);
            }
        }
        self.disk.note_lag(match problem {
            Some(_) => self.disk.lag().with_readings(),
            // Without the driver, the record may not know which GPUs the indices mean.
            None if self.gpus.is_err() => self.disk.lag(),
            None => Lag::NONE,
        });
        self.disk.publish_holders(&record);
        // The server gives watts away on this report, so no older answer may ever be applied after it.
        if problem.is_none() {
            newest = newest.max(record.desired.generation);
        }
        let mut report = self.report(record, ended, problem);
        for gpu in &mut report.gpus {
            let sampled = energies.iter().find(|(uuid, ..)| *uuid == gpu.uuid);
            gpu.has_old_draw = sampled.is_none();
            gpu.energy_mj = sampled.and_then(|(_, energy_mj, _)| *energy_mj);
        }
        report.generation = newest;
        Ok(report)
    }

    /// A reading that was not saved may have been reported, so an older one must never follow it.
    fn forget_outdated_readings(&self, record: &mut Record) {
        let lag = self.disk.lag();
        if lag == Lag::NONE {
            return;
        }
        record.drop_readings();
        let inventory = self.gpus.map_or(&record.inventory, |(_, seen)| seen);
        let written = inventory.gpus.iter().filter(|gpu| lag.has_write(gpu.index));
        for uuid in Vec::from_iter(written.map(|gpu| gpu.uuid.clone())) {
            record.note_unsaved_write(&uuid);
        }
    }

    /// `None` while the GPUs are only to be read.
    fn take_answer(
        &self,
        record: &mut Record,
        newest: &mut Generation,
        stage: SyncStage,
    ) -> Option<GrantFreshness> {
        match stage {
            SyncStage::AboutToAsk => None,
            SyncStage::Pending => Some(GrantFreshness::Pending),
            SyncStage::Down => {
                if self.has_server {
                    // Nobody would notice a new phase.
                    record.desired.clock_settings.clear();
                } else {
                    record.desired.policy = None;
                }
                record.go_on_without_job_policy();
                record.desired.budgeted |=
                    self.expects_budget && record.is_new && record.is_unanswered_since_boot;
                Some(GrantFreshness::Lost)
            }
            SyncStage::Answered(desired, sent) => {
                record.note_answered(&sent.allocations);
                let generation = desired.generation;
                if generation < *newest || !record.accept(*desired, &self.system.now()) {
                    return Some(GrantFreshness::Pending);
                }
                if generation > *newest && self.disk.note_generation(generation) {
                    *newest = generation;
                }
                // An answer from before a move counts on limits that the GPUs no longer have.
                if !record.has_told_of_moves(&sent.gpus) {
                    return Some(GrantFreshness::Pending);
                }
                record.drop_offline_limits();
                Some(GrantFreshness::Fresh)
            }
        }
    }

    /// The driver and the GPU of this UUID, if this process can read it.
    fn visible(&self, uuid: &str) -> Option<(&dyn GpuDriver, &Gpu)> {
        let (driver, inventory) = self.gpus.ok()?;
        let mut named = inventory.gpus.iter().filter(|gpu| gpu.uuid == uuid);
        Some((driver, named.find(|gpu| driver.can_see(gpu))?))
    }

    /// A module's energy says nothing of one GPU's draw, so there only the agent's samples can judge throttled time.
    fn counters(&self, driver: &dyn GpuDriver, gpu: &Gpu) -> Counters {
        let mut counters = driver.counters(gpu);
        if !self.is_agent && gpu.module.is_some_and(|module| module.has_the_counter) {
            counters.throttled_ns = None;
        }
        counters
    }

    /// Reads the counters of the GPUs that are sampled, and of allocations that begin or end. Gives the former's energy.
    fn read_counters(
        &self,
        record: &mut Record,
        scope: ReadScope,
    ) -> Vec<(String, Option<u64>, NodeTime)> {
        let mut uuids = BTreeSet::new();
        for allocation in &record.allocations {
            uuids.extend(allocation.gpus.iter().map(|gpu| gpu.uuid.clone()));
        }
        if let Ok((_, inventory)) = self.gpus {
            uuids.extend(inventory.gpus.iter().map(|gpu| gpu.uuid.clone()));
        }
        let mut energies = Vec::new();
        for uuid in uuids {
            let visible = self.visible(&uuid);
            let is_sampled = visible.is_some_and(|(_, gpu)| scope.samples(gpu));
            if !is_sampled && !record.awaits_counters(&uuid) {
                continue;
            }
            let counters = visible.map(|(driver, gpu)| self.counters(driver, gpu));
            let counters = counters.unwrap_or_default();
            record.note_energy(&uuid, counters.energy_mj);
            let now = self.system.now();
            record.advance_totals(&uuid, counters, &now);
            if is_sampled {
                energies.push((uuid, counters.energy_mj, now));
            }
        }
        record.totals_due.clear();
        energies
    }

    /// Ended allocations reach their files before they leave the record, so a crash repeats them and loses none.
    fn write_files(
        &self,
        published: &Record,
        saved: &Record,
        record: &mut Record,
    ) -> Result<(), D::Error> {
        for allocation in &record.allocations {
            if !allocation.is_open() {
                if self.has_server {
                    self.disk.post(allocation)?;
                }
                self.disk.publish(&allocation.clone().into())?;
            } else if !allocation.awaits_job_policy {
                let open = record.with_local_state(allocation);
                if !published.allocations.contains(allocation)
                    || published.local_state(&allocation.id) != open.local
                {
                    self.disk.publish(&open)?;
                }
            }
        }
        record.drop_ended_allocations();
        self.disk.save(saved, record)?;
        if !self.has_server {
            self.disk.publish_gpus(record)?;
        }
        Ok(())
    }

    fn report(
        &self,
        mut record: Record,
        ended: Vec<NodeAllocation>,
        problem: Option<D::Error>,
    ) -> NodeReport {
        let mut allocations = self.disk.outbox(OUTBOX_BATCH).unwrap_or_default();
        for allocation in ended {
            match allocations.iter_mut().find(|it| it.id == allocation.id) {
                Some(posted) if allocation.replaces(posted.ended_by()) => *posted = allocation,
                Some(_) => {}
                None => allocations.push(allocation),
            }
        }
        record.drop_ended_allocations();
        allocations.append(&mut record.allocations);
        let mut report = NodeReport {
            node: self.node.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            from_agent: self.is_agent,
            uptime: self.system.now().uptime,
            has_new_record: record.is_new,
            allocations,
            ..NodeReport::default()
        };
        if let Some(problem) = problem {
            self.system.log(&problem);
            report.problem = Some(format!("cannot write the node's files: {problem}"));
        }
        if let Err(why) = self.gpus {
            report.problem = Some(format!("NVML failed: {why}"));
        } else {
            report.inventory = Some(record.inventory);
            report.gpus = record.gpus;
        }
        report
    }
}
