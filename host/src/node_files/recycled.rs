//! A document that every hook writes. It takes turns with its draft, because making and deleting
//! a file costs several times what writing one does.
//!
//! A reader may still have open what has since become the draft, so both sides lock the file
//! itself. Only the owner can open it, and so nobody else can hold those locks.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::document::{self, Durability};
use super::{FileError, at};

/// A reader loses a race only to two writes, between two of its own system calls.
const MOST_TRIES: usize = 100;

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, FileError> {
    for _ in 0..MOST_TRIES {
        if let Some(bytes) = File::open(path).and_then(read_unless_busy).transpose() {
            return document::parse(path, bytes);
        }
    }
    Err(FileError::Busy {
        path: path.to_owned(),
    })
}

fn read_unless_busy(mut file: File) -> io::Result<Option<Vec<u8>>> {
    match file.try_lock_shared() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Ok(None),
        Err(TryLockError::Error(error)) => return Err(error),
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

/// For the node's one writer. A power cut can bring back any version since the last on `Disk`.
pub fn write<T: Serialize>(
    path: &Path,
    content: &T,
    durability: Durability,
) -> Result<(), FileError> {
    let draft = document::draft_of(path);
    let replace = || {
        let bytes = document::render(content)?;
        let mut file = document::open_draft(&draft)?;
        if file.try_lock().is_err() {
            fs::remove_file(&draft)?;
            file = document::open_draft(&draft)?;
        }
        file.write_all_at(&bytes, 0)?;
        file.set_len(bytes.len() as u64)?;
        if durability == Durability::Disk {
            file.sync_data()?;
        }
        // Or a reader would find the current version locked.
        drop(file);
        if durability == Durability::Cache && document::exchange(&draft, path) {
            return Ok(());
        }
        fs::rename(&draft, path)
    };
    replace().map_err(at(path))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn put(path: &Path, text: &str) {
        write(path, &text, Durability::Cache).unwrap();
    }

    #[test]
    fn two_files_take_turns() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.json");
        assert_eq!(read::<String>(&path).unwrap(), None);
        let turns = ["a long text", "longer than that", "short", ""].map(|text| {
            put(&path, text);
            assert_eq!(read::<String>(&path).unwrap().unwrap(), text);
            // An open file keeps its number from being given out again.
            File::open(&path).unwrap()
        });
        let [a, b, c, d] = turns.each_ref().map(|file| file.metadata().unwrap().ino());
        assert_eq!((a, b), (c, d));
    }

    #[test]
    fn a_slow_reader_neither_sees_a_change_nor_stops_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.json");
        put(&path, "first");
        let slow = File::open(&path).unwrap();
        slow.lock_shared().unwrap();
        for text in ["second", "third", "fourth"] {
            put(&path, text);
        }
        assert!(io::read_to_string(slow).unwrap().contains("first"));
        assert_eq!(read::<String>(&path).unwrap().unwrap(), "fourth");
    }

    #[test]
    fn a_file_that_is_being_written_is_not_read() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.json");
        put(&path, "first");
        let late = File::open(&path).unwrap();
        put(&path, "second");
        let draft = File::open(document::draft_of(&path)).unwrap();
        draft.lock().unwrap();
        assert_eq!(read_unless_busy(late).unwrap(), None);
    }

    #[test]
    fn a_flushed_version_leaves_no_older_one_behind() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.json");
        put(&path, "first");
        put(&path, "second");
        write(&path, &"kept", Durability::Disk).unwrap();
        assert_eq!(document::list(folder.path()).unwrap(), [path]);
    }
}
