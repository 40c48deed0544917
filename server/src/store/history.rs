//! Reads the history on connections of its own, so that a long query holds up no job.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use libpower::allocation::{NodeAllocation, Period};
use libpower::job::JobName;
use libpower::privacy::Privacy;
use libpower::protocol::operation::Event;
use libpower::run::{Run, RunFilter};
use libpower::units::{JobId, Timestamp};
use libpower::usage::Label;
use rusqlite::types::Value;
use rusqlite::{Connection, OpenFlags, Params, params};

use super::{DATABASE, StoreError, millis, select};

pub(super) const MOST_ROWS: u32 = 100_000;
/// Jobs without GPUs are stored only to be counted in reports, and are not listed.
pub(super) const IS_LISTED: &str = "(has_holds OR refused OR ended_ms IS NULL)";
/// Of a job's tries that were refused, by the server or by a node, lists show only one that is the job's last run.
pub(super) const IS_NO_EARLIER_TRY: &str = "NOT EXISTS (
    SELECT 1 FROM runs AS later
    WHERE later.job_id = runs.job_id AND later.id > runs.id AND (later.has_holds OR later.refused)
        AND later.json ->> '$.job.restart_count' > runs.json ->> '$.job.restart_count'
        AND (runs.refused OR EXISTS (
            SELECT 1 FROM holds WHERE run_id = runs.id
                AND holds.json ->> '$.request.strict' AND NOT holds.json ->> '$.satisfied')))";

/// A run with its allocations.
pub type StoredRun = (Run, Vec<NodeAllocation>);

pub struct HistoryReader {
    pub(super) path: PathBuf,
}

pub(super) fn labels(database: &Connection) -> Result<Vec<(i64, Label)>, StoreError> {
    let query = "SELECT '[' || id || ',' || json || ']' FROM labels";
    select(database, query, [])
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
    database: &Connection,
    query: &str,
    parameters: impl Params,
) -> Result<Vec<StoredRun>, StoreError> {
    let mut runs = Vec::new();
    for run in select::<Run>(database, query, parameters)? {
        let query = "SELECT json FROM holds WHERE run_id = ?1";
        let allocations = select(database, query, [run.id.0 as i64])?;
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
    pub fn new(state_dir: &Path) -> HistoryReader {
        let path = state_dir.join(DATABASE);
        HistoryReader { path }
    }

    pub(super) fn open(&self) -> Result<Connection, StoreError> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        Ok(Connection::open_with_flags(&self.path, flags)?)
    }

    /// A connection that sees one moment of the database: that of its first query.
    pub(super) fn connect(&self) -> Result<Connection, StoreError> {
        let database = self.open()?;
        database.execute_batch("BEGIN")?;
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
        let Some((run, mut allocations)) = select_runs(&database, &query, [key])?.pop() else {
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
                    select(&database, query, [&allocation.id.0, &gpu.uuid])?;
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
            "SELECT json FROM runs INDEXED BY runs_by_start
            WHERE started_ms < ?1 AND (ended_ms >= ?2 OR ended_ms IS NULL) AND {IS_LISTED}
                AND label IN (SELECT value FROM json_each(?3)) AND {IS_NO_EARLIER_TRY}
            ORDER BY started_ms DESC, id DESC LIMIT ?4 OFFSET ?5"
        );
        let parameters = params![
            filter.until_ms.map_or(i64::MAX, millis),
            filter.since_ms.map_or(0, millis),
            serde_json::to_string(&wanted)?,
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
            let query = "SELECT json -> '$.job.uid' FROM runs WHERE job_id = ?1";
            let owners: Vec<u32> = select(&database, query, [job.0])?;
            if !owners.is_empty() && owners.iter().all(|owner| *owner == uid) {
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
        let query =
            "SELECT json_object('id', id, 'at_ms', at_ms, 'who', who, 'what', what) FROM events
            WHERE at_ms >= ?1 AND id < ?2 ORDER BY id DESC LIMIT ?3";
        let before_id = before_id.map_or(i64::MAX, |id| id.try_into().unwrap_or(i64::MAX));
        let parameters = params![since.map_or(0, millis), before_id, limit.min(MOST_ROWS + 1)];
        let mut events = whole(select(&self.connect()?, query, parameters)?)?;
        events.reverse();
        Ok(events)
    }
}
