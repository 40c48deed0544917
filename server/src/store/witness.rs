//! Notices a database that was put back from a copy, and so does not know every limit that was granted.
//!
//! The lock file and the database both count the vital commits. A copy lags behind the file,
//! and a copy of the whole folder has another lock file than the one that it remembers.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    inode: u64,
    created_s: Option<u64>,
    commits: u64,
}

pub struct Witness {
    lock: File,
    mark: Mark,
}

impl Witness {
    pub fn new(lock: File) -> io::Result<Witness> {
        let metadata = lock.metadata()?;
        let created = metadata
            .created()
            .ok()
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let mut count = [0; 8];
        // A new file has seen none.
        let commits = lock
            .read_exact_at(&mut count, 0)
            .map_or(0, |()| u64::from_be_bytes(count));
        Ok(Witness {
            mark: Mark {
                inode: metadata.ino(),
                created_s: created.map(|time| time.as_secs()),
                commits,
            },
            lock,
        })
    }

    pub fn is_ahead_of(&self, stored: Option<Mark>) -> bool {
        stored.map_or(self.mark.commits > 0, |stored| {
            Mark {
                commits: self.mark.commits.max(stored.commits),
                ..self.mark
            } != stored
        })
    }

    /// The mark for the database to store with the next vital commit.
    pub fn next(&self, stored: Option<Mark>) -> Mark {
        Mark {
            commits: self
                .mark
                .commits
                .max(stored.map_or(0, |stored| stored.commits))
                + 1,
            ..self.mark
        }
    }

    /// Call once that commit is stored.
    pub fn saw(&mut self, mark: Mark) -> io::Result<()> {
        self.mark = mark;
        self.lock.write_all_at(&mark.commits.to_be_bytes(), 0)
    }
}
