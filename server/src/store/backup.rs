//! Copies the database while it is in use, and makes a copy safe to put back.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::files::{Header, remove};
use super::{DATABASE, HistoryReader, LOG, SHARED_MEMORY, StoreError, io_error, private_file};

const COPY: &str = "-copy";

/// Copies are made under one name, so that a crash leaves at most one behind.
static COPYING: Mutex<()> = Mutex::new(());

fn beside(database: &Path, suffix: &str) -> PathBuf {
    database.with_file_name(format!("{DATABASE}{suffix}"))
}

fn remove_copy(database: &Path) -> Result<(), StoreError> {
    remove(&beside(database, &format!("{COPY}-journal")))?;
    remove(&beside(database, COPY))
}

/// Call before the database is opened. SQLite would play the old database's log into a restored backup, and ruin it.
pub(super) fn clear_leftovers(state_dir: &Path, header: &Header) -> Result<(), StoreError> {
    if header.is_of_backup() {
        remove(&state_dir.join(LOG))?;
        remove(&state_dir.join(SHARED_MEMORY))?;
    }
    remove_copy(&state_dir.join(DATABASE))
}

/// The file must be empty.
pub(super) fn copy_into(database: &Connection, file: &Path) -> rusqlite::Result<()> {
    let name = ValueRef::Text(file.as_os_str().as_encoded_bytes());
    database.execute("VACUUM INTO ?1", [name]).map(drop)
}

impl HistoryReader {
    /// The database at one moment, in a file that has no name and so goes when it is closed.
    pub fn copy(&self) -> Result<File, StoreError> {
        let _guard = COPYING.lock().unwrap_or_else(PoisonError::into_inner);
        let path = beside(&self.path, COPY);
        remove_copy(&self.path)?;
        let database = self.open()?;
        let file = private_file().create_new(true).open(&path);
        let file = file.map_err(io_error(&path))?;
        let copied = copy_into(&database, &path);
        remove_copy(&self.path)?;
        copied?;
        Ok(file)
    }
}
