//! The one function that writes GPUs, shared by the hooks and the agent, and the exchange around it.

use std::path::Path;
use std::time::Duration;

use api::calls::{SyncAgent, SyncNode};
use api::client::{Client, ClientError};
use host::node_files::{FileError, NodeLock};
use host::system::{now, stamp};
use libpower::hold::{EndedBy, Hold, HoldId};
use libpower::inventory::{Gpu, Inventory};
use libpower::meter::Gap;
use libpower::node::{Contact, Record};
use libpower::pace::PATIENCE;
use libpower::sync::{Desired, Report};

use crate::log;
use crate::nvml::Driver;
use crate::station::Station;

/// The most ended holds in one report.
const OUTBOX_BATCH: usize = 64;
const SERVER_TIME_LIMIT: Duration = Duration::from_secs(2);

/// What is known of the server when a step begins.
pub enum Link {
    /// Only record: the server's answer comes before any write.
    AboutToAsk,
    /// Write what is safe without an answer, which is yet to be asked for.
    Pending,
    /// The server's answer to a report with these holds.
    Answered(Desired, Vec<Hold>),
    Down,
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

/// Ends the holds that Slurm showed gone, if it was asked.
pub fn release_gone(record: &mut Record, gone: &Option<Vec<HoldId>>) {
    if let Some(gone) = gone {
        record.checked_with_slurm = now();
        record.end_holds(EndedBy::Slurm, now(), |hold| gone.contains(&hold.id));
    }
}

impl Station<'_> {
    /// Changes the record, brings the GPUs in line with it, and reports what was read back.
    pub fn converge(&self, step: Step) -> Result<Report, FileError> {
        let lock = self.files.lock(self.config.hook.deadline.0 / 4)?;
        let (mut record, damage) = self.files.load(&lock)?;
        damage
            .inspect(|damage| log::problem(format_args!("{damage}; it was set aside and rebuilt")));
        let mut saved = record.clone();
        let published = record.holds.clone();

        record.note_boot(&stamp().boot_id, now());
        let contact = match step.link {
            Link::AboutToAsk => None,
            Link::Pending => Some(Contact::Pending),
            Link::Down => {
                record.go_on_without_ruling();
                Some(Contact::Lost)
            }
            Link::Answered(desired, sent) => {
                record.forget_stored_periods(&sent);
                record.stop_awaiting(|hold| sent.iter().any(|sent| sent.id == hold.id));
                Some(if record.accept(desired, now()) {
                    Contact::Fresh
                } else {
                    Contact::Pending
                })
            }
        };
        record.end_steps(|step| !Path::new(&format!("/proc/{}", step.keeper_pid)).exists());
        (step.change)(&mut record);
        self.read_meters(&mut record, step.telemetry);

        let mut problem = None;
        match &self.gpus {
            Ok((driver, inventory)) => {
                remember_inventory(&mut record, inventory);
                let is_due = |gpu: &&Gpu| step.telemetry || record.needs_look(&saved, &gpu.uuid);
                let gpus: Vec<Gpu> = inventory.gpus.iter().filter(is_due).cloned().collect();
                problem = self
                    .align_gpus(driver, &gpus, &lock, &mut saved, &mut record, contact)
                    .err();
            }
            Err(why) => {
                for uuid in record
                    .open_holds()
                    .flat_map(|hold| &hold.gpus)
                    .map(|gpu| gpu.uuid.clone())
                    .collect::<Vec<_>>()
                {
                    record.audit_unreadable(&uuid, why);
                }
            }
        }

        // A node that cannot write its files still reports, so that the server and its admins learn of it.
        let ended: Vec<Hold> = record
            .holds
            .iter()
            .filter(|hold| !hold.is_open())
            .cloned()
            .collect();
        problem = self
            .file_away(&lock, &published, &saved, &mut record)
            .err()
            .or(problem);
        let mut holds = self.files.outbox(OUTBOX_BATCH).unwrap_or_default();
        holds.retain(|posted| ended.iter().all(|hold| hold.id != posted.id));
        holds.extend(ended.into_iter().chain(record.open_holds().cloned()));
        let problem = problem
            .inspect(|problem| log::problem(problem))
            .map(|problem| format!("cannot write the node's files: {problem}"));
        for gpu in &mut record.gpus {
            gpu.energy_mj = step
                .telemetry
                .then(|| self.counters(&gpu.uuid).energy_mj)
                .flatten();
        }
        Ok(Report {
            node: self.files.node.clone(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            from_agent: step.telemetry,
            stamp: stamp(),
            generation: record.desired.generation,
            inventory: self.gpus.is_ok().then_some(record.inventory),
            gpus: if self.gpus.is_ok() {
                record.gpus
            } else {
                Vec::new()
            },
            holds,
            problem: self
                .gpus
                .as_ref()
                .err()
                .map(|why| format!("NVML failed: {why}"))
                .or(problem),
        })
    }

    fn read_meters(&self, record: &mut Record, running_too: bool) {
        for hold in record
            .holds
            .iter_mut()
            .filter(|hold| running_too || !hold.is_open())
        {
            let rebooted = hold
                .ending
                .is_some_and(|ending| ending.by == EndedBy::Reboot);
            for gpu in &mut hold.gpus {
                if rebooted {
                    gpu.meter.interrupt(Gap::Reset);
                } else {
                    gpu.meter.advance(self.counters(&gpu.uuid), now());
                }
            }
        }
    }

    /// With no `contact`, the GPUs are only read.
    fn align_gpus(
        &self,
        driver: &Driver,
        gpus: &[Gpu],
        lock: &NodeLock,
        saved: &mut Record,
        record: &mut Record,
        contact: Option<Contact>,
    ) -> Result<(), FileError> {
        let readings: Vec<_> = gpus.iter().map(|gpu| driver.read(gpu)).collect();
        for (gpu, reading) in gpus
            .iter()
            .zip(&readings)
            .filter_map(|(gpu, reading)| Some((gpu, reading.as_ref().ok()?)))
        {
            record.complete_found(&gpu.uuid, reading.settings);
            record.audit_ending(&gpu.uuid, reading, |hold| {
                saved.open_holds().any(|open| open.id == hold.id)
            });
        }
        let goals = gpus.iter().zip(&readings).map(|(gpu, reading)| {
            Some(record.goal(
                gpu,
                reading.as_ref().ok()?,
                &self.config.policy,
                contact.filter(|_| !record.awaits_ruling(&gpu.uuid))?,
            ))
        });
        let goals: Vec<_> = goals.collect();

        // What a GPU had, and the grant that allows the change, are on disk before the first write.
        let mut must_save = false;
        for ((gpu, reading), goal) in gpus.iter().zip(&readings).zip(&goals) {
            if let Some((reading, _)) = reading
                .as_ref()
                .ok()
                .zip(goal.as_ref())
                .filter(|(reading, goal)| reading.settings != goal.settings)
            {
                record
                    .found
                    .entry(gpu.uuid.clone())
                    .or_insert(reading.settings);
                must_save |= record.found != saved.found || record.desired != saved.desired;
            }
        }
        let stored = if must_save {
            self.files.save(lock, saved, record)
        } else {
            Ok(())
        };
        match &stored {
            Ok(()) if must_save => saved.clone_from(record),
            Ok(()) => {}
            Err(_) => record.found.clone_from(&saved.found),
        }

        let mut states = Vec::new();
        for ((gpu, reading), goal) in gpus.iter().zip(readings).zip(goals) {
            let outcome = reading.and_then(|reading| {
                match goal
                    .as_ref()
                    .filter(|goal| goal.settings != reading.settings)
                {
                    None => Ok((reading, None)),
                    Some(_) if !record.found.contains_key(&gpu.uuid) => Ok((
                        reading,
                        Some(
                            "its present settings cannot be saved, so it is left alone".to_owned(),
                        ),
                    )),
                    Some(goal) => driver
                        .write(gpu, reading.settings, goal.settings)
                        .map(|(reading, fault)| (reading, fault.map(|fault| fault.to_string()))),
                }
            });
            let (reading, fault) = outcome.map_or_else(
                |error| (None, Some(error.to_string())),
                |(reading, fault)| (Some(reading), fault),
            );
            match (reading, goal, &fault) {
                (Some(reading), Some(goal), _) => {
                    record.audit(
                        gpu,
                        &goal,
                        &reading,
                        fault.as_deref(),
                        || driver.counters(gpu),
                        now(),
                    );
                    if goal.restores && reading.settings == goal.settings {
                        record.found.remove(&gpu.uuid);
                    }
                }
                (None, _, Some(fault)) => record.audit_unreadable(&gpu.uuid, fault),
                _ => {}
            }
            let is_news = |fault: &&String| {
                record
                    .gpus
                    .iter()
                    .all(|old| (&old.uuid, old.fault.as_ref()) != (&gpu.uuid, Some(fault)))
            };
            fault
                .as_ref()
                .filter(is_news)
                .inspect(|fault| log::problem(format_args!("GPU {}: {fault}", gpu.index)));
            states.push(record.gpu_state(&gpu.uuid, reading, fault));
        }
        record.update_states(states);
        record.note_satisfied_holds();
        stored
    }

    /// Ended holds reach their files before they leave the record, so a crash repeats them and loses none.
    fn file_away(
        &self,
        lock: &NodeLock,
        published: &[Hold],
        saved: &Record,
        record: &mut Record,
    ) -> Result<(), FileError> {
        for hold in record
            .holds
            .iter()
            .filter(|hold| !hold.is_open() || !(hold.awaits_ruling || published.contains(hold)))
        {
            if !hold.is_open() && self.config.server.url.is_some() {
                self.files.post(hold)?;
            }
            self.files.publish(hold)?;
        }
        record.holds.retain(Hold::is_open);
        self.files.save(lock, saved, record)?;
        if self.config.server.url.is_none() {
            self.files.publish_gpus(record)
        } else {
            Ok(())
        }
    }

    /// Sends a report. The server may hold its answer for `wait` while it has no news.
    pub fn sync(
        &self,
        client: &Client,
        report: Report,
        wait: Duration,
    ) -> Result<(Desired, Report), ClientError> {
        // An answer that empties the outbox is news.
        let wait = if report.holds.iter().all(Hold::is_open) {
            wait
        } else {
            Duration::ZERO
        };

        let call = SyncNode {
            report,
            wait_ms: wait.as_millis() as u64,
        };
        let (desired, call) = if call.report.from_agent {
            let call = SyncAgent { sync: call };
            (client.call(&call, wait + PATIENCE)?, call.sync)
        } else {
            (client.call(&call, wait + SERVER_TIME_LIMIT)?, call)
        };
        for hold in call.report.holds.iter().filter(|hold| !hold.is_open()) {
            self.files
                .remove_from_outbox(&hold.id)
                .unwrap_or_else(log::problem);
        }
        Ok((desired, call.report))
    }
}

/// Only Prolog and the agent work out Slurm's order. Others keep it while the GPUs are the same.
fn remember_inventory(record: &mut Record, seen: &Inventory) {
    let earlier = std::mem::replace(&mut record.inventory, seen.clone());
    if seen.slurm_order.is_empty() && (earlier.gpus == seen.gpus || !seen.unreadable.is_empty()) {
        record.inventory.slurm_order = earlier.slurm_order;
    }
}

/// Whether a report may have left more in the outbox.
pub fn is_full(report: &Report) -> bool {
    report.holds.iter().filter(|hold| !hold.is_open()).count() >= OUTBOX_BATCH
}
