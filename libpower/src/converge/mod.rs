//! The one function that writes GPUs. The hooks, the agent and the simulation give it their own machine.

mod align;
mod exchange;
mod machine;
mod original_settings;
mod plan;

use std::collections::BTreeSet;

use crate::allocation::NodeAllocation;
use crate::gpu::{Gpu, Inventory};
use crate::meter::Counters;
use crate::node::{Contact, Record};
use crate::policy::Policy;
use crate::protocol::sync::{DesiredState, Generation, NodeReport};
use crate::units::GpuIndex;

pub use exchange::Exchange;
pub use machine::{Disk, Driver, Lag, System};
pub use original_settings::OriginalSettings;

/// The most ended allocations in one report.
const OUTBOX_BATCH: usize = 64;

/// What is known of the server when a step begins.
pub enum Link {
    /// Only record: the server's answer comes before any write.
    AboutToAsk,
    /// Write what is safe without an answer, which is yet to be asked for.
    Pending,
    /// The server's answer to a report with these allocations.
    Answered(Box<DesiredState>, Vec<NodeAllocation>),
    Down,
}

impl Link {
    pub fn answered(desired: DesiredState, sent: NodeReport) -> Link {
        Link::Answered(Box::new(desired), sent.allocations)
    }
}

/// Which GPUs are read, besides those that the step changes.
#[derive(Clone, Copy)]
pub enum Look<'a> {
    Nothing,
    /// All of them, if the server governs the node. This is how drift is repaired without an agent.
    Governed,
    /// These, with their counters.
    Telemetry(&'a [GpuIndex]),
}

impl Look<'_> {
    fn samples(self, gpu: &Gpu) -> bool {
        matches!(self, Look::Telemetry(due) if due.contains(&gpu.index))
    }
}

/// One step under the node's lock.
pub struct Step<'a> {
    pub link: Link,
    pub look: Look<'a>,
    pub change: &'a dyn Fn(&mut Record),
}

impl Step<'_> {
    pub fn after(link: Link) -> Step<'static> {
        Step {
            link,
            look: Look::Nothing,
            change: &|_| {},
        }
    }
}

/// The process that holds a node's lock.
pub struct Writer<'a, D> {
    pub node: &'a str,
    pub policy: &'a Policy,
    pub has_server: bool,
    /// The agent stays a client of the driver, so its settings hold even without persistence mode.
    pub is_agent: bool,
    pub disk: &'a D,
    /// The driver and its GPUs, or why there are none.
    pub gpus: Result<(&'a dyn Driver, &'a Inventory), &'a str>,
    pub system: &'a dyn System,
}

impl<D: Disk> Writer<'_, D> {
    /// Changes the record, brings the GPUs in line with it, and reports what was read back.
    pub fn converge(&self, step: Step) -> Result<NodeReport, D::Error> {
        let mut record = self.disk.load()?;
        let mut saved = record.clone();
        let published = record.allocations.clone();

        record.note_boot(&self.system.now());
        self.forget_outdated_readings(&mut record);
        let mut newest = self.disk.newest_generation().max(record.desired.generation);
        let contact = self.take_link(&mut record, &mut newest, step.link);
        record.end_steps(|step| !self.system.is_running(step.keeper_pid));
        (step.change)(&mut record);
        let energies = self.read_meters(&mut record, step.look);

        let mut problem = None;
        match self.gpus {
            Ok((driver, inventory)) => {
                record.note_inventory(inventory);
                problem = self
                    .align(
                        driver,
                        inventory,
                        &mut saved,
                        &mut record,
                        contact,
                        step.look,
                    )
                    .err();
            }
            Err(why) => {
                let held = record
                    .open_allocations()
                    .flat_map(|allocation| &allocation.gpus);
                for uuid in held.map(|gpu| gpu.uuid.clone()).collect::<Vec<_>>() {
                    record.audit_unreadable(&uuid, why);
                }
            }
        }

        // A node that cannot write its files still reports, so that the server and its admins learn of it.
        let ended = record
            .allocations
            .iter()
            .filter(|allocation| !allocation.is_open())
            .cloned()
            .collect();
        problem = self
            .file_away(&published, &saved, &mut record)
            .err()
            .or(problem);
        self.disk.note_lag(match problem {
            Some(_) => self.disk.lag().with_readings(),
            // Without the driver, the record may not know which GPUs the indices mean.
            None if self.gpus.is_err() => self.disk.lag(),
            None => Lag::NONE,
        });
        self.disk.publish_holders(&record);
        // The server gives watts away on this word, so no older answer may ever be applied after it.
        let generation = if problem.is_none() {
            newest.max(record.desired.generation)
        } else {
            newest
        };
        let mut report = self.report(record, ended, problem);
        for gpu in &mut report.gpus {
            let sampled = energies.iter().find(|(uuid, _)| *uuid == gpu.uuid);
            gpu.has_old_draw = sampled.is_none();
            gpu.energy_mj = sampled.and_then(|(_, energy_mj)| *energy_mj);
        }
        Ok(NodeReport {
            generation,
            ..report
        })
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
    fn take_link(
        &self,
        record: &mut Record,
        newest: &mut Generation,
        link: Link,
    ) -> Option<Contact> {
        match link {
            Link::AboutToAsk => None,
            Link::Pending => Some(Contact::Pending),
            Link::Down => {
                record.go_on_without_job_policy();
                Some(Contact::Lost)
            }
            Link::Answered(desired, sent) => {
                record.forget_stored_periods(&sent);
                record.stop_awaiting(|allocation| sent.iter().any(|sent| sent.id == allocation.id));
                let generation = desired.generation;
                if generation < *newest || !record.accept(*desired, &self.system.now()) {
                    return Some(Contact::Pending);
                }
                if generation > *newest && self.disk.note_generation(generation) {
                    *newest = generation;
                }
                Some(Contact::Fresh)
            }
        }
    }

    /// The driver and the GPU of this UUID, if this process can read it.
    fn visible(&self, uuid: &str) -> Option<(&dyn Driver, &Gpu)> {
        let (driver, inventory) = self.gpus.ok()?;
        let gpu = inventory.gpus.iter().find(|gpu| gpu.uuid == uuid)?;
        driver.can_see(gpu).then_some((driver, gpu))
    }

    /// A module's energy says nothing of one GPU's draw, so there only the agent's samples can judge throttled time.
    fn counters(&self, driver: &dyn Driver, gpu: &Gpu) -> Counters {
        let mut counters = driver.counters(gpu);
        if !self.is_agent && gpu.module.is_some_and(|module| module.has_the_counter) {
            counters.throttled_ns = None;
        }
        counters
    }

    /// Reads the counters of the GPUs that are sampled, and of allocations that begin or end. Gives the former's energy.
    fn read_meters(&self, record: &mut Record, look: Look) -> Vec<(String, Option<u64>)> {
        let held = record
            .allocations
            .iter()
            .flat_map(|allocation| &allocation.gpus);
        let present = self.gpus.iter().flat_map(|(_, inventory)| &inventory.gpus);
        let uuids: BTreeSet<String> = held
            .map(|gpu| gpu.uuid.clone())
            .chain(present.map(|gpu| gpu.uuid.clone()))
            .collect();
        let mut energies = Vec::new();
        for uuid in uuids {
            let visible = self.visible(&uuid);
            let is_sampled = visible.is_some_and(|(_, gpu)| look.samples(gpu));
            if !is_sampled && !record.awaits_counters(&uuid) {
                continue;
            }
            let counters = visible.map(|(driver, gpu)| self.counters(driver, gpu));
            let counters = counters.unwrap_or_default();
            record.note_energy(&uuid, counters.energy_mj);
            record.advance_meters(&uuid, counters, &self.system.now());
            if is_sampled {
                energies.push((uuid, counters.energy_mj));
            }
        }
        energies
    }

    /// Ended holds reach their files before they leave the record, so a crash repeats them and loses none.
    fn file_away(
        &self,
        published: &[NodeAllocation],
        saved: &Record,
        record: &mut Record,
    ) -> Result<(), D::Error> {
        let is_news = |allocation: &&NodeAllocation| {
            !allocation.is_open()
                || !(allocation.awaits_job_policy || published.contains(allocation))
        };
        for allocation in record.allocations.iter().filter(is_news) {
            if !allocation.is_open() && self.has_server {
                self.disk.post(allocation)?;
            }
            self.disk.publish(allocation)?;
        }
        record.allocations.retain(NodeAllocation::is_open);
        self.disk.save(saved, record)?;
        if self.has_server {
            Ok(())
        } else {
            self.disk.publish_gpus(record)
        }
    }

    fn report(
        &self,
        record: Record,
        ended: Vec<NodeAllocation>,
        problem: Option<D::Error>,
    ) -> NodeReport {
        let mut allocations = self.disk.outbox(OUTBOX_BATCH).unwrap_or_default();
        for allocation in ended {
            match allocations
                .iter_mut()
                .find(|posted| posted.id == allocation.id)
            {
                Some(posted) if allocation.replaces(posted.ended_by()) => *posted = allocation,
                Some(_) => {}
                None => allocations.push(allocation),
            }
        }
        allocations.extend(
            record
                .allocations
                .into_iter()
                .filter(NodeAllocation::is_open),
        );
        let problem = problem
            .inspect(|problem| self.system.log(problem))
            .map(|problem| format!("cannot write the node's files: {problem}"));
        let gpus = self.gpus.map_or_else(|_| Vec::new(), |_| record.gpus);
        NodeReport {
            node: self.node.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            from_agent: self.is_agent,
            uptime: self.system.now().uptime,
            has_new_record: record.is_new,
            inventory: self.gpus.is_ok().then_some(record.inventory),
            gpus,
            allocations,
            problem: self
                .gpus
                .err()
                .map(|why| format!("NVML failed: {why}"))
                .or(problem),
            ..NodeReport::default()
        }
    }
}
