//! The SQLite database: the ledger as it stands, and the history of runs and events.
//!
//! `Store` writes it, on the engine's thread. `HistoryReader` reads it, on any thread.

mod backup;
pub mod charts;
mod files;
mod history;
mod journal;
mod loss;
mod open;
mod prune;
mod restore;
mod schema;
pub mod search;
#[cfg(test)]
mod tests;
mod usage;

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ledger::{Effects, HistoryLookup, Stored};
use libpower::allocation::NodeAllocation;
use libpower::run::GroupId;
use libpower::units::Timestamp;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, Row, ToSql, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::to_string;

use files::{Mishap, OpenFiles};
use loss::FirstReports;
use restore::RestoreDetector;

pub use history::{HistoryReader, StoredRun};

const DATABASE: &str = "gpupowerd.db";
const LOG: &str = "gpupowerd.db-wal";
const SHARED_MEMORY: &str = "gpupowerd.db-shm";
const LOCK: &str = "gpupowerd.lock";
/// How long a stop waits for reports and backups, which keep the log from being emptied.
const TIME_FOR_READERS: Duration = Duration::from_secs(30);
/// The key of the database's `Origin` in the table `ledger`.
const ORIGIN: &str = "origin";
/// The key of the restore detector's count in the table `ledger`.
const COMMIT_COUNT: &str = "mark";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{}: {source}; check state_dir in gpupower.toml", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("another gpupowerd is using {}", .0.display())]
    InUse(PathBuf),
    #[error("the database {DATABASE} failed: {0}")]
    Sql(rusqlite::Error),
    #[error("{DATABASE} is damaged: {0}; restore the database from a backup")]
    Corrupt(rusqlite::Error),
    #[error(
        "the database {path} {why}. gpupowerd stops, because going on without it would lift every \
         cut and forget the pools, the groups and the history. To restore a backup, run `install -m \
         600 BACKUP {path}`. To start with an empty database on purpose, run `gpupowerd \
         --start-afresh` once. Do either as the user that gpupowerd runs as, and then start it again",
        path = path.display()
    )]
    Lost { path: PathBuf, why: String },
    #[error("{0} while in use, so gpupowerd stops; start it again")]
    Disturbed(Mishap),
    #[error("the database {} is not lost, so it stays as it is; to give it up, move it away first", .0.display())]
    NotLost(PathBuf),
    #[error("cannot make sure that a change is on the disk, so gpupowerd stops: {0}")]
    Unflushed(io::Error),
    #[error(
        "a reader still uses {DATABASE}, so its latest changes stay in {LOG}; keep the two together"
    )]
    LogInUse,
    #[error(
        "more than {} rows match, which is too many for one reply; ask for them in pages",
        history::MOST_ROWS
    )]
    TooManyRows,
    #[error("a row of {DATABASE} is damaged: {0}; restore the database from a backup")]
    Damaged(#[from] serde_json::Error),
    #[error(
        "{DATABASE} has schema version {found}, and this gpupowerd knows up to {known}; run the newer release"
    )]
    TooNew { found: u32, known: u32 },
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> StoreError {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                StoreError::Corrupt(error)
            }
            _ => StoreError::Sql(error),
        }
    }
}

impl StoreError {
    /// After any other error nothing was stored, and the server can go on from the last commit.
    pub fn is_fatal(&self) -> bool {
        matches!(
            self,
            StoreError::Lost { .. } | StoreError::Disturbed(_) | StoreError::Unflushed(_)
        )
    }
}

/// SQLite's integers are signed.
fn millis(time: Timestamp) -> i64 {
    i64::try_from(time.0).unwrap_or(i64::MAX)
}

/// Runs a query for one row's id, if there is such a row.
fn select_id(database: &Connection, query: &str, key: impl ToSql) -> rusqlite::Result<Option<i64>> {
    let mut statement = database.prepare_cached(query)?;
    statement.query_row([key], |row| row.get(0)).optional()
}

fn time_at(row: &Row, column: usize) -> rusqlite::Result<Timestamp> {
    Ok(Timestamp(row.get::<_, i64>(column)? as u64))
}

fn io_error(path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    let path = path.to_owned();
    |source| StoreError::Io { path, source }
}

/// Options to read and write a file that, if it is made, only its owner can open.
fn private_file() -> OpenOptions {
    File::options().read(true).write(true).mode(0o600).clone()
}

/// Opens a file of the server's own, and creates it if it is missing.
fn open_private(state_dir: &Path, path: &Path) -> io::Result<File> {
    host::links::refuse_foreign(path)?;
    std::fs::create_dir_all(state_dir)?;
    private_file().create(true).truncate(false).open(path)
}

/// Runs a query whose one column is JSON.
fn select<T: DeserializeOwned>(
    database: &Connection,
    query: &str,
    parameters: impl Params,
) -> Result<Vec<T>, StoreError> {
    let mut statement = database.prepare_cached(query)?;
    let rows = statement.query_map(parameters, |row| row.get::<_, String>(0))?;
    rows.map(|json| Ok(serde_json::from_str(&json?)?)).collect()
}

/// The writer. Its changes gather in one transaction until `commit`.
pub struct Store {
    database: Connection,
    files: OpenFiles,
    state_dir: PathBuf,
    last_group_id: GroupId,
    /// It also holds the lock that keeps a second server out.
    restore_detector: RestoreDetector,
    /// Present while nodes may yet show that this is not the first database.
    first_reports: Option<FirstReports>,
}

impl Store {
    pub fn load(&self) -> Result<Stored, StoreError> {
        Ok(Stored {
            newest_generation: self.get("newest_generation")?.unwrap_or_default(),
            is_restored: self.is_restored()?,
            last_in_use: self.database.query_row(
                "SELECT coalesce(max(until_ms), 0) FROM idle",
                [],
                |row| time_at(row, 0),
            )?,
            site: self.get("site")?.unwrap_or_default(),
            last_group_id: self.get("last_group_id")?.unwrap_or_default(),
            nodes: select(&self.database, "SELECT json FROM nodes ORDER BY name", [])?,
            groups: select(&self.database, "SELECT json FROM groups ORDER BY id", [])?,
            operations: select(
                &self.database,
                "SELECT json FROM ledger WHERE key GLOB 'operation *' ORDER BY key",
                [],
            )?,
        })
    }

    fn is_restored(&self) -> Result<bool, StoreError> {
        Ok(self.restore_detector.is_restored(self.get(COMMIT_COUNT)?))
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, StoreError> {
        let query = "SELECT json FROM ledger WHERE key = ?1";
        Ok(select(&self.database, query, [key])?.pop())
    }

    fn put(&self, key: &str, value: &impl Serialize) -> Result<(), StoreError> {
        let statement = "INSERT OR REPLACE INTO ledger VALUES (?1, ?2)";
        self.write(statement, [key, &to_string(value)?])
    }

    fn write(&self, statement: &str, parameters: impl Params) -> Result<(), StoreError> {
        self.write_counting(statement, parameters).map(drop)
    }

    /// Gives the number of rows changed.
    fn write_counting(
        &self,
        statement: &str,
        parameters: impl Params,
    ) -> Result<usize, StoreError> {
        let database = &self.database;
        if database.is_autocommit() {
            database.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
        }
        Ok(database.prepare_cached(statement)?.execute(parameters)?)
    }

    pub fn past_of(&self, allocation: &NodeAllocation) -> Result<HistoryLookup, StoreError> {
        let of_allocation = "SELECT json_array(json(holds.json), json(runs.json)) FROM holds JOIN runs ON runs.id = run_id WHERE holds.id = ?1";
        if let Some((stored, run)) =
            select::<(NodeAllocation, _)>(&self.database, of_allocation, [&allocation.id.0])?.pop()
        {
            return Ok(HistoryLookup::Stored {
                run,
                started: stored.started,
                ended_by: stored.ended_by(),
            });
        }
        let without_node = "SELECT json FROM runs WHERE job_id = ?1 AND NOT EXISTS (SELECT 1 FROM holds WHERE run_id = runs.id AND node = ?2)
            ORDER BY started_ms DESC LIMIT 16";
        let parameters = params![allocation.job.id.0, allocation.node];
        select(&self.database, without_node, parameters).map(HistoryLookup::New)
    }

    /// Once this returns, the changes survive `kill -9`. With `needs_fsync` they survive a power cut.
    /// Returns whether there were any.
    pub fn commit(&mut self, effects: &Effects) -> Result<bool, StoreError> {
        self.write_rows(effects)?;
        if effects.needs_fsync {
            self.commit_and_flush()?;
        } else if self.database.is_autocommit() {
            return Ok(false);
        } else {
            self.commit_transaction()?;
        }
        self.last_group_id = effects.last_group_id;
        // The cuts and the pools then outlast the loss of the log.
        if effects.site.is_some() {
            self.checkpoint();
        }
        Ok(true)
    }

    fn commit_transaction(&mut self) -> Result<(), StoreError> {
        self.check_files()?;
        self.database.prepare_cached("COMMIT")?.execute([])?;
        Ok(())
    }

    fn commit_and_flush(&mut self) -> Result<(), StoreError> {
        let count = self.restore_detector.next(self.get(COMMIT_COUNT)?);
        self.put(COMMIT_COUNT, &count)?;
        self.commit_transaction()?;
        // `synchronous = FULL` would do this, but it cannot be set once a transaction has begun.
        self.files.flush_log().map_err(StoreError::Unflushed)?;
        let recorded = self.restore_detector.record(count);
        recorded.map_err(StoreError::Unflushed)
    }

    /// Copies the log into the database as far as readers allow. The log is enough, so a failure is harmless.
    fn checkpoint(&self) {
        self.database.execute_batch("PRAGMA wal_checkpoint").ok();
    }

    fn empty_log(&self) -> Result<(), StoreError> {
        let query = "PRAGMA wal_checkpoint(TRUNCATE)";
        let is_busy = self.database.query_row(query, [], |row| row.get(0))?;
        if is_busy {
            return Err(StoreError::LogInUse);
        }
        Ok(())
    }

    /// Leaves the database as one whole file.
    pub fn close(mut self) -> Result<(), StoreError> {
        self.check_files()?;
        self.database.busy_timeout(TIME_FOR_READERS)?;
        self.empty_log()
    }

    fn write_rows(&self, effects: &Effects) -> Result<(), StoreError> {
        if let Some(site) = &effects.site {
            self.put("site", site)?;
        }
        if effects.last_group_id != self.last_group_id {
            self.put("last_group_id", &effects.last_group_id)?;
        }
        if let Some(generation) = &effects.newest_generation {
            self.put("newest_generation", generation)?;
        }
        for node in &effects.nodes {
            self.write(
                "INSERT INTO nodes VALUES (?1, ?2)
                ON CONFLICT (name) DO UPDATE SET json = excluded.json",
                [&node.name, &to_string(node)?],
            )?;
        }
        for (number, operation) in &effects.operations {
            let key = format!("operation {number:020}");
            match operation {
                Some(operation) => self.put(&key, operation)?,
                None => self.write("DELETE FROM ledger WHERE key = ?1", [key])?,
            }
        }
        for (id, group) in &effects.groups {
            let put = "INSERT OR REPLACE INTO groups VALUES (?1, ?2)";
            match group {
                Some(group) => self.write(put, (id.0 as i64, to_string(group)?))?,
                None => self.write("DELETE FROM groups WHERE id = ?1", [id.0 as i64])?,
            }
        }
        Ok(())
    }

    pub fn roll_back(&self) {
        // SQLite rolls back by itself after some errors, and then refuses this.
        self.database.execute_batch("ROLLBACK").ok();
    }
}
