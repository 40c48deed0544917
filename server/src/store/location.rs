//! Where the database is.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::time::Duration;

use host::config::Config;
use mysql::{Opts, OptsBuilder};
use rusqlite::{Connection, OpenFlags};

use super::database::Database;
use super::{DATABASE, StoreError};

const CONNECT_TIME_LIMIT: Duration = Duration::from_secs(3);
/// A search of a long history may take a while to find its first row.
const READ_TIME_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Location {
    /// It has SQLite's files, and the copies that a backup needs.
    pub state_dir: PathBuf,
    pub(super) mariadb: Option<Opts>,
}

impl Location {
    pub fn of(config: &Config) -> Result<Location, StoreError> {
        let Some(url) = &config.server.database else {
            return Ok(Location::in_folder(&config.state_dir));
        };
        let file = config.server.database_password_file.as_deref();
        let password = file.map(host::secret::read).transpose()?;
        Location::in_mariadb(&config.state_dir, url, password)
    }

    pub fn in_folder(state_dir: &Path) -> Location {
        Location {
            state_dir: state_dir.to_owned(),
            mariadb: None,
        }
    }

    pub fn in_mariadb(
        state_dir: &Path,
        url: &str,
        password: Option<String>,
    ) -> Result<Location, StoreError> {
        let options = OptsBuilder::from_opts(Opts::from_url(url)?)
            .pass(password)
            .prefer_socket(false)
            .stmt_cache_size(64)
            .tcp_connect_timeout(Some(CONNECT_TIME_LIMIT))
            // A server that is frozen in a transaction must not keep its locks from the next leader.
            .init(vec![
                "SET NAMES utf8mb4, sql_mode = 'STRICT_ALL_TABLES', idle_write_transaction_timeout = 6",
                "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
            ]);
        Ok(Location {
            state_dir: state_dir.to_owned(),
            mariadb: Some(options.into()),
        })
    }

    /// Whether a standby can use it too.
    pub fn is_shared(&self) -> bool {
        self.mariadb.is_some()
    }

    pub(super) fn open_to_read(&self) -> Result<Database, StoreError> {
        if let Some(options) = &self.mariadb {
            return connect(options, READ_TIME_LIMIT);
        }
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let path = self.state_dir.join(DATABASE);
        Ok(Database::Sqlite(Connection::open_with_flags(path, flags)?))
    }
}

pub(super) fn connect(options: &Opts, time_limit: Duration) -> Result<Database, StoreError> {
    let options = OptsBuilder::from_opts(options.clone())
        .read_timeout(Some(time_limit))
        .write_timeout(Some(time_limit));
    Ok(Database::MariaDb {
        connection: RefCell::new(mysql::Conn::new(options)?),
        is_in_transaction: Cell::new(false),
    })
}
