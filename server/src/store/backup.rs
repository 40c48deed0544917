//! Copies the database while it is in use, and makes a copy safe to put back.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rusqlite::Connection;
use rusqlite::types::{Value, ValueRef};

use super::database::Database;
use super::error::io_error;
use super::files::{Header, private_file, remove};
use super::parameter::listed;
use super::schema::{self, TABLES};
use super::{DATABASE, HistoryReader, IS_COPY, LOG, SHARED_MEMORY, StoreError, put};

/// Rows go from one database to another in statements of this many, or of about this size.
const ROWS_AT_ONCE: usize = 200;
const BYTES_AT_ONCE: usize = 1 << 20;
const ROWS_PER_LOG_LINE: usize = 200_000;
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

/// Makes an SQLite file of either kind of database, at one moment. The file must be empty.
pub(super) fn copy_into(database: &Database, file: &Path) -> Result<(), StoreError> {
    if let Database::Sqlite(_) = database {
        let name = ValueRef::Text(file.as_os_str().as_encoded_bytes());
        return database.execute("VACUUM INTO ?1", &[&name]).map(drop);
    }
    let mut copy = Connection::open(file)?;
    schema::migrate(&mut copy)?;
    let copy = Database::Sqlite(copy);
    database.freeze()?;
    copy_tables(database, &copy)?;
    database.commit()?;
    copy.commit()
}

/// Leaves the transaction open. It holds only one statement's rows in memory.
pub(super) fn copy_tables(from: &Database, to: &Database) -> Result<(), StoreError> {
    for (table, columns) in TABLES {
        let (mut values, mut bytes, mut rows) = (Vec::new(), 0, 0);
        from.scan(&format!("SELECT * FROM {table}"), &[], |row| {
            for column in 0..columns {
                bytes += row.value(column)?.as_bytes().map_or(0, <[u8]>::len);
                values.push(row.get(column)?);
            }
            rows += 1;
            if rows % ROWS_AT_ONCE == 0 || bytes > BYTES_AT_ONCE {
                insert(to, table, columns, &std::mem::take(&mut values))?;
                bytes = 0;
            }
            if rows % ROWS_PER_LOG_LINE == 0 {
                tracing::info!("copied {rows} rows of the table {table}");
            }
            Ok(())
        })?;
        insert(to, table, columns, &values)?;
    }
    put(to, IS_COPY, &true)
}

fn insert(to: &Database, table: &str, columns: usize, values: &[Value]) -> Result<(), StoreError> {
    if values.is_empty() {
        return Ok(());
    }
    let places = Vec::from_iter((1..=values.len()).map(|number| format!("?{number}")));
    let rows = Vec::from_iter(places.chunks(columns).map(|row| row.join(",")));
    let statement = format!("INSERT INTO {table} VALUES ({})", rows.join("),("));
    to.write(&statement, &listed(values)).map(drop)
}

impl HistoryReader {
    /// The database at one moment, in a file that has no name and so goes when it is closed.
    pub fn copy(&self) -> Result<File, StoreError> {
        let _guard = COPYING.lock().unwrap_or_else(PoisonError::into_inner);
        let own = self.location.state_dir.join(DATABASE);
        let path = beside(&own, COPY);
        remove_copy(&own)?;
        let database = self.location.open_to_read()?;
        let file = private_file().create_new(true).open(&path);
        let file = file.map_err(io_error(&path))?;
        let copied = copy_into(&database, &path);
        remove_copy(&own)?;
        copied?;
        Ok(file)
    }
}
