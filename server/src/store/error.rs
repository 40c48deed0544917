//! What can go wrong with the database.

use std::io;
use std::path::{Path, PathBuf};

use host::secret::SecretError;
use rusqlite::ErrorCode;
use rusqlite::types::FromSqlError;

use super::{DATABASE, LOG, MOST_ROWS};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{}: {source}; check state_dir in gpupower.toml", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error("another gpupowerd is using {}", .0.display())]
    InUse(PathBuf),
    #[error("the database {DATABASE} failed: {0}")]
    Sql(rusqlite::Error),
    #[error("{DATABASE} is damaged: {0}; restore the database from a backup")]
    Corrupt(rusqlite::Error),
    #[error(
        "the database {path} {why}. gpupowerd stops, because going on without it would lift every \
         cut and forget the pools, the groups and the history. To restore a backup, run `gpupowerd \
         --load-backup FILE`. To start with an empty database on purpose, run `gpupowerd \
         --start-afresh` once. Do either as the user that gpupowerd runs as, and then start it again",
        path = path.display()
    )]
    Lost { path: PathBuf, why: String },
    #[error("{0} while in use, so gpupowerd stops; start it again")]
    Disturbed(Mishap),
    #[error("the database {} is not lost, so it stays as it is; to give it up, move it away first", .0.display())]
    NotLost(PathBuf),
    #[error("cannot make sure that a change is on the disk, so gpupowerd stops: {0}")]
    Unflushed(io::Error),
    #[error(
        "a reader still uses {DATABASE}, so its latest changes stay in {LOG}; keep the two together"
    )]
    LogInUse,
    #[error(
        "more than {} rows match, which is too many for one reply; ask for them in pages",
        MOST_ROWS
    )]
    TooManyRows,
    #[error("a row of the database is damaged: {0}; restore the database from a backup")]
    Damaged(#[from] serde_json::Error),
    #[error(
        "the database has schema version {found}, and this gpupowerd knows up to {known}; run the newer release"
    )]
    TooNew { found: u32, known: u32 },
    #[error("a value in the database is damaged: {0}; restore the database from a backup")]
    BadValue(#[from] FromSqlError),
    #[error("cannot use server.database: {}", in_words(.0))]
    MariaDb(#[from] mysql::Error),
    #[error("server.database in gpupower.toml: {0}")]
    Url(#[from] mysql::UrlError),
    #[error("server.database_password_file: {0}")]
    Password(#[from] SecretError),
    #[error("another gpupowerd has taken over")]
    Deposed,
    #[error("it is not known whether the last change was stored: {0}")]
    InDoubt(Box<StoreError>),
    #[error("a gpupowerd leads on server.database; stop every server first")]
    Led,
    #[error(
        "server.database is empty, and {path} is not. To move to MariaDB, run `gpupowerd --load-backup \
         {path}` once. To start without the cuts, pools, groups and history, run `gpupowerd --start-afresh`",
        path = .0.display()
    )]
    NotMoved(PathBuf),
    #[error(
        "server.database is new or has been emptied, but node {0} has its settings from an earlier one. \
         gpupowerd stops, because going on would lift every cut. Check the name in server.database, or run \
         `gpupowerd --load-backup FILE`. To start with an empty database on purpose, run `gpupowerd \
         --start-afresh` once"
    )]
    Emptied(String),
    #[error(
        "server.database is not lost, so it stays as it is; to give it up, name another database"
    )]
    NotEmpty,
    #[error("{} is not a backup of gpupower: {why}; `gpupower backup FILE` makes one", path.display())]
    NoBackup { path: PathBuf, why: String },
}

/// The driver's own text wraps each cause in the name of a Rust type.
fn in_words(error: &mysql::Error) -> String {
    match error {
        mysql::Error::CodecError(_) => {
            "it has closed the connection, or did not answer in time".to_owned()
        }
        mysql::Error::IoError(cause) => cause.to_string(),
        mysql::Error::MySqlError(cause) => cause.to_string(),
        mysql::Error::DriverError(cause) => cause.to_string(),
        other => other.to_string(),
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> StoreError {
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                StoreError::Corrupt(error)
            }
            _ => StoreError::Sql(error),
        }
    }
}

impl StoreError {
    /// After any other error nothing was stored, and the server can go on from the last commit.
    pub fn is_fatal(&self) -> bool {
        use StoreError::{Deposed, Disturbed, Emptied, InDoubt, Lost, Unflushed};
        matches!(
            self,
            Lost { .. } | Disturbed(_) | Unflushed(_) | Deposed | InDoubt(_) | Emptied(_)
        )
    }

    /// Whether the server can wait as a standby, since nothing is lost.
    pub fn allows_standby(&self) -> bool {
        matches!(
            self,
            StoreError::MariaDb(_) | StoreError::Deposed | StoreError::InDoubt(_)
        )
    }

    /// Whether MariaDB refuses the account, its password or the database's name.
    pub fn is_refusal(&self) -> bool {
        let StoreError::MariaDb(mysql::Error::MySqlError(error)) = self else {
            return false;
        };
        [1044, 1045, 1049, 1130, 1142, 1698].contains(&error.code)
    }
}

/// What has happened to the files under a running server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mishap {
    /// The server can still read all of it.
    #[error("{DATABASE} was deleted, moved or replaced")]
    DatabaseGone,
    #[error("{DATABASE} was emptied, cut short or written over")]
    DatabaseOverwritten,
    /// The database can be made whole without this file.
    #[error("{0} was deleted, moved or replaced")]
    OtherFileGone(&'static str),
}

pub(super) fn io_error(path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    let path = path.to_owned();
    |source| StoreError::Io { path, source }
}
