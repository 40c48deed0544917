//! The SQLite database: the ledger as it stands, and the history of runs and events.

mod backup;
mod history;
mod journal;
mod prune;
mod schema;
pub mod search;
#[cfg(test)]
mod tests;
mod usage;
mod witness;

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use ledger::{Changes, HistoryLookup, Stored};
use libpower::allocation::NodeAllocation;
use libpower::run::GroupId;
use libpower::units::Timestamp;
use rusqlite::{Connection, Params, params};
use serde::de::DeserializeOwned;
use serde_json::to_string;

use witness::{Mark, Witness};

pub use history::History;

const DATABASE: &str = "gpupowerd.db";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{}: {source}; check state_dir in gpupower.toml", path.display())]
    Io {
        path: PathBuf,
        source: std::io::Error,
    },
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
    witness: Witness,
}

impl Store {
    pub fn open(state_dir: &Path) -> Result<Store, StoreError> {
        let (path, lock_path) = (state_dir.join(DATABASE), state_dir.join("gpupowerd.lock"));
        let create = |path: &Path| {
            let file = host::links::refuse_foreign(path)
                .and_then(|()| std::fs::create_dir_all(state_dir))
                .and_then(|()| {
                    File::options()
                        .create(true)
                        .truncate(false)
                        .read(true)
                        .write(true)
                        .mode(0o600)
                        .open(path)
                });
            file.map_err(|source| StoreError::Io {
                path: path.to_owned(),
                source,
            })
        };
        let lock = create(&lock_path)?;
        lock.try_lock()
            .map_err(|_| StoreError::InUse(path.clone()))?;
        // SQLite gives its other files the database's permissions.
        drop(create(&path)?);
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
            witness: Witness::new(lock).map_err(|source| StoreError::Io {
                path: lock_path,
                source,
            })?,
        })
    }

    pub fn load(&self) -> Result<Stored, StoreError> {
        let by_key = "SELECT json FROM ledger WHERE key = ?1";
        Ok(Stored {
            newest_generation: select(&self.database, by_key, ["newest_generation"])?
                .pop()
                .unwrap_or_default(),
            is_restored: self.witness.is_ahead_of(self.stored_mark()?),
            site: select(&self.database, by_key, ["site"])?
                .pop()
                .unwrap_or_default(),
            last_group_id: select(&self.database, by_key, ["last_group_id"])?
                .pop()
                .unwrap_or_default(),
            nodes: select(&self.database, "SELECT json FROM nodes ORDER BY name", [])?,
            groups: select(&self.database, "SELECT json FROM groups ORDER BY id", [])?,
        })
    }

    fn stored_mark(&self) -> Result<Option<Mark>, StoreError> {
        Ok(select(
            &self.database,
            "SELECT json FROM ledger WHERE key = ?1",
            ["mark"],
        )?
        .pop())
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
        if self.database.is_autocommit() {
            self.database
                .prepare_cached("BEGIN IMMEDIATE")?
                .execute([])?;
        }
        Ok(self
            .database
            .prepare_cached(statement)?
            .execute(parameters)?)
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
        Ok(HistoryLookup::New(select(
            &self.database,
            without_node,
            params![allocation.job.id.0, allocation.node],
        )?))
    }

    /// Once this returns, everything survives `kill -9`, and what is vital survives a power cut too.
    pub fn commit(&mut self, changes: &Changes) -> Result<(), StoreError> {
        let put = "INSERT OR REPLACE INTO ledger VALUES (?1, ?2)";
        if let Some(site) = changes.site {
            self.write(put, ["site", &to_string(site)?])?;
        }
        let mark = if changes.needs_fsync {
            Some(self.witness.next(self.stored_mark()?))
        } else {
            None
        };
        if let Some(mark) = mark {
            self.write(put, ["mark", &to_string(&mark)?])?;
        }
        if changes.last_group_id != self.last_group_id {
            self.write(put, ["last_group_id", &to_string(&changes.last_group_id)?])?;
        }
        if changes.newest_generation != Default::default() {
            self.write(
                put,
                ["newest_generation", &to_string(&changes.newest_generation)?],
            )?;
        }
        for node in &changes.nodes {
            self.write("INSERT INTO nodes VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET json = excluded.json", [&node.name, &to_string(node)?])?;
        }
        for (id, group) in &changes.groups {
            match group {
                Some(group) => self.write(
                    "INSERT OR REPLACE INTO groups VALUES (?1, ?2)",
                    params![id.0 as i64, to_string(group)?],
                )?,
                None => self.write("DELETE FROM groups WHERE id = ?1", [id.0 as i64])?,
            }
        }
        if self.database.is_autocommit() {
            return Ok(());
        }
        self.database.prepare_cached("COMMIT")?.execute([])?;
        self.last_group_id = changes.last_group_id;
        let Some(mark) = mark else { return Ok(()) };
        // What `synchronous = FULL` would do, but that cannot be chosen once a transaction has begun.
        let flushed = File::open(&self.write_ahead_log).and_then(|log| log.sync_data());
        flushed
            .and_then(|()| self.witness.saw(mark))
            .map_err(|source| StoreError::Io {
                path: self.write_ahead_log.clone(),
                source,
            })
    }

    pub fn roll_back(&self) {
        // SQLite rolls back by itself after some errors, and then refuses this.
        self.database.execute_batch("ROLLBACK").ok();
    }
}
