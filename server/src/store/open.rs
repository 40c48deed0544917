//! Opens SQLite's database. A new one is made only where there never was one, or on purpose, because it would
//! lift every cut.

use std::fs::File;
use std::path::Path;

use rusqlite::Connection;

use super::database::Database;
use super::error::io_error;
use super::files::{Header, length_of, open_private, remove};
use super::loss::Origin;
use super::restore::RestoreDetector;
use super::sqlite::{RESCUED, SqliteFiles, lost};
use super::{DATABASE, Guard, LOCK, LOG, SHARED_MEMORY, Store, StoreError, backup, schema};

impl Store {
    pub fn open(state_dir: &Path) -> Result<Store, StoreError> {
        match open_checked(state_dir, lock(state_dir)?) {
            Err(StoreError::Corrupt(error)) => {
                Err(lost(state_dir, format!("is damaged ({error})")))
            }
            result => result,
        }
    }
}

/// Puts an empty database in the place of a lost one. What is left of that is kept, with `.lost` after its name.
pub fn start_afresh(state_dir: &Path) -> Result<(), StoreError> {
    match Store::open(state_dir) {
        Err(StoreError::Lost { .. }) => {}
        Err(error) => return Err(error),
        Ok(mut store) if store.first_reports.is_some() => {
            store.begin_as(Origin::StartedAfresh)?;
            return store.close();
        }
        Ok(_) => return Err(StoreError::NotLost(state_dir.join(DATABASE))),
    }
    let restore_detector = lock(state_dir)?;
    put_aside(state_dir, &state_dir.join(format!("{DATABASE}.lost")))?;
    let mut store = new_store(state_dir, connect(state_dir)?, restore_detector)?;
    store.begin_as(Origin::StartedAfresh)?;
    store.close()
}

/// Renames the database and its log, so that SQLite still finds the two together.
pub fn put_aside(state_dir: &Path, kept: &Path) -> Result<(), StoreError> {
    let mut kept_log = kept.as_os_str().to_owned();
    kept_log.push("-wal");
    let kept_log = Path::new(&kept_log);
    if length_of(&state_dir.join(DATABASE))? > 0 {
        remove(kept_log)?;
    }
    for (old, new) in [(DATABASE, kept), (LOG, kept_log)] {
        let path = state_dir.join(old);
        if length_of(&path)? > 0 {
            std::fs::rename(&path, new).map_err(io_error(&path))?;
        }
    }
    remove(&state_dir.join(SHARED_MEMORY))
}

fn new_store(
    state_dir: &Path,
    mut database: Connection,
    detector: RestoreDetector,
) -> Result<Store, StoreError> {
    // The log grows while a backup or a report reads, and the limit shrinks it afterwards.
    database.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = \
         67108864;",
    )?;
    database.set_prepared_statement_cache_capacity(64);
    schema::migrate(&mut database)?;
    let files = SqliteFiles::new(state_dir, detector)?;
    Ok(Store::new(
        Database::Sqlite(database),
        Guard::Files(Box::new(files)),
    ))
}

/// Keeps a second server out.
pub fn lock(state_dir: &Path) -> Result<RestoreDetector, StoreError> {
    let path = state_dir.join(LOCK);
    let lock = open_private(state_dir, &path).map_err(io_error(&path))?;
    lock.try_lock()
        .map_err(|_| StoreError::InUse(state_dir.join(DATABASE)))?;
    RestoreDetector::new(lock).map_err(io_error(&path))
}

fn connect(state_dir: &Path) -> Result<Connection, StoreError> {
    let path = state_dir.join(DATABASE);
    // SQLite gives its other files the database's permissions.
    open_private(state_dir, &path).map_err(io_error(&path))?;
    Ok(Connection::open(&path)?)
}

fn open_checked(state_dir: &Path, detector: RestoreDetector) -> Result<Store, StoreError> {
    let path = state_dir.join(DATABASE);
    host::links::refuse_foreign(&path).map_err(io_error(&path))?;
    let length = length_of(&path)?;
    let mut is_cut_short = false;
    if length > 0 {
        let header = File::open(&path).and_then(|file| Header::of(&file));
        let header = header.map_err(io_error(&path))?;
        is_cut_short = length < header.file_length();
        backup::clear_leftovers(state_dir, &header)?;
    } else if detector.has_counted()
        || length_of(&state_dir.join(LOG))? > 0
        || state_dir.join(RESCUED).exists()
    {
        // SQLite must not open this, for it would delete the log.
        let why = "is missing or empty, though gpupowerd has run here before";
        return Err(lost(state_dir, why));
    }
    let database = connect(state_dir)?;
    // A crash in a checkpoint also leaves a short file, but then the log has the rest.
    if is_cut_short && !is_whole(&database)? {
        return Err(lost(state_dir, "is cut short"));
    }
    if detector.has_counted() && is_empty(&database)? {
        let why = "has nothing in it, though gpupowerd has run here before";
        return Err(lost(state_dir, why));
    }
    let is_new = !database.table_exists(None, "ledger")?;
    let mut store = new_store(state_dir, database, detector)?;
    store.check_origin(is_new)?;
    Ok(store)
}

fn is_whole(database: &Connection) -> rusqlite::Result<bool> {
    database.query_row("PRAGMA quick_check(1)", [], |row| {
        Ok(row.get::<_, String>(0)? == "ok")
    })
}

fn is_empty(database: &Connection) -> rusqlite::Result<bool> {
    let query = "SELECT NOT EXISTS (SELECT 1 FROM ledger)";
    Ok(!database.table_exists(None, "ledger")?
        || database.query_row(query, [], |row| row.get(0))?)
}
