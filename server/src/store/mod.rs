//! The SQLite database: the ledger as it stands, and the history of runs and events.
//!
//! `Store` writes it, on the engine's thread. `HistoryReader` reads it, on any thread.

mod backup;
pub mod charts;
mod history;
mod journal;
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

use ledger::{Effects, HistoryLookup, Stored};
use libpower::allocation::NodeAllocation;
use libpower::run::GroupId;
use libpower::units::Timestamp;
use rusqlite::{Connection, OptionalExtension, Params, Row, ToSql, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::to_string;

use restore::RestoreDetector;

pub use history::{HistoryReader, StoredRun};

const DATABASE: &str = "gpupowerd.db";
/// The key of the restore detector's count in the table `ledger`.
const COMMIT_COUNT: &str = "mark";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{}: {source}; check state_dir in gpupower.toml", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("another gpupowerd is using {}", .0.display())]
    InUse(PathBuf),
    #[error("the database {DATABASE} failed: {0}")]
    Sql(#[from] rusqlite::Error),
    #[error("a row of {DATABASE} is damaged: {0}; restore the database from a backup")]
    Damaged(#[from] serde_json::Error),
    #[error(
        "{DATABASE} has schema version {found}, and this gpupowerd knows up to {known}; run the newer release"
    )]
    TooNew { found: u32, known: u32 },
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
    write_ahead_log: PathBuf,
    last_group_id: GroupId,
    /// It also holds the lock that keeps a second server out.
    restore_detector: RestoreDetector,
}

impl Store {
    pub fn open(state_dir: &Path) -> Result<Store, StoreError> {
        let path = state_dir.join(DATABASE);
        let lock_path = state_dir.join("gpupowerd.lock");
        let lock = open_private(state_dir, &lock_path).map_err(io_error(&lock_path))?;
        lock.try_lock()
            .map_err(|_| StoreError::InUse(path.clone()))?;
        // SQLite gives its other files the database's permissions.
        open_private(state_dir, &path).map_err(io_error(&path))?;
        backup::clear_leftovers(state_dir)?;
        let mut database = Connection::open(&path)?;
        // The log grows while a backup or a report reads, and the limit shrinks it afterwards.
        database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 67108864;")?;
        database.set_prepared_statement_cache_capacity(64);
        schema::migrate(&mut database)?;
        Ok(Store {
            database,
            write_ahead_log: state_dir.join(format!("{DATABASE}-wal")),
            last_group_id: GroupId(0),
            restore_detector: RestoreDetector::new(lock).map_err(io_error(&lock_path))?,
        })
    }

    pub fn load(&self) -> Result<Stored, StoreError> {
        Ok(Stored {
            newest_generation: self.get("newest_generation")?.unwrap_or_default(),
            is_restored: self.restore_detector.is_restored(self.get(COMMIT_COUNT)?),
            site: self.get("site")?.unwrap_or_default(),
            last_group_id: self.get("last_group_id")?.unwrap_or_default(),
            nodes: select(&self.database, "SELECT json FROM nodes ORDER BY name", [])?,
            groups: select(&self.database, "SELECT json FROM groups ORDER BY id", [])?,
        })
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
    pub fn commit(&mut self, effects: &Effects) -> Result<(), StoreError> {
        self.write_rows(effects)?;
        let mut count = None;
        if effects.needs_fsync {
            count = Some(self.restore_detector.next(self.get(COMMIT_COUNT)?));
            self.put(COMMIT_COUNT, &count)?;
        }
        if self.database.is_autocommit() {
            return Ok(());
        }
        self.database.prepare_cached("COMMIT")?.execute([])?;
        self.last_group_id = effects.last_group_id;
        let Some(count) = count else { return Ok(()) };
        // `synchronous = FULL` would do this, but it cannot be set once a transaction has begun.
        let flushed = File::open(&self.write_ahead_log).and_then(|log| log.sync_data());
        flushed
            .and_then(|()| self.restore_detector.record(count))
            .map_err(io_error(&self.write_ahead_log))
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
