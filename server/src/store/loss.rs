//! Notices that the database is lost while the server runs, and says what to do about it.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::Path;
use std::time::{Duration, Instant};

use libpower::protocol::sync::{Generation, NodeReport};
use serde::{Deserialize, Serialize};

use super::files::{Mishap, remove};
use super::{DATABASE, Store, StoreError, backup, io_error, open_private};

/// The copy of a database that was deleted under the server.
pub const RESCUED: &str = "gpupowerd-rescued.db";
/// Counted from the first report. A node that comes later may have been moved from another cluster.
const TIME_FOR_FIRST_REPORTS: Duration = Duration::from_secs(600);

/// How the database came to be.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// Nothing in `state_dir` showed an earlier one.
    FirstStart,
    /// It seemed a first start, until this node reported.
    AfterLoss {
        node: String,
    },
    StartedAfresh,
}

/// Where all of `state_dir` was lost, only the nodes know that there was a database.
#[derive(Default)]
pub struct FirstReports {
    nodes: HashSet<String>,
    since: Option<Instant>,
}

/// `why` follows the database's path in a sentence.
pub fn lost(state_dir: &Path, why: impl Display) -> StoreError {
    let rescued = state_dir.join(RESCUED);
    let mut why = why.to_string();
    if rescued.exists() {
        why += &format!(
            ". {} is a backup that gpupowerd made when the database was deleted under it",
            rescued.display()
        );
    }
    let path = state_dir.join(DATABASE);
    StoreError::Lost { path, why }
}

impl Store {
    /// Fails if what is committed would not be there at the next start. It saves what can be saved.
    pub fn check_files(&mut self) -> Result<(), StoreError> {
        let Some(mishap) = self.files.mishap().map_err(io_error(&self.state_dir))? else {
            return Ok(());
        };
        self.roll_back();
        if mishap == Mishap::DatabaseGone
            && let Err(error) = self.rescue()
        {
            tracing::error!("cannot copy the deleted database: {error}");
        }
        // An empty log cannot be played into another database that has taken this one's place.
        if mishap != Mishap::DatabaseOverwritten {
            self.empty_log().ok();
        }
        Err(match mishap {
            Mishap::OtherFileGone(_) => StoreError::Disturbed(mishap),
            _ => lost(&self.state_dir, format!("is lost: {mishap} while in use")),
        })
    }

    fn rescue(&self) -> Result<(), StoreError> {
        let path = self.state_dir.join(RESCUED);
        remove(&path)?;
        let file = open_private(&self.state_dir, &path).map_err(io_error(&path))?;
        if let Err(error) = backup::copy_into(&self.database, &path) {
            remove(&path)?;
            return Err(error.into());
        }
        file.sync_all().map_err(io_error(&path))
    }

    /// Fails if a new database hears from a node that an earlier one has governed. It fails at every start from then on.
    pub fn check_report(&mut self, report: &NodeReport) -> Result<(), StoreError> {
        let Some(first) = &mut self.first_reports else {
            return Ok(());
        };
        if first.since.get_or_insert_with(Instant::now).elapsed() > TIME_FOR_FIRST_REPORTS {
            self.first_reports = None;
        } else if first.nodes.insert(report.node.clone()) && report.generation > Generation(0) {
            let node = report.node.clone();
            self.roll_back();
            if let Err(error) = self.begin_as(Origin::AfterLoss { node }) {
                tracing::error!("{error}");
            }
            // The log must not be played into the database that is put back.
            self.empty_log().ok();
            return Err(self.lost_according_to(&report.node));
        }
        Ok(())
    }

    pub(super) fn lost_according_to(&self, node: &str) -> StoreError {
        let why = format!(
            "is new, but node {node} has its settings from an earlier one. Check that state_dir in \
             gpupower.toml is right, and that it is mounted"
        );
        lost(&self.state_dir, why)
    }
}
