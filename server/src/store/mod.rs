//! The database: the ledger as it stands, and the history of runs and events. It is SQLite's or MariaDB's.
//!
//! `Store` writes it, on the engine's thread. `HistoryReader` reads it, on any thread.

mod backup;
pub mod charts;
mod comments;
mod database;
mod error;
mod files;
mod history;
mod journal;
mod labels;
mod lease;
mod load;
mod location;
mod loss;
mod mariadb;
mod open;
mod parameter;
mod pilot;
mod prune;
mod ranking;
mod restore;
mod rows;
mod schema;
pub mod search;
mod sqlite;
mod tariffs;
#[cfg(test)]
mod tests;
mod usage;

use ledger::Effects;
use libpower::run::GroupId;
use libpower::units::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use database::Database;
use lease::Lease;
use loss::FirstReports;
use parameter::{Parameters, params};
use sqlite::SqliteFiles;

pub use comments::DueComment;
pub use error::StoreError;
pub use history::{Detail, HistoryReader, StoredRun};
pub use load::{load_backup, start_afresh};
pub use location::Location;
pub use mariadb::Candidate;
pub use usage::HistorySnapshot;

const DATABASE: &str = "gpupowerd.db";
const LOG: &str = "gpupowerd.db-wal";
const SHARED_MEMORY: &str = "gpupowerd.db-shm";
const LOCK: &str = "gpupowerd.lock";
/// The most rows in one reply.
const MOST_ROWS: u32 = 100_000;

// Keys of the table `ledger`.
const ORIGIN: &str = "origin";
const NEWEST_GENERATION: &str = "newest_generation";
/// The restore detector's count.
const COMMIT_COUNT: &str = "mark";
/// Present from the loading of a backup until a server has charged the nodes for that.
const IS_COPY: &str = "is_copy";
const QUEUE_TABLE: &str = "queue_table";
const TARIFFS: &str = "tariffs";
/// The runs beneath this id have the labels of release 0.1.0.
const UNLABELLED_BELOW: &str = "unlabelled_below";

/// The databases' integers are signed.
fn millis(time: Timestamp) -> i64 {
    i64::try_from(time.0).unwrap_or(i64::MAX)
}

fn get<T: DeserializeOwned>(database: &Database, key: &str) -> Result<Option<T>, StoreError> {
    let query = "SELECT json FROM ledger WHERE `key` = ?1";
    Ok(database.select(query, params![key])?.pop())
}

fn put(database: &Database, key: &str, value: &impl Serialize) -> Result<(), StoreError> {
    let json = serde_json::to_string(value)?;
    database
        .write("REPLACE INTO ledger VALUES (?1, ?2)", params![key, json])
        .map(drop)
}

/// What makes this server the database's only writer.
enum Guard {
    Files(Box<SqliteFiles>),
    Lease(Lease),
}

/// The writer. Its changes gather in one transaction until `commit`.
pub struct Store {
    database: Database,
    guard: Guard,
    last_group_id: GroupId,
    /// Present while nodes may yet show that this is not the first database.
    first_reports: Option<FirstReports>,
}

impl Store {
    fn new(database: Database, guard: Guard) -> Store {
        Store {
            database,
            guard,
            last_group_id: GroupId(0),
            first_reports: None,
        }
    }

    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, StoreError> {
        get(&self.database, key)
    }

    fn put(&self, key: &str, value: &impl Serialize) -> Result<(), StoreError> {
        put(&self.database, key, value)
    }

    fn write(&self, statement: &str, parameters: Parameters) -> Result<(), StoreError> {
        self.database.write(statement, parameters).map(drop)
    }

    fn is_restored(&self) -> Result<bool, StoreError> {
        let is_copy = self.get(IS_COPY)? == Some(true);
        match &self.guard {
            Guard::Files(files) => Ok(is_copy || files.is_restored(&self.database)?),
            Guard::Lease(_) => Ok(is_copy),
        }
    }

    /// Keeps the table of the Lua module for a standby, whose slurmctld needs it too.
    pub fn put_queue_table(&self, text: Option<&str>) -> Result<(), StoreError> {
        match self.guard {
            Guard::Lease(_) => self.put(QUEUE_TABLE, &text),
            Guard::Files(_) => Ok(()),
        }
    }

    /// Once this returns, the changes survive `kill -9`. With `needs_fsync` they survive a power cut.
    /// Returns whether there were any.
    pub fn commit(&mut self, effects: &Effects) -> Result<bool, StoreError> {
        self.write_rows(effects)?;
        let has_changes = effects.needs_fsync || self.database.is_in_transaction();
        if effects.needs_fsync {
            self.write("DELETE FROM ledger WHERE `key` = ?1", params![IS_COPY])?;
        }
        match &mut self.guard {
            Guard::Files(files) if has_changes => {
                // The cuts and the pools then outlast the loss of the log.
                let is_vital = effects.site.is_some();
                files.commit(&self.database, effects.needs_fsync, is_vital)?;
            }
            Guard::Lease(lease) if has_changes || lease.is_due() => lease.commit(&self.database)?,
            _ => {}
        }
        self.last_group_id = effects.last_group_id;
        Ok(has_changes)
    }

    /// Commits what has been written, as durably as can be.
    fn commit_for_good(&mut self) -> Result<(), StoreError> {
        match &mut self.guard {
            Guard::Files(files) => files.commit(&self.database, true, true),
            Guard::Lease(lease) => lease.commit(&self.database),
        }
    }

    /// Fails if what is committed would not be there at the next start.
    pub fn check_files(&mut self) -> Result<(), StoreError> {
        match &mut self.guard {
            Guard::Files(files) => files.check(&self.database),
            Guard::Lease(_) => Ok(()),
        }
    }

    /// Leaves SQLite's database as one whole file, and MariaDB's to the standby.
    pub fn close(mut self) -> Result<(), StoreError> {
        match &mut self.guard {
            Guard::Files(files) => files.close(&self.database),
            Guard::Lease(_) => Ok(()),
        }
    }

    pub fn roll_back(&self) {
        self.database.roll_back();
    }
}
