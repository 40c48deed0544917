//! Opens the database. A new one is made only where there never was one, or on purpose, because it would
//! lift every cut.

use std::fs::File;
use std::path::Path;

use libpower::run::GroupId;
use rusqlite::Connection;

use super::files::{Header, OpenFiles, length_of, remove};
use super::loss::{FirstReports, Origin, RESCUED, lost};
use super::restore::RestoreDetector;
use super::{
    DATABASE, LOCK, LOG, ORIGIN, SHARED_MEMORY, Store, StoreError, backup, io_error, open_private,
    schema,
};

impl Store {
    pub fn open(state_dir: &Path) -> Result<Store, StoreError> {
        match open_checked(state_dir, lock(state_dir)?) {
            Err(StoreError::Corrupt(error)) => {
                Err(lost(state_dir, format!("is damaged ({error})")))
            }
            result => result,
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
        for name in [DATABASE, LOG] {
            let path = state_dir.join(name);
            if length_of(&path)? > 0 {
                let kept = state_dir.join(format!("{name}.lost"));
                std::fs::rename(&path, kept).map_err(io_error(&path))?;
            }
        }
        remove(&state_dir.join(SHARED_MEMORY))?;
        let database = connect(state_dir)?;
        let mut store = Store::new(state_dir, database, restore_detector)?;
        store.begin_as(Origin::StartedAfresh)?;
        store.close()
    }

    fn new(
        state_dir: &Path,
        mut database: Connection,
        restore_detector: RestoreDetector,
    ) -> Result<Store, StoreError> {
        // The log grows while a backup or a report reads, and the limit shrinks it afterwards.
        database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 67108864;")?;
        database.set_prepared_statement_cache_capacity(64);
        schema::migrate(&mut database)?;
        Ok(Store {
            database,
            files: OpenFiles::new(state_dir)?,
            state_dir: state_dir.to_owned(),
            last_group_id: GroupId(0),
            restore_detector,
            first_reports: None,
        })
    }

    /// From this commit on, the lock file shows that there was a database.
    pub(super) fn begin_as(&mut self, origin: Origin) -> Result<(), StoreError> {
        self.put(ORIGIN, &origin)?;
        self.commit_and_flush()?;
        self.checkpoint();
        Ok(())
    }
}

/// Keeps a second server out.
fn lock(state_dir: &Path) -> Result<RestoreDetector, StoreError> {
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
    let mut store = Store::new(state_dir, database, detector)?;
    if is_new {
        store.begin_as(Origin::FirstStart)?;
    }
    let is_restored = store.is_restored()?;
    match store.get(ORIGIN)? {
        Some(Origin::AfterLoss { node }) => return Err(store.lost_according_to(&node)),
        Some(Origin::FirstStart) if !is_restored && !has_rows(&store.database, "nodes")? => {
            store.first_reports = Some(FirstReports::default());
        }
        _ => {}
    }
    Ok(store)
}

fn is_whole(database: &Connection) -> rusqlite::Result<bool> {
    database.query_row("PRAGMA quick_check(1)", [], |row| {
        Ok(row.get::<_, String>(0)? == "ok")
    })
}

fn is_empty(database: &Connection) -> rusqlite::Result<bool> {
    Ok(!database.table_exists(None, "ledger")? || !has_rows(database, "ledger")?)
}

fn has_rows(database: &Connection, table: &str) -> rusqlite::Result<bool> {
    let query = format!("SELECT EXISTS (SELECT 1 FROM {table})");
    database.query_row(&query, [], |row| row.get(0))
}
