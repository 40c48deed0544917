//! What the history has for the question whether it was worth it: a pilot's peaks and findings, and runs to compare.

use std::collections::{HashMap, HashSet};

use libpower::accounts::AccountTree;
use libpower::run::{GroupId, Run};
use libpower::usage::{Peak, Pilot, PilotReport, RunFilter};
use serde_json::to_string;

use super::history::{Detail, StoredRun, labels, load_runs, wanted_labels, window_of};
use super::parameter::params;
use super::{HistoryReader, HistorySnapshot, Store, StoreError, millis};

/// One row has the samples of this time, so a report's edges are exact to it.
const ROW_MS: i64 = 60_000;
/// A comparison takes the newest runs of each name, user and setting.
const MOST_RUNS_OF_A_KIND: usize = 25;
const MOST_COMPARED_RUNS: usize = 50_000;

impl Store {
    pub fn record_peak(&self, sample: &Peak) -> Result<(), StoreError> {
        let from = millis(sample.peak_ms) / ROW_MS * ROW_MS;
        let domain = sample.domain.as_deref().unwrap_or_default();
        let query = "SELECT json FROM peaks WHERE from_ms = ?1 AND domain = ?2";
        let mut peak = sample.clone();
        for stored in self.database.select(query, params![from, domain])? {
            peak.add(&stored);
        }
        self.write(
            "REPLACE INTO peaks VALUES (?1, ?2, ?3)",
            params![from, domain, to_string(&peak)?],
        )
    }
}

impl HistorySnapshot {
    /// Adds all that has ended.
    pub fn finish_pilot(
        &self,
        mut pilot: Pilot,
        owner: Option<u32>,
    ) -> Result<PilotReport, StoreError> {
        let window = pilot.window();
        let query = "SELECT json FROM peaks WHERE from_ms > ?1 AND from_ms < ?2";
        self.database.scan(
            query,
            params![millis(window.from) - ROW_MS, millis(window.until)],
            |row| {
                pilot.add_peak(row.json(0)?);
                Ok(())
            },
        )?;
        let wanted = wanted_labels(
            &self.database,
            &RunFilter::default(),
            owner,
            &AccountTree::new(),
        )?;
        self.scan_findings(window, |held, findings| {
            if wanted.contains(&held.label) {
                pilot.add(held.run, held.time, findings);
            }
        })?;
        pilot.finish(|run| {
            let query = "SELECT json FROM runs WHERE id = ?1";
            Ok(self
                .database
                .select::<Run>(query, params![run.0 as i64])?
                .pop())
        })
    }
}

impl HistoryReader {
    /// The ended runs of each name that has ever had a setting. Also says whether there were too many to take.
    pub fn runs_to_compare(
        &self,
        filter: &RunFilter,
        owner: Option<u32>,
        accounts: &AccountTree,
    ) -> Result<(Vec<StoredRun>, bool), StoreError> {
        let database = self.connect()?;
        let wanted = wanted_labels(&database, filter, owner, accounts)?;
        let with_setting = labels(&database)?
            .into_iter()
            .filter(|(_, label)| !label.setting().is_empty());
        let with_setting = HashSet::<i64>::from_iter(with_setting.map(|(id, _)| id));
        let query = format!(
            "SELECT id, label, {} FROM runs {}
             WHERE ended_ms >= ?1 AND started_ms < ?2 AND has_holds AND NOT refused ORDER BY started_ms DESC",
            database.field("json", "title"),
            database.by_index("runs_by_start")
        );
        let mut by_name = HashMap::<String, HashMap<i64, Vec<GroupId>>>::new();
        let window = window_of(filter);
        database.scan(
            &query,
            params![millis(window.from), millis(window.until)],
            |row| {
                let label = row.get(1)?;
                if let Some(name) = row.get(2)?
                    && wanted.contains(&label)
                {
                    let runs = by_name.entry(name).or_default().entry(label).or_default();
                    if runs.len() < MOST_RUNS_OF_A_KIND {
                        runs.push(GroupId(row.get::<i64>(0)? as u64));
                    }
                }
                Ok(())
            },
        )?;
        by_name.retain(|_, by_label| by_label.keys().any(|label| with_setting.contains(label)));
        let mut ids = Vec::from_iter(
            by_name
                .into_values()
                .flat_map(HashMap::into_values)
                .flatten(),
        );
        ids.sort_unstable_by(|a, b| b.cmp(a));
        let has_more = ids.len() > MOST_COMPARED_RUNS;
        ids.truncate(MOST_COMPARED_RUNS);
        Ok((load_runs(&database, &ids, Detail::Timelines)?, has_more))
    }
}
