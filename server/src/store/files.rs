//! The database's files: what is there at a start, and whether it stays there.
//!
//! SQLite takes an empty file for a new database, and goes on writing into one that was deleted.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::error::{Mishap, io_error};
use super::{DATABASE, LOCK, LOG, StoreError};

/// Options to read and write a file that, if it is made, only its owner can open.
pub fn private_file() -> OpenOptions {
    File::options().read(true).write(true).mode(0o600).clone()
}

/// Opens a file of the server's own, and creates it if it is missing.
pub fn open_private(state_dir: &Path, path: &Path) -> io::Result<File> {
    host::links::refuse_foreign(path)?;
    std::fs::create_dir_all(state_dir)?;
    private_file().create(true).truncate(false).open(path)
}

/// The start of an SQLite file.
pub struct Header([u8; 32]);

impl Header {
    /// A file that is too short has zeros in it.
    pub fn of(file: &File) -> io::Result<Header> {
        let mut bytes = [0; 32];
        file.read_at(&mut bytes, 0)?;
        Ok(Header(bytes))
    }

    /// The write version is 1 in a backup, and 2 once the database has a write-ahead log.
    pub fn is_of_backup(&self) -> bool {
        self.0[18] == 1
    }

    pub fn file_length(&self) -> u64 {
        let page_size = match u16::from_be_bytes([self.0[16], self.0[17]]) {
            1 => 65_536,
            size => u64::from(size),
        };
        let pages = u32::from_be_bytes([self.0[28], self.0[29], self.0[30], self.0[31]]);
        page_size * u64::from(pages)
    }
}

/// 0 for a file that is missing.
pub fn length_of(path: &Path) -> Result<u64, StoreError> {
    match path.metadata() {
        Ok(metadata) => Ok(metadata.len()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        Err(error) => Err(io_error(path)(error)),
    }
}

pub fn remove(path: &Path) -> Result<(), StoreError> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(io_error(path)(error)),
        _ => Ok(()),
    }
}

struct OpenFile {
    path: PathBuf,
    file: File,
}

impl OpenFile {
    fn new(state_dir: &Path, name: &str) -> Result<OpenFile, StoreError> {
        let path = state_dir.join(name);
        let file = open_private(state_dir, &path).map_err(io_error(&path))?;
        Ok(OpenFile { path, file })
    }

    fn has_lost_its_name(&self) -> io::Result<bool> {
        let own = self.file.metadata()?;
        match self.path.metadata() {
            Ok(named) => Ok((named.dev(), named.ino()) != (own.dev(), own.ino())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(true),
            Err(error) => Err(error),
        }
    }
}

/// They stay open, so that a commit needs no new file descriptor. Closing the database's would also drop
/// SQLite's locks on it.
pub struct OpenFiles {
    database: OpenFile,
    log: OpenFile,
    lock: OpenFile,
    /// The database only ever grows.
    length: u64,
}

impl OpenFiles {
    /// Call once SQLite has opened the database.
    pub fn new(state_dir: &Path) -> Result<OpenFiles, StoreError> {
        Ok(OpenFiles {
            database: OpenFile::new(state_dir, DATABASE)?,
            log: OpenFile::new(state_dir, LOG)?,
            lock: OpenFile::new(state_dir, LOCK)?,
            length: 0,
        })
    }

    pub fn flush_log(&self) -> io::Result<()> {
        self.log.file.sync_data()
    }

    pub fn mishap(&mut self) -> io::Result<Option<Mishap>> {
        let length = self.database.file.metadata()?.len();
        if length < self.length || Header::of(&self.database.file)?.is_of_backup() {
            return Ok(Some(Mishap::DatabaseOverwritten));
        }
        self.length = length;
        if self.database.has_lost_its_name()? {
            return Ok(Some(Mishap::DatabaseGone));
        }
        for (file, name) in [(&self.log, LOG), (&self.lock, LOCK)] {
            if file.has_lost_its_name()? {
                return Ok(Some(Mishap::OtherFileGone(name)));
            }
        }
        Ok(None)
    }
}
