//! Gives libpower's converge function this machine's files, GPUs and clocks, and sends its reports.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use api::calls::{SyncAgent, SyncNode};
use api::client::{Client, ClientError};
use host::node_files::{FileError, NodeFiles, NodeLock};
use host::system::{now, stamp};
use libpower::converge::{self, Disk, System, Writer};
pub use libpower::converge::{Link, Step};
use libpower::hold::{EndedBy, Hold, HoldId};
use libpower::inventory::{Gpu, Reading, Settings};
use libpower::meter::Counters;
use libpower::node::Record;
use libpower::pace::PATIENCE;
use libpower::sync::{Desired, Generation, Report, Stamp};
use libpower::units::Timestamp;

use crate::log;
use crate::nvml::Driver;
use crate::station::Station;

const TROUBLED_PAUSE: Duration = Duration::from_millis(250);
const SERVER_TIME_LIMIT: Duration = Duration::from_secs(2);

/// Ends the holds that Slurm showed gone, if it was asked.
pub fn release_gone(record: &mut Record, gone: &Option<Vec<HoldId>>) {
    if let Some(gone) = gone {
        record.checked_with_slurm = now();
        record.end_holds(EndedBy::Slurm, now(), |hold| gone.contains(&hold.id));
    }
}

impl Station<'_> {
    /// Takes the node's lock for one step.
    pub fn converge(&self, step: Step) -> Result<Report, FileError> {
        let disk = LockedFiles {
            files: &self.files,
            lock: self.files.lock(self.config.hook.deadline.0 / 4)?,
            job_mapping_dir: self.config.dcgm.job_mapping_dir.as_deref(),
        };
        let writer = Writer {
            node: &self.files.node,
            policy: &self.config.policy,
            has_server: self.config.server.url.is_some(),
            disk: &disk,
            gpus: match &self.gpus {
                Ok((driver, inventory)) => Ok((driver, inventory)),
                Err(why) => Err(why),
            },
            system: &ThisSystem,
        };
        writer.converge(step)
    }

    /// Sends a report. The server may hold its answer for `wait` while it has no news.
    pub fn sync(
        &self,
        client: &Client,
        report: Report,
        wait: Duration,
    ) -> Result<(Desired, Report), ClientError> {
        // A node that cannot write its files may have the same news at every round, and must not spin.
        if report.problem.is_some() {
            std::thread::sleep(wait.min(TROUBLED_PAUSE));
        }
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

/// For a report that only shows how `applied` was carried out. `None` if that is still the answer.
pub fn confirm(
    client: &Client,
    report: Report,
    applied: &Desired,
) -> Result<Option<(Desired, Report)>, ClientError> {
    let call = SyncNode { report, wait_ms: 0 };
    let news = client.call_for_news(&call, applied, SERVER_TIME_LIMIT)?;
    Ok(news.map(|desired| (desired, call.report)))
}

struct LockedFiles<'a> {
    files: &'a NodeFiles,
    lock: NodeLock,
    job_mapping_dir: Option<&'a Path>,
}

impl Disk for LockedFiles<'_> {
    type Error = FileError;

    fn load(&self) -> Result<Record, FileError> {
        let (record, damage) = self.files.load(&self.lock)?;
        damage
            .inspect(|damage| log::problem(format_args!("{damage}; it was set aside and rebuilt")));
        Ok(record)
    }

    fn save(&self, before: &Record, record: &Record) -> Result<(), FileError> {
        self.files.save(&self.lock, before, record)
    }

    fn newest_generation(&self) -> Generation {
        self.lock.newest_generation()
    }

    fn note_generation(&self, generation: Generation) -> bool {
        self.lock.note_generation(generation).is_ok()
    }

    fn post(&self, hold: &Hold) -> Result<(), FileError> {
        self.files.post(hold)
    }

    fn outbox(&self, most: usize) -> Result<Vec<Hold>, FileError> {
        self.files.outbox(most)
    }

    fn publish(&self, hold: &Hold) -> Result<(), FileError> {
        self.files.publish(hold)
    }

    fn publish_gpus(&self, record: &Record) -> Result<(), FileError> {
        self.files.publish_gpus(record)
    }

    fn publish_holders(&self, record: &Record) {
        if let Some(folder) = self.job_mapping_dir {
            host::dcgm::publish(folder, record).unwrap_or_else(|error| {
                log::problem(format_args!("{}: {error}", folder.display()))
            });
        }
    }
}

impl converge::Driver for Driver {
    fn read(&self, gpu: &Gpu) -> Result<Reading, String> {
        Driver::read(self, gpu).map_err(|error| error.to_string())
    }

    fn write(
        &self,
        gpu: &Gpu,
        from: Settings,
        wanted: Settings,
    ) -> Result<(Reading, Option<String>), String> {
        let (reading, fault) =
            Driver::write(self, gpu, from, wanted).map_err(|error| error.to_string())?;
        Ok((reading, fault.map(|fault| fault.to_string())))
    }

    fn counters(&self, gpu: &Gpu) -> Counters {
        Driver::counters(self, gpu)
    }
}

struct ThisSystem;

impl System for ThisSystem {
    fn now(&self) -> Timestamp {
        now()
    }

    fn stamp(&self) -> Stamp {
        stamp()
    }

    fn is_running(&self, pid: u32) -> bool {
        Path::new(&format!("/proc/{pid}")).exists()
    }

    fn log(&self, problem: &dyn Display) {
        log::problem(problem);
    }
}
