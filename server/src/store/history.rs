//! Reads the history on connections of its own, so that a long query holds up no job.

use std::collections::HashSet;

use libpower::allocation::{NodeAllocation, Period};
use libpower::job::JobName;
use libpower::privacy::Privacy;
use libpower::protocol::operation::Event;
use libpower::run::{Run, RunFilter};
use libpower::text::join;
use libpower::units::{JobId, Timestamp};
use libpower::usage::Label;
use rusqlite::types::Value;

use super::database::Database;
use super::parameter::{Parameters, params};
use super::{Location, MOST_ROWS, StoreError, millis};

/// Jobs without GPUs are stored only to be counted in reports, and are not listed.
pub(super) const IS_LISTED: &str = "(has_holds OR refused OR ended_ms IS NULL)";
/// Of a job's tries that were refused, by the server or by a node, lists show only one that is the job's last run.
pub(super) fn is_no_earlier_try(database: &Database) -> String {
    let [later, own] =
        ["later.json", "runs.json"].map(|it| database.field(it, "job.restart_count"));
    let [strict, satisfied] =
        ["request.strict", "satisfied"].map(|it| database.field("holds.json", it));
    format!(
        "NOT EXISTS (SELECT 1 FROM runs AS later
            WHERE later.job_id = runs.job_id AND later.id > runs.id AND (later.has_holds OR later.refused)
                AND {later} - {own} > 0
                AND (runs.refused OR EXISTS (
                    SELECT 1 FROM holds WHERE run_id = runs.id AND {strict} = 1 AND {satisfied} = 0)))"
    )
}

/// A run with its allocations.
pub type StoredRun = (Run, Vec<NodeAllocation>);

pub struct HistoryReader {
    pub(super) location: Location,
}

pub(super) fn labels(database: &Database) -> Result<Vec<(i64, Label)>, StoreError> {
    database.rows("SELECT id, json FROM labels", &[], |row| {
        Ok((row.get(0)?, row.json(1)?))
    })
}

/// Whether the runs of this label pass the filter, times aside.
fn passes(label: Label, filter: &RunFilter) -> bool {
    let mut run = Run::default();
    run.job.user = label.user;
    run.job.account = label.account;
    run.pool = label.pool;
    run.request.profiles = label.profiles;
    let timeless = RunFilter {
        since_ms: None,
        until_ms: None,
        ..filter.clone()
    };
    timeless.accepts(&run)
}

/// Runs a query for runs, and adds each one's allocations.
pub(super) fn select_runs(
    database: &Database,
    query: &str,
    parameters: Parameters,
) -> Result<Vec<StoredRun>, StoreError> {
    let mut runs = Vec::new();
    for run in database.select::<Run>(query, parameters)? {
        let query = "SELECT json FROM holds WHERE run_id = ?1";
        let allocations = database.select(query, params![run.id.0 as i64])?;
        runs.push((run, allocations));
    }
    Ok(runs)
}

/// Takes the rows of a query whose limit was one above the most.
fn whole<T>(rows: Vec<T>) -> Result<Vec<T>, StoreError> {
    if rows.len() > MOST_ROWS as usize {
        return Err(StoreError::TooManyRows);
    }
    Ok(rows)
}

impl HistoryReader {
    pub fn new(location: Location) -> HistoryReader {
        HistoryReader { location }
    }

    /// A connection that sees one moment of the database.
    pub(super) fn connect(&self) -> Result<Database, StoreError> {
        let database = self.location.open_to_read()?;
        database.freeze()?;
        Ok(database)
    }

    /// A job's latest run.
    pub fn latest_run(
        &self,
        job: JobName,
        only_latest_period: bool,
    ) -> Result<Option<StoredRun>, StoreError> {
        let database = self.connect()?;
        let (column, key) = match job {
            JobName::Plain(id) => ("job_id", Value::from(id.0)),
            alias => ("alias", Value::from(alias.to_string())),
        };
        let query = format!(
            "SELECT json FROM runs WHERE {column} = ?1 AND {IS_LISTED}
            ORDER BY started_ms DESC, id DESC LIMIT 1"
        );
        let Some((run, mut allocations)) = select_runs(&database, &query, params![key])?.pop()
        else {
            return Ok(None);
        };
        if only_latest_period {
            return Ok(Some((run, allocations)));
        }
        for allocation in &mut allocations {
            for gpu in &mut allocation.gpus {
                let query =
                    "SELECT json FROM periods WHERE hold_id = ?1 AND uuid = ?2 ORDER BY from_ms";
                let mut earlier: Vec<Period> =
                    database.select(query, params![allocation.id.0, gpu.uuid])?;
                earlier
                    .retain(|period| gpu.latest().is_none_or(|latest| period.from < latest.from));
                gpu.timeline.splice(..0, earlier);
            }
        }
        Ok(Some((run, allocations)))
    }

    /// The newest runs that pass the filter. Their timelines have only the latest period.
    pub fn runs(
        &self,
        filter: &RunFilter,
        owner: Option<u32>,
        offset: u32,
        limit: u32,
    ) -> Result<Vec<StoredRun>, StoreError> {
        let database = self.connect()?;
        let mut wanted = Vec::new();
        for (id, label) in labels(&database)? {
            if owner.is_none_or(|owner| owner == label.uid) && passes(label, filter) {
                wanted.push(id);
            }
        }
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let query = format!(
            "SELECT json FROM runs {}
            WHERE started_ms < ?1 AND (ended_ms >= ?2 OR ended_ms IS NULL) AND {IS_LISTED}
                AND label IN ({}) AND {}
            ORDER BY started_ms DESC, id DESC LIMIT ?3 OFFSET ?4",
            database.by_index("runs_by_start"),
            join(wanted, ","),
            is_no_earlier_try(&database)
        );
        let parameters = params![
            filter.until_ms.map_or(i64::MAX, millis),
            filter.since_ms.map_or(0, millis),
            limit.min(MOST_ROWS + 1),
            offset
        ];
        whole(select_runs(&database, &query, parameters)?)
    }

    /// For a user who may know only of their own jobs among these. An id that has come round again is
    /// theirs only if all of its runs are.
    pub fn privacy_of(&self, uid: u32, jobs: HashSet<JobId>) -> Result<Privacy, StoreError> {
        let database = self.connect()?;
        let mut own = HashSet::new();
        for job in jobs {
            let runs: Vec<Run> =
                database.select("SELECT json FROM runs WHERE job_id = ?1", params![job.0])?;
            if !runs.is_empty() && runs.iter().all(|run| run.job.uid == uid) {
                own.insert(job);
            }
        }
        Ok(Privacy::SeesOnly(own))
    }

    pub fn events(
        &self,
        since: Option<Timestamp>,
        before_id: Option<u64>,
        limit: u32,
    ) -> Result<Vec<Event>, StoreError> {
        let query = "SELECT id, at_ms, who, what FROM events WHERE at_ms >= ?1 AND id < ?2 ORDER BY id DESC LIMIT ?3";
        let before_id = before_id.map_or(i64::MAX, |id| id.try_into().unwrap_or(i64::MAX));
        let parameters = params![since.map_or(0, millis), before_id, limit.min(MOST_ROWS + 1)];
        let mut events = whole(self.connect()?.rows(query, parameters, |row| {
            Ok(Event {
                id: row.get::<i64>(0)? as u64,
                at_ms: row.time(1)?,
                who: row.get(2)?,
                what: row.get(3)?,
            })
        })?)?;
        events.reverse();
        Ok(events)
    }
}
