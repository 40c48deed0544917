//! Versioned JSON files that are replaced whole.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{FileError, at};

pub const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    /// Survives a killed process. Enough for what a power cut makes void anyway.
    Cache,
    Disk,
}

#[derive(Clone, Copy)]
pub enum Readers {
    Owner,
    Also(u32),
    All,
}

pub fn is_document(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending == "json")
}

/// Turns the error for a file that does not exist into `None`.
pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// A missing file is `None`.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, FileError> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let Some(bytes) = unless_missing(fs::read(path)).map_err(at(path))? else {
        return Ok(None);
    };
    let path = path.to_owned();
    match serde_json::from_slice::<Versioned<T>>(&bytes) {
        Ok(document) if document.version <= FORMAT_VERSION => Ok(Some(document.content)),
        Ok(Versioned { version, .. }) => Err(FileError::TooNew { path, version }),
        Err(source) => match serde_json::from_slice(&bytes) {
            Ok(Header { version }) if version > FORMAT_VERSION => {
                Err(FileError::TooNew { path, version })
            }
            _ => Err(FileError::Damaged { path, source }),
        },
    }
}

pub fn write<T: Serialize>(
    path: &Path,
    content: &T,
    durability: Durability,
    readers: Readers,
) -> Result<(), FileError> {
    let version = FORMAT_VERSION;
    let bytes = serde_json::to_vec(&Versioned { version, content }).map_err(io::Error::from);
    let written = bytes.and_then(|bytes| replace(path, &bytes, durability, readers));
    written.map_err(at(path))
}

fn replace(path: &Path, bytes: &[u8], durability: Durability, readers: Readers) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = open_private(&draft, File::options().truncate(true))?;
    file.write_all(bytes)?;
    match readers {
        Readers::Owner => {}
        Readers::Also(uid) => let_read(&file, uid),
        Readers::All => file.set_permissions(Permissions::from_mode(0o644))?,
    }
    if durability == Durability::Disk {
        file.sync_data()?;
    }
    fs::rename(&draft, path)
}

/// Opens a file for writing, and follows no link. A new one is for its owner alone.
pub fn open_private(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    options.write(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW);
    in_new_folder_if_needed(path, || options.open(path))
}

/// Adds one user to a file's POSIX access list. On a file system without such lists, only root reads the file.
fn let_read(file: &File, uid: u32) {
    const NOBODY: u32 = u32::MAX;
    // Tag, permissions and id of: the owner, the reader, the group, the mask, others.
    let entries: [(u16, u16, u32); 5] = [
        (0x01, 6, NOBODY),
        (0x02, 4, uid),
        (0x04, 0, NOBODY),
        (0x10, 4, NOBODY),
        (0x20, 0, NOBODY),
    ];
    let mut list = 2u32.to_le_bytes().to_vec();
    for (tag, permissions, id) in entries {
        list.extend(tag.to_le_bytes());
        list.extend(permissions.to_le_bytes());
        list.extend(id.to_le_bytes());
    }
    let (descriptor, name) = (file.as_raw_fd(), c"system.posix_acl_access".as_ptr());
    // SAFETY: the descriptor is open, the name is a C string, and the length is the list's own.
    unsafe { libc::fsetxattr(descriptor, name, list.as_ptr().cast(), list.len(), 0) };
}

pub fn in_new_folder_if_needed<T>(
    path: &Path,
    create: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    match (create(), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
            let missing = Vec::from_iter(folder.ancestors().take_while(|above| !above.exists()));
            fs::create_dir_all(folder)?;
            // Whatever the daemon's umask, users must reach their own jobs' files.
            for folder in missing.into_iter().filter(|folder| folder.exists()) {
                fs::set_permissions(folder, Permissions::from_mode(0o755))?;
            }
            create()
        }
        (result, _) => result,
    }
}

pub fn list(folder: &Path) -> Result<Vec<PathBuf>, FileError> {
    let entries = unless_missing(fs::read_dir(folder)).map_err(at(folder))?;
    let paths = entries.into_iter().flatten().map(|entry| Ok(entry?.path()));
    paths.collect::<io::Result<_>>().map_err(at(folder))
}

pub fn remove(path: &Path) -> Result<(), FileError> {
    unless_missing(fs::remove_file(path)).map_err(at(path))?;
    Ok(())
}
