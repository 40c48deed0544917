//! Notices that a new database is not the cluster's first, which only the nodes can tell.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use libpower::protocol::sync::{Generation, NodeReport};
use serde::{Deserialize, Serialize};

use super::sqlite::{empty_log, lost};
use super::{Guard, ORIGIN, Store, StoreError};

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

impl Store {
    /// From this commit on, it shows that there was a database.
    pub(super) fn begin_as(&mut self, origin: Origin) -> Result<(), StoreError> {
        self.put(ORIGIN, &origin)?;
        self.commit_for_good()
    }

    /// Call once the database is open.
    pub(super) fn check_origin(&mut self, is_new: bool) -> Result<(), StoreError> {
        if is_new {
            self.begin_as(Origin::FirstStart)?;
        }
        match self.get(ORIGIN)? {
            Some(Origin::AfterLoss { node }) => return Err(self.lost_according_to(&node)),
            Some(Origin::FirstStart)
                if !self.is_restored()? && !self.database.has_rows("nodes")? =>
            {
                self.first_reports = Some(FirstReports::default());
            }
            _ => {}
        }
        Ok(())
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
            if let Guard::Files(_) = self.guard {
                empty_log(&self.database).ok();
            }
            return Err(self.lost_according_to(&report.node));
        }
        Ok(())
    }

    fn lost_according_to(&self, node: &str) -> StoreError {
        let Guard::Files(files) = &self.guard else {
            return StoreError::Emptied(node.to_owned());
        };
        let why = format!(
            "is new, but node {node} has its settings from an earlier one. Check that state_dir in \
             gpupower.toml is right, and that it is mounted"
        );
        lost(&files.state_dir, why)
    }
}
