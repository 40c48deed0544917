//! `gpupower backup`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use api::calls::{ReadBackup, StartBackup};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::display::printable;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(Args)]
pub struct BackupArgs {
    /// A file that does not exist yet. Only its owner can read it
    file: PathBuf,
}

pub fn run(source: &Source, BackupArgs { file }: BackupArgs) -> Result<Outcome, Failure> {
    let name = printable(&file.to_string_lossy());
    match save(source, &file) {
        Ok(bytes) => Ok(Outcome::new(
            &json!({"file": file.to_string_lossy(), "bytes": bytes}),
            format!("Wrote {name} ({:.1} MB)", bytes as f64 / 1e6),
        )),
        Err(BackupError::Server(failure)) => Err(failure),
        Err(BackupError::File(error)) => Err(Failure::Refused(match error.kind() {
            io::ErrorKind::AlreadyExists => {
                format!("{name} exists, and a backup replaces nothing; name a new file")
            }
            _ => format!("cannot write {name}: {error}"),
        })),
    }
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
enum BackupError {
    Server(#[from] Failure),
    File(#[from] io::Error),
}

/// Returns the number of bytes.
fn save(source: &Source, file: &Path) -> Result<u64, BackupError> {
    if file.symlink_metadata().is_ok() {
        return Err(BackupError::File(io::ErrorKind::AlreadyExists.into()));
    }
    host::links::refuse_foreign(file)?;
    let folder = file
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    // It has mode 0600, and gets its name only once it is whole.
    let mut partial = NamedTempFile::with_prefix_in(".gpupower-backup-", folder)?;

    let id = source.call(&StartBackup {})?;
    let mut offset = 0;
    loop {
        let Some(piece) = source.call(&ReadBackup { id, offset })? else {
            continue;
        };
        let bytes = BASE64_STANDARD
            .decode(piece.base64)
            .map_err(|error| Failure::Refused(format!("cannot understand gpupowerd: {error}")))?;
        partial.write_all(&bytes)?;
        offset += bytes.len() as u64;
        if piece.is_last {
            break;
        }
    }
    partial.as_file().sync_all()?;
    partial.persist_noclobber(file).map_err(io::Error::from)?;
    // A folder that can be written and not read cannot be flushed.
    if let Ok(folder) = std::fs::File::open(folder) {
        folder.sync_all()?;
    }
    Ok(offset)
}
