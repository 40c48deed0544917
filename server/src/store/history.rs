//! Reads the history on connections of its own, so that a long query holds up no job.

use std::collections::HashSet;

use libpower::accounts::AccountTree;
use libpower::allocation::{NodeAllocation, Period};
use libpower::job::JobName;
use libpower::privacy::Privacy;
use libpower::protocol::operation::Event;
use libpower::report::runs_named;
use libpower::run::{GroupId, Run};
use libpower::text::join;
use libpower::units::{JobId, StepId, Timestamp};
use libpower::usage::{Interval, Label, RunFilter};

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

/// The SQL condition for a job's runs. An array's or a heterogeneous job's id also finds its parts.
pub(super) fn is_named(job: JobName) -> String {
    match job {
        JobName::Plain(id) => format!(
            "job_id = {id} OR alias BETWEEN '{id}_' AND '{id}_:' OR alias BETWEEN '{id}+' AND '{id}+:'"
        ),
        alias => format!("alias = '{alias}'"),
    }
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

/// The ids of the labels whose runs pass the filter, times and figures aside.
pub(super) fn wanted_labels(
    database: &Database,
    filter: &RunFilter,
    owner: Option<u32>,
    accounts: &AccountTree,
) -> Result<HashSet<i64>, StoreError> {
    let mut labels = labels(database)?;
    labels.retain(|(_, label)| {
        owner.is_none_or(|owner| owner == label.uid) && filter.accepts_label(label, accounts)
    });
    Ok(labels.into_iter().map(|(id, _)| id).collect())
}

pub(super) fn window_of(filter: &RunFilter) -> Interval {
    Interval {
        from: filter.since_ms.unwrap_or_default(),
        until: filter.until_ms.unwrap_or(Timestamp(u64::MAX)),
    }
}

/// How much of an allocation is read. A long job has many periods.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    LatestPeriod,
    Timelines,
    /// The timelines, and this step.
    Step(StepId),
}

fn with_allocations(
    database: &Database,
    run: Run,
    detail: Detail,
) -> Result<StoredRun, StoreError> {
    let query = "SELECT json FROM holds WHERE run_id = ?1";
    let mut allocations: Vec<NodeAllocation> = database.select(query, params![run.id.0 as i64])?;
    for allocation in &mut allocations {
        if let Detail::Step(step) = detail {
            let query = "SELECT json FROM steps WHERE hold_id = ?1 AND step = ?2";
            allocation.step_uses = database.select(query, params![allocation.id.0, step.0])?;
        }
        for gpu in &mut allocation.gpus {
            // Release 0.1.0 added nothing up, so only its timeline says whether a budget slowed the job.
            if detail == Detail::LatestPeriod && (gpu.shortfall.is_some() || gpu.target.is_none()) {
                continue;
            }
            let query =
                "SELECT json FROM periods WHERE hold_id = ?1 AND uuid = ?2 ORDER BY from_ms";
            let mut earlier: Vec<Period> =
                database.select(query, params![allocation.id.0, gpu.uuid])?;
            earlier.retain(|period| gpu.latest().is_none_or(|latest| period.from < latest.from));
            gpu.timeline.splice(..0, earlier);
        }
    }
    Ok((run, allocations))
}

/// Runs a query for runs, and adds each one's allocations.
pub(super) fn select_runs(
    database: &Database,
    query: &str,
    parameters: Parameters,
) -> Result<Vec<StoredRun>, StoreError> {
    let runs = database.select::<Run>(query, parameters)?.into_iter();
    runs.map(|run| with_allocations(database, run, Detail::LatestPeriod))
        .collect()
}

pub(super) fn load_runs(
    database: &Database,
    ids: &[GroupId],
    detail: Detail,
) -> Result<Vec<StoredRun>, StoreError> {
    let mut runs = Vec::new();
    for id in ids {
        for run in database.select("SELECT json FROM runs WHERE id = ?1", params![id.0 as i64])? {
            runs.push(with_allocations(database, run, detail)?);
        }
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

    /// The runs of the newest job of this name, newest first, as far as `is_wanted` takes them. An array or a
    /// heterogeneous job has those of all its parts.
    pub fn runs_of(
        &self,
        job: JobName,
        detail: Detail,
        mut is_wanted: impl FnMut(&Run) -> bool,
    ) -> Result<Vec<StoredRun>, StoreError> {
        let database = self.connect()?;
        let query = format!(
            "SELECT json FROM runs WHERE ({}) AND {IS_LISTED} ORDER BY +started_ms DESC, id DESC LIMIT ?1",
            is_named(job)
        );
        let runs = whole(database.select(&query, params![MOST_ROWS + 1])?)?;
        let mut stored = Vec::new();
        for run in runs_named(job, runs, |run| run) {
            if is_wanted(&run) {
                stored.push(with_allocations(&database, run, detail)?);
            }
        }
        Ok(stored)
    }

    /// The newest runs that pass the filter. Their timelines have only the latest period.
    pub fn runs(
        &self,
        filter: &RunFilter,
        owner: Option<u32>,
        accounts: &AccountTree,
        offset: u32,
        limit: u32,
    ) -> Result<Vec<StoredRun>, StoreError> {
        let database = self.connect()?;
        let wanted = wanted_labels(&database, filter, owner, accounts)?;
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
