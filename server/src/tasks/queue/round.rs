//! One comparison of the ledger with Slurm, and the changes that follow from it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use host::config::Config;
use ledger::views::{self, QueueSnapshot};
use libpower::units::Watts;
use slurm::commands::{NodeKind, Slurm, SlurmError, Stage};
use slurm::licence::{NeededWord, table_path};

use super::counts::Counts;
use super::{first_in_line, reservations, table};
use crate::Server;
use crate::blocking::blocking;
use crate::error::ApiError;

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(6);
/// The jobs that a round has no time for wait for the next.
const TIME_FOR_JOBS: Duration = Duration::from_secs(2);
const HOW_TO_SET_UP: &str = "`gpupower setup --queue` prints what is missing";

#[derive(Debug, thiserror::Error)]
pub enum QueueError {
    #[error(transparent)]
    Slurm(#[from] SlurmError),
    #[error(transparent)]
    Ledger(#[from] ApiError),
    #[error("cannot write {}: {source}", path.display())]
    Table { path: PathBuf, source: io::Error },
}

/// What lasts from one round to the next.
#[derive(Default)]
pub struct Keeper {
    /// The licence's name, while Slurm lacks it.
    missing_licence: Option<String>,
    missing_words: Vec<NeededWord>,
    node_kinds: BTreeMap<String, NodeKind>,
    /// When Slurm was last asked for the two above.
    surveyed: Option<Instant>,
    counts: Counts,
    is_holding_for_a_job: bool,
    /// The text of the Lua module's table.
    pub table: Option<String>,
}

impl Keeper {
    pub fn faults(&self) -> Vec<String> {
        if let Some(licence) = &self.missing_licence {
            return vec![format!(
                "queue.licence is {licence}, but slurmctld has no such licence, so no job waits \
                 for power; {HOW_TO_SET_UP}"
            )];
        }
        let words = self.missing_words.iter();
        let faults = words.map(|NeededWord { key, word, loss }| {
            format!("slurmctld's {key} lacks {word}, so {loss}; {HOW_TO_SET_UP}")
        });
        faults.collect()
    }

    pub fn is_urgent(&self) -> bool {
        self.missing_licence.is_some() || self.is_holding_for_a_job
    }

    pub async fn round(mut self, server: &'static Server) -> (Keeper, Result<(), QueueError>) {
        let config: &Config = server.config;
        let Some(licence) = &config.queue.licence else {
            return (Keeper::default(), blocking(|| turn_off(config)).await);
        };
        let read = server.engine.read(|ledger, now| {
            let snapshot = views::queue_snapshot(ledger, now);
            (snapshot, views::is_warming_up(ledger))
        });
        let (snapshot, is_warming_up) = match read.await {
            Ok(read) => read,
            Err(error) => return (self, Err(error.into())),
        };
        let done = blocking(move || {
            let result = self.follow(config, licence, &snapshot, is_warming_up);
            (self, result)
        });
        done.await
    }

    fn follow(
        &mut self,
        config: &Config,
        licence: &str,
        snapshot: &QueueSnapshot,
        is_warming_up: bool,
    ) -> Result<(), QueueError> {
        let slurm = Slurm::new(&config.slurm, SLURM_TIME_LIMIT);
        let path = table_path(&config.state_dir);
        let Some(total) = slurm.licence_total(licence)? else {
            (self.missing_licence, self.surveyed) = (Some(licence.to_owned()), None);
            // Slurm would refuse every job that asks for it.
            self.table = None;
            return put_table(&path, None);
        };
        self.missing_licence = None;
        self.survey(&slurm, config.server.reconcile_interval.0)?;
        let text = table::text(licence, total, snapshot, &self.node_kinds);
        put_table(&path, Some(&text))?;
        self.table = Some(text);
        // Until the agents have reported, all their GPUs would count as fixed load.
        if !is_warming_up {
            self.follow_budget(&slurm, licence, total, snapshot)?;
        }
        Ok(())
    }

    fn survey(&mut self, slurm: &Slurm, interval: Duration) -> Result<(), SlurmError> {
        let is_due = self.surveyed.is_none_or(|at| at.elapsed() >= interval);
        if is_due || !self.missing_words.is_empty() {
            self.missing_words = slurm.missing_words()?;
        }
        if is_due {
            self.node_kinds = slurm.node_kinds()?;
            self.surveyed = Some(Instant::now());
        }
        Ok(())
    }

    /// The reservations come first, so that no lowered count lets a job into a cut.
    fn follow_budget(
        &mut self,
        slurm: &Slurm,
        licence: &str,
        total: Watts,
        snapshot: &QueueSnapshot,
    ) -> Result<(), SlurmError> {
        let now = snapshot.now;
        let existing = slurm.reservations(licence)?;
        let mut jobs = slurm.queued_jobs(licence)?;
        let surplus = snapshot.offers.first().map(|(_, it)| it.above(total));
        let corrections =
            self.counts
                .correct(&mut jobs, &snapshot.jobs, surplus.unwrap_or_default());

        let supply = Watts(total.0.saturating_add(corrections.waived.0));
        let mut wanted = reservations::for_offers(&snapshot.offers, supply, total);
        let (ours, mut all): (Vec<_>, Vec<_>) =
            existing.into_iter().partition(reservations::is_ours);
        all.extend(wanted.clone());
        let held = first_in_line::reservation(&jobs, &all, total, now);
        self.is_holding_for_a_job = held.is_some();
        wanted.extend(held);
        let reserved = reservations::bring_in_line(slurm, licence, &ours, &wanted, now);

        let began = Instant::now();
        let mut corrected = Ok(());
        for job in corrections.changed.into_iter().map(|at| &jobs[at]) {
            // A lowered count must not outrun a reservation that has failed.
            let may_change = reserved.is_ok() || job.stage != Stage::Running;
            if let Some(name) = job.name
                && may_change
                && began.elapsed() < TIME_FOR_JOBS
            {
                let list = slurm::licence::with_count(&job.licences, licence, job.watts);
                corrected = corrected.and(slurm.update_job(name, &format!("Licenses={list}")));
            }
        }
        reserved.and(corrected)
    }
}

fn put_table(path: &Path, text: Option<&str>) -> Result<(), QueueError> {
    slurm::licence::put_table(path, text).map_err(|source| {
        let path = path.to_owned();
        QueueError::Table { path, source }
    })
}

/// The table is what shows that the queue has been on, so it goes last.
fn turn_off(config: &Config) -> Result<(), QueueError> {
    let path = table_path(&config.state_dir);
    if !path.exists() {
        return Ok(());
    }
    let slurm = Slurm::new(&config.slurm, SLURM_TIME_LIMIT);
    for reservation in slurm.reservations("")? {
        if reservations::is_ours(&reservation) {
            slurm.delete_reservation(&reservation.name)?;
        }
    }
    put_table(&path, None)
}
