//! Versioned JSON files that are replaced whole.

use std::ffi::CString;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{FileError, at};

pub const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Document<T> {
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
    path.extension()
        .is_some_and(|extension| extension == "json")
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, FileError> {
    parse(path, fs::read(path))
}

/// Takes what came of reading `path`. A missing file is `None`.
pub(super) fn parse<T: DeserializeOwned>(
    path: &Path,
    bytes: io::Result<Vec<u8>>,
) -> Result<Option<T>, FileError> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let bytes = match bytes {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.map_err(at(path))?,
    };
    let too_new = |version| FileError::TooNew {
        path: path.to_owned(),
        version,
    };
    match serde_json::from_slice::<Document<T>>(&bytes) {
        Ok(document) if document.version <= FORMAT_VERSION => Ok(Some(document.content)),
        Ok(document) => Err(too_new(document.version)),
        Err(source) => match serde_json::from_slice(&bytes) {
            Ok(Header { version }) if version > FORMAT_VERSION => Err(too_new(version)),
            _ => Err(FileError::Damaged {
                path: path.to_owned(),
                source,
            }),
        },
    }
}

pub(super) fn render<T: Serialize>(content: &T) -> io::Result<Vec<u8>> {
    let version = FORMAT_VERSION;
    Ok(serde_json::to_vec(&Document { version, content })?)
}

pub(super) fn draft_of(path: &Path) -> PathBuf {
    path.with_extension("new")
}

fn draft_options() -> OpenOptions {
    let mut options = File::options();
    options
        .write(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW);
    options
}

/// Keeps what the draft holds.
pub(super) fn open_draft(draft: &Path) -> io::Result<File> {
    draft_options().open(draft)
}

pub fn write<T: Serialize>(
    path: &Path,
    content: &T,
    durability: Durability,
    readers: Readers,
) -> Result<(), FileError> {
    let draft = draft_of(path);
    let replace = || {
        let bytes = render(content)?;
        let create = || draft_options().truncate(true).open(&draft);
        let mut file = in_new_folder_if_needed(&draft, create)?;
        file.write_all(&bytes)?;
        match readers {
            Readers::Owner => {}
            Readers::Also(uid) => let_read(&file, uid),
            Readers::All => file.set_permissions(Permissions::from_mode(0o644))?,
        }
        if durability == Durability::Disk {
            file.sync_data()?;
        }
        if durability == Durability::Cache && exchange(&draft, path) {
            fs::remove_file(&draft)
        } else {
            fs::rename(&draft, path)
        }
    };
    replace().map_err(at(path))
}

/// Swaps two files in one step, where both exist and the file system can. A rename over a file makes ext4 write
/// the new one out at once, which took a quarter of a hook's time.
pub(super) fn exchange(a: &Path, b: &Path) -> bool {
    let [Ok(a), Ok(b)] = [a, b].map(|path| CString::new(path.as_os_str().as_bytes())) else {
        return false;
    };
    // SAFETY: both paths are C strings that outlive the call.
    unsafe {
        libc::renameat2(
            libc::AT_FDCWD,
            a.as_ptr(),
            libc::AT_FDCWD,
            b.as_ptr(),
            libc::RENAME_EXCHANGE,
        ) == 0
    }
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
        list.extend(
            tag.to_le_bytes()
                .into_iter()
                .chain(permissions.to_le_bytes())
                .chain(id.to_le_bytes()),
        );
    }
    // SAFETY: the descriptor is open, the name is a C string, and the length is the list's own.
    unsafe {
        libc::fsetxattr(
            file.as_raw_fd(),
            c"system.posix_acl_access".as_ptr(),
            list.as_ptr().cast(),
            list.len(),
            0,
        )
    };
}

pub fn in_new_folder_if_needed<T>(
    path: &Path,
    create: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    match (create(), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
            let missing: Vec<&Path> = folder
                .ancestors()
                .take_while(|folder| !folder.exists())
                .collect();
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
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries
            .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
            .map_err(at(folder)),
    }
}

pub fn remove(path: &Path) -> Result<(), FileError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.map_err(at(path)),
    }
}
