//! Follows the server's changes between hooks, repairs drift, keeps the MIG layout, and reports telemetry.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};

use api::client::Client;
use host::config::Config;
use libpower::inventory::Inventory;
use libpower::ledger::TIME_PER_GPU;
use libpower::mig::MigDesired;
use libpower::pace::{PATIENCE, Pace};
use libpower::sync::Report;

use crate::converge::{Link, Step, release_gone};
use crate::entry::Status;
use crate::mig::Partitioner;
use crate::station::{Station, open_driver};
use crate::{HookError, log};

/// Starting NVML again finds GPUs that have come back, and Slurm's files are read again with it.
const RESTART_INTERVAL: Duration = Duration::from_secs(60);

/// Starts the program afresh if it makes no progress, which frees the node's lock when NVML hangs.
/// Each message says how long the next may take.
fn start_watchdog(mut limit: Duration) -> mpsc::Sender<Duration> {
    let (progress, watched) = mpsc::channel();
    std::thread::spawn(move || {
        while let Ok(next) = watched.recv_timeout(limit) {
            limit = next;
        }
        if watched.try_recv() == Err(TryRecvError::Disconnected) {
            return;
        }
        log::problem(format_args!(
            "no progress for {} s, most likely in NVML; starting afresh",
            limit.as_secs()
        ));
        let mut words = std::env::args_os();
        let error = Command::new("/proc/self/exe")
            .arg0(words.next().unwrap_or_default())
            .args(words)
            .exec();
        log::problem(error);
        std::process::exit(1);
    });
    progress
}

/// Logs a trouble when it begins or changes, not at every round.
#[derive(Default)]
struct Troubles {
    last: Option<String>,
}

impl Troubles {
    fn note(&mut self, trouble: Option<String>) {
        if trouble != self.last {
            log::problem(trouble.as_deref().unwrap_or("working again"));
            self.last = trouble;
        }
    }
}

fn with_utilization(mut report: Report, station: &Station) -> Report {
    if let Ok((driver, inventory)) = &station.gpus {
        for state in &mut report.gpus {
            let gpu = inventory.gpus.iter().find(|gpu| gpu.uuid == state.uuid);
            state.utilization_pct = gpu.and_then(|gpu| driver.utilization(gpu));
        }
    }
    report
}

pub fn run(config: &Config, node: &str) -> Result<Status, HookError> {
    let client = Client::of(config).transpose()?;
    let interval = config.agent.interval.0;
    let progress = start_watchdog(config.hook.deadline.0);
    let mut pace = Pace::default();
    let mut station = Station::new(config, node, Err(String::new()))?;
    let mut surveyed: Option<(Instant, Inventory)> = None;
    let mut troubles = Troubles::default();
    let mut link = Link::Pending;
    let mut partitioner = Partitioner::new(&station);
    let mut told = MigDesired::default();
    loop {
        progress.send(config.hook.deadline.0).ok();
        let is_due = surveyed
            .as_ref()
            .is_none_or(|(when, _)| when.elapsed() > RESTART_INTERVAL);
        let driver = station
            .gpus
            .ok()
            .filter(|(_, inventory)| !is_due || inventory.unreadable.is_empty())
            .map(|(driver, _)| driver);
        station = Station::new(config, node, driver.map_or_else(|| open_driver(config), Ok))?;
        let before_gpu = || progress.send(TIME_PER_GPU).unwrap_or_default();
        // An order counts only in the round after the answer that gave it, while the node is surely drained.
        if partitioner.tend(&station, std::mem::take(&mut told), &before_gpu) {
            progress.send(config.hook.deadline.0).ok();
            station = Station::new(config, node, station.gpus.map(|(driver, _)| driver))?;
        }
        partitioner.look(&station);
        let has_changed = |(_, seen): &(_, Inventory)| {
            surveyed
                .as_ref()
                .is_none_or(|(_, known)| known.gpus != seen.gpus)
        };
        if is_due || station.gpus.as_ref().is_ok_and(has_changed) {
            surveyed = Some((
                Instant::now(),
                station.survey(station.load_gres().as_ref()).0,
            ));
        }

        let gone = station.holds_gone_by_slurm(None);
        let report = station.converge(Step {
            link,
            telemetry: true,
            change: &|record| {
                release_gone(record, &gone);
                record.survey = client.is_none().then(|| partitioner.survey.clone());
            },
        });
        let report = report.map(|report| Report {
            survey: Some(partitioner.survey.clone()),
            ..with_utilization(report, &station)
        });
        progress
            .send(interval + PATIENCE + config.hook.deadline.0)
            .ok();
        let answer = report.map_err(HookError::from).and_then(|report| {
            let problem = report.problem.clone();
            let answer = client
                .as_ref()
                .map(|client| station.sync(client, pace.shorten(report), interval))
                .transpose()?;
            Ok((answer, problem))
        });
        link = match answer {
            Ok((Some((desired, sent)), problem)) => {
                troubles.note(problem);
                pace.answered(&desired);
                told = desired.mig;
                Link::answered(desired, sent)
            }
            Ok((None, problem)) => {
                troubles.note(problem);
                std::thread::sleep(interval);
                Link::Down
            }
            Err(error) => {
                troubles.note(Some(error.to_string()));
                std::thread::sleep(pace.failed(host::system::now().0));
                Link::Down
            }
        };
    }
}
