//! What an admin does to the database while no server runs: load a backup, or start afresh.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};

use super::database::Database;
use super::error::io_error;
use super::files::{length_of, open_private, remove};
use super::loss::Origin;
use super::schema::{self, TABLES};
use super::{
    Candidate, DATABASE, Guard, IS_COPY, Location, ORIGIN, Store, StoreError, backup, open, put,
};

const STAGED: &str = "gpupowerd-loading.db";
/// Emptying a large table is one long statement.
const TIME_LIMIT: Duration = Duration::from_secs(3600);

pub fn start_afresh(location: &Location) -> Result<(), StoreError> {
    let Some(mut candidate) = Candidate::of(location) else {
        return open::start_afresh(&location.state_dir);
    };
    let mut store = candidate.take_over(TIME_LIMIT)?.ok_or(StoreError::Led)?;
    let is_lost = matches!(store.get(ORIGIN)?, Some(Origin::AfterLoss { .. }));
    if !is_lost && store.database.has_rows("nodes")? {
        return Err(StoreError::NotEmpty);
    }
    store.begin_as(Origin::StartedAfresh)?;
    retire_sqlite(&location.state_dir)
}

/// Replaces all that the database holds, or on an error nothing. What it held is kept in `state_dir`.
pub fn load_backup(location: &Location, file: &Path) -> Result<(), StoreError> {
    let state_dir = &location.state_dir;
    let _lock = open::lock(state_dir)?;
    let staged = state_dir.join(STAGED);
    let loaded = stage(state_dir, file, &staged).and_then(|copy| {
        let Some(mut candidate) = Candidate::of(location) else {
            put(&copy, IS_COPY, &true)?;
            return copy.commit();
        };
        let mut store = candidate.take_over(TIME_LIMIT)?.ok_or(StoreError::Led)?;
        replace_tables(&mut store, &copy, state_dir)
    });
    if loaded.is_err() || location.is_shared() {
        remove(&staged)?;
    }
    loaded?;
    retire_sqlite(state_dir)?;
    if !location.is_shared() {
        std::fs::rename(&staged, state_dir.join(DATABASE)).map_err(io_error(&staged))?;
    }
    File::open(state_dir)
        .and_then(|folder| folder.sync_all())
        .map_err(io_error(state_dir))
}

/// A copy of the file that has been checked and migrated.
fn stage(state_dir: &Path, file: &Path, staged: &Path) -> Result<Database, StoreError> {
    let no_backup = |why: String| StoreError::NoBackup {
        path: file.to_owned(),
        why,
    };
    let source = Connection::open_with_flags(file, OpenFlags::SQLITE_OPEN_READ_ONLY);
    let source = Database::Sqlite(source.map_err(|error| no_backup(error.to_string()))?);
    if !matches!(source.has_rows("ledger"), Ok(true)) {
        return Err(no_backup("it holds no ledger".to_owned()));
    }
    remove(staged)?;
    open_private(state_dir, staged).map_err(io_error(staged))?;
    backup::copy_into(&source, staged).map_err(|error| no_backup(error.to_string()))?;
    let mut copy = Connection::open(staged)?;
    schema::migrate(&mut copy)?;
    Ok(Database::Sqlite(copy))
}

fn replace_tables(store: &mut Store, copy: &Database, state_dir: &Path) -> Result<(), StoreError> {
    if store.database.has_rows("ledger")? {
        let kept = kept_path(state_dir, "mariadb");
        open_private(state_dir, &kept).map_err(io_error(&kept))?;
        backup::copy_into(&store.database, &kept)?;
        tracing::info!("kept what server.database held as {}", kept.display());
    }
    if let Guard::Lease(lease) = &store.guard {
        lease.renew(&store.database)?;
    }
    for (table, _) in TABLES {
        store.write(&format!("DELETE FROM {table}"), &[])?;
    }
    backup::copy_tables(copy, &store.database)?;
    store.commit_for_good()
}

fn kept_path(state_dir: &Path, kind: &str) -> PathBuf {
    let now = host::system::now().0;
    state_dir.join(format!("replaced-{kind}-{now}.db"))
}

/// A file that is out of date must not come back into use, as it would if `server.database` were lost.
fn retire_sqlite(state_dir: &Path) -> Result<(), StoreError> {
    let kept = kept_path(state_dir, "sqlite");
    if length_of(&state_dir.join(DATABASE))? > 0 {
        tracing::info!("kept {DATABASE} as {}", kept.display());
    }
    open::put_aside(state_dir, &kept)
}
