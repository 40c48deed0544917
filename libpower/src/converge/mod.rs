//! The one function that writes GPUs. The hooks, the agent and the simulation give it their own machine.

mod align;
mod essentials;
mod exchange;
mod machine;

pub use essentials::Essentials;
pub use exchange::Exchange;
pub use machine::{Disk, Driver, System};

use crate::hold::{EndedBy, Hold};
use crate::inventory::{Gpu, Inventory};
use crate::meter::{Counters, Gap};
use crate::node::{Contact, Record};
use crate::policy::Policy;
use crate::sync::{Desired, Generation, Report};

/// The most ended holds in one report.
const OUTBOX_BATCH: usize = 64;

/// What is known of the server when a step begins.
pub enum Link {
    /// Only record: the server's answer comes before any write.
    AboutToAsk,
    /// Write what is safe without an answer, which is yet to be asked for.
    Pending,
    /// The server's answer to a report with these holds.
    Answered(Box<Desired>, Vec<Hold>),
    Down,
}

impl Link {
    pub fn answered(desired: Desired, sent: Report) -> Link {
        Link::Answered(Box::new(desired), sent.holds)
    }
}

/// One step under the node's lock.
pub struct Step<'a> {
    pub link: Link,
    /// Reads the running jobs' counters too.
    pub telemetry: bool,
    pub change: &'a dyn Fn(&mut Record),
}

impl Step<'_> {
    pub fn after(link: Link) -> Step<'static> {
        Step {
            link,
            telemetry: false,
            change: &|_| {},
        }
    }
}

/// The process that holds a node's lock.
pub struct Writer<'a, D> {
    pub node: &'a str,
    pub policy: &'a Policy,
    pub has_server: bool,
    pub disk: &'a D,
    /// The driver and its GPUs, or why there are none.
    pub gpus: Result<(&'a dyn Driver, &'a Inventory), &'a str>,
    pub system: &'a dyn System,
}

impl<D: Disk> Writer<'_, D> {
    /// Changes the record, brings the GPUs in line with it, and reports what was read back.
    pub fn converge(&self, step: Step) -> Result<Report, D::Error> {
        let mut record = self.disk.load()?;
        let mut saved = record.clone();
        let published = record.holds.clone();

        record.note_boot(&self.system.stamp().boot_id, self.system.now());
        let mut newest = self.disk.newest_generation().max(record.desired.generation);
        let contact = self.take_link(&mut record, &mut newest, step.link);
        record.end_steps(|step| !self.system.is_running(step.keeper_pid));
        (step.change)(&mut record);
        self.read_meters(&mut record, step.telemetry);

        let mut problem = None;
        match self.gpus {
            Ok((driver, inventory)) => {
                remember_inventory(&mut record, inventory);
                let is_due = |gpu: &&Gpu| step.telemetry || record.needs_look(&saved, &gpu.uuid);
                let gpus: Vec<&Gpu> = inventory.gpus.iter().filter(is_due).collect();
                problem = self
                    .align(driver, &gpus, &mut saved, &mut record, contact)
                    .err();
            }
            Err(why) => {
                let held = record.open_holds().flat_map(|hold| &hold.gpus);
                for uuid in held.map(|gpu| gpu.uuid.clone()).collect::<Vec<_>>() {
                    record.audit_unreadable(&uuid, why);
                }
            }
        }

        // A node that cannot write its files still reports, so that the server and its admins learn of it.
        let ended = record
            .holds
            .iter()
            .filter(|hold| !hold.is_open())
            .cloned()
            .collect();
        problem = self
            .file_away(&published, &saved, &mut record)
            .err()
            .or(problem);
        self.disk.publish_holders(&record);
        // The server gives watts away on this word, so no older answer may ever be applied after it.
        let generation = if problem.is_none() {
            newest.max(record.desired.generation)
        } else {
            newest
        };
        Ok(Report {
            generation,
            ..self.report(record, ended, problem, step.telemetry)
        })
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
                record.go_on_without_ruling();
                Some(Contact::Lost)
            }
            Link::Answered(desired, sent) => {
                record.forget_stored_periods(&sent);
                record.stop_awaiting(|hold| sent.iter().any(|sent| sent.id == hold.id));
                let generation = desired.generation;
                if generation < *newest || !record.accept(*desired, self.system.now()) {
                    return Some(Contact::Pending);
                }
                if generation > *newest && self.disk.note_generation(generation) {
                    *newest = generation;
                }
                Some(Contact::Fresh)
            }
        }
    }

    fn counters(&self, uuid: &str) -> Counters {
        let Ok((driver, inventory)) = self.gpus else {
            return Counters::default();
        };
        let gpu = inventory.gpus.iter().find(|gpu| gpu.uuid == uuid);
        gpu.map(|gpu| driver.counters(gpu)).unwrap_or_default()
    }

    fn read_meters(&self, record: &mut Record, running_too: bool) {
        let holds = record.holds.iter_mut();
        for hold in holds.filter(|hold| running_too || !hold.is_open()) {
            let rebooted = hold.ended_by() == Some(EndedBy::Reboot);
            for gpu in &mut hold.gpus {
                if rebooted {
                    gpu.meter.interrupt(Gap::Reset);
                } else {
                    gpu.meter
                        .advance(self.counters(&gpu.uuid), self.system.now());
                }
            }
        }
    }

    /// Ended holds reach their files before they leave the record, so a crash repeats them and loses none.
    fn file_away(
        &self,
        published: &[Hold],
        saved: &Record,
        record: &mut Record,
    ) -> Result<(), D::Error> {
        let is_news =
            |hold: &&Hold| !hold.is_open() || !(hold.awaits_ruling || published.contains(hold));
        for hold in record.holds.iter().filter(is_news) {
            if !hold.is_open() && self.has_server {
                self.disk.post(hold)?;
            }
            self.disk.publish(hold)?;
        }
        record.holds.retain(Hold::is_open);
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
        ended: Vec<Hold>,
        problem: Option<D::Error>,
        telemetry: bool,
    ) -> Report {
        let mut holds = self.disk.outbox(OUTBOX_BATCH).unwrap_or_default();
        for hold in ended {
            match holds.iter_mut().find(|posted| posted.id == hold.id) {
                Some(posted) if hold.replaces(posted.ended_by()) => *posted = hold,
                Some(_) => {}
                None => holds.push(hold),
            }
        }
        holds.extend(record.holds.into_iter().filter(Hold::is_open));
        let problem = problem
            .inspect(|problem| self.system.log(problem))
            .map(|problem| format!("cannot write the node's files: {problem}"));
        let mut gpus = self.gpus.map_or_else(|_| Vec::new(), |_| record.gpus);
        for gpu in &mut gpus {
            gpu.energy_mj = telemetry
                .then(|| self.counters(&gpu.uuid).energy_mj)
                .flatten();
        }
        Report {
            node: self.node.to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            from_agent: telemetry,
            stamp: self.system.stamp(),

            inventory: self.gpus.is_ok().then_some(record.inventory),
            gpus,
            holds,
            problem: self
                .gpus
                .err()
                .map(|why| format!("NVML failed: {why}"))
                .or(problem),
            ..Report::default()
        }
    }
}

/// Only Prolog and the agent work out Slurm's order. Others keep it while the GPUs are the same.
fn remember_inventory(record: &mut Record, seen: &Inventory) {
    let earlier = std::mem::replace(&mut record.inventory, seen.clone());
    if seen.slurm_order.is_empty() && (earlier.gpus == seen.gpus || !seen.unreadable.is_empty()) {
        record.inventory.slurm_order = earlier.slurm_order;
    }
}
