//! `gpupower backup`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use api::calls::{ReadBackup, StartBackup};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use serde_json::json;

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
    let failed = |error: io::Error| {
        Failure::Refused(match error.kind() {
            io::ErrorKind::AlreadyExists => {
                format!("{name} exists, and a backup replaces nothing; name a new file")
            }
            _ => format!("cannot write {name}: {error}"),
        })
    };
    if file.symlink_metadata().is_ok() {
        return Err(failed(io::ErrorKind::AlreadyExists.into()));
    }
    host::links::refuse_foreign(&file).map_err(failed)?;
    let folder = file
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    // It has mode 0600, and gets its name only once it is whole.
    let mut partial = tempfile::Builder::new()
        .prefix(".gpupower-backup-")
        .tempfile_in(folder)
        .map_err(failed)?;

    let id = source.call(&StartBackup {})?;
    let mut offset = 0;
    loop {
        let Some(piece) = source.call(&ReadBackup { id, offset })? else {
            continue;
        };
        let bytes = BASE64_STANDARD
            .decode(piece.base64)
            .map_err(|error| Failure::Refused(format!("cannot understand gpupowerd: {error}")))?;
        partial.write_all(&bytes).map_err(failed)?;
        offset += bytes.len() as u64;
        if piece.is_last {
            break;
        }
    }
    partial.as_file().sync_all().map_err(failed)?;
    partial
        .persist_noclobber(&file)
        .map_err(|error| failed(error.error))?;
    // A folder that can be written and not read cannot be flushed.
    if let Ok(folder) = std::fs::File::open(folder) {
        folder.sync_all().map_err(failed)?;
    }
    Ok(Outcome::new(
        &json!({"file": file.to_string_lossy(), "bytes": offset}),
        format!("Wrote {name} ({:.1} MB)", offset as f64 / 1e6),
    ))
}
