//! Copies the database while it is in use, and makes a copy safe to put back.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rusqlite::types::ValueRef;

use super::{DATABASE, HistoryReader, StoreError, io_error, private_file};

const COPY: &str = "-copy";
/// The byte of SQLite's header that is 2 in a database with a write-ahead log, and 1 in a backup.
const WRITE_VERSION_AT: u64 = 18;

/// Copies are made under one name, so that a crash leaves at most one behind.
static COPYING: Mutex<()> = Mutex::new(());

fn beside(database: &Path, suffix: &str) -> PathBuf {
    database.with_file_name(format!("{DATABASE}{suffix}"))
}

fn remove(path: &Path) -> Result<(), StoreError> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(io_error(path)(error)),
        _ => Ok(()),
    }
}

fn remove_copy(database: &Path) -> Result<(), StoreError> {
    remove(&beside(database, &format!("{COPY}-journal")))?;
    remove(&beside(database, COPY))
}

/// Call before the database is opened. SQLite would play the old database's log into a restored backup, and ruin it.
pub(super) fn clear_leftovers(state_dir: &Path) -> Result<(), StoreError> {
    let database = state_dir.join(DATABASE);
    let mut version = [0];
    File::open(&database)
        .and_then(|file| file.read_at(&mut version, WRITE_VERSION_AT))
        .map_err(io_error(&database))?;
    if version == [1] {
        remove(&beside(&database, "-wal"))?;
        remove(&beside(&database, "-shm"))?;
    }
    remove_copy(&database)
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
        let name = ValueRef::Text(path.as_os_str().as_encoded_bytes());
        let copied = database.execute("VACUUM INTO ?1", [name]);
        remove_copy(&self.path)?;
        copied?;
        Ok(file)
    }
}
