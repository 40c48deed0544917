//! Commits to SQLite, and notices that its files are lost while the server runs.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::database::Database;
use super::error::{Mishap, io_error};
use super::files::{OpenFiles, open_private, remove};
use super::restore::RestoreDetector;
use super::{COMMIT_COUNT, DATABASE, StoreError, backup, get, put};

/// The copy of a database that was deleted under the server.
pub const RESCUED: &str = "gpupowerd-rescued.db";
/// How long a stop waits for reports and backups, which keep the log from being emptied.
const TIME_FOR_READERS: Duration = Duration::from_secs(30);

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

pub struct SqliteFiles {
    pub state_dir: PathBuf,
    files: OpenFiles,
    /// It also holds the lock that keeps a second server out.
    restore_detector: RestoreDetector,
}

impl SqliteFiles {
    pub fn new(state_dir: &Path, restore_detector: RestoreDetector) -> Result<Self, StoreError> {
        Ok(SqliteFiles {
            state_dir: state_dir.to_owned(),
            files: OpenFiles::new(state_dir)?,
            restore_detector,
        })
    }

    pub fn is_restored(&self, database: &Database) -> Result<bool, StoreError> {
        Ok(self
            .restore_detector
            .is_restored(get(database, COMMIT_COUNT)?))
    }

    /// What `is_vital` is also copied from the log into the database, as far as readers allow.
    pub fn commit(
        &mut self,
        database: &Database,
        needs_fsync: bool,
        is_vital: bool,
    ) -> Result<(), StoreError> {
        let mut count = None;
        if needs_fsync {
            let next = self.restore_detector.next(get(database, COMMIT_COUNT)?);
            put(database, COMMIT_COUNT, count.insert(next))?;
        }
        self.check(database)?;
        database.commit()?;
        if let Some(count) = count {
            // `synchronous = FULL` would do this, but it cannot be set once a transaction has begun.
            self.files.flush_log().map_err(StoreError::Unflushed)?;
            let recorded = self.restore_detector.record(count);
            recorded.map_err(StoreError::Unflushed)?;
        }
        if is_vital {
            // The log is enough, so a failure is harmless.
            database.number("PRAGMA wal_checkpoint", &[]).ok();
        }
        Ok(())
    }

    pub fn close(&mut self, database: &Database) -> Result<(), StoreError> {
        self.check(database)?;
        let patience = TIME_FOR_READERS.as_millis();
        database.number(&format!("PRAGMA busy_timeout = {patience}"), &[])?;
        empty_log(database)
    }

    /// Where files are lost, it saves what can be saved.
    pub fn check(&mut self, database: &Database) -> Result<(), StoreError> {
        let Some(mishap) = self.files.mishap().map_err(io_error(&self.state_dir))? else {
            return Ok(());
        };
        database.roll_back();
        if mishap == Mishap::DatabaseGone
            && let Err(error) = self.rescue(database)
        {
            tracing::error!("cannot copy the deleted database: {error}");
        }
        // An empty log cannot be played into another database that has taken this one's place.
        if mishap != Mishap::DatabaseOverwritten {
            empty_log(database).ok();
        }
        Err(match mishap {
            Mishap::OtherFileGone(_) => StoreError::Disturbed(mishap),
            _ => lost(&self.state_dir, format!("is lost: {mishap} while in use")),
        })
    }

    fn rescue(&self, database: &Database) -> Result<(), StoreError> {
        let path = self.state_dir.join(RESCUED);
        remove(&path)?;
        let file = open_private(&self.state_dir, &path).map_err(io_error(&path))?;
        if let Err(error) = backup::copy_into(database, &path) {
            remove(&path)?;
            return Err(error);
        }
        file.sync_all().map_err(io_error(&path))
    }
}

pub fn empty_log(database: &Database) -> Result<(), StoreError> {
    if database.number("PRAGMA wal_checkpoint(TRUNCATE)", &[])? != Some(0) {
        return Err(StoreError::LogInUse);
    }
    Ok(())
}
