//! Notices a database that was put back from a copy, and so does not know every limit that was granted.
//!
//! The lock file and the database both count the commits that were flushed. A copy lags behind the file,
//! and a copy of the whole folder has another lock file than the one that it remembers.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

/// The number of flushed commits, and the identity of the lock file that counted them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CommitCount {
    inode: u64,
    created_s: Option<u64>,
    commits: u64,
}

pub struct RestoreDetector {
    lock: File,
    count: CommitCount,
}

impl RestoreDetector {
    pub fn new(lock: File) -> io::Result<RestoreDetector> {
        let metadata = lock.metadata()?;
        let created = metadata.created().ok();
        let created = created.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        let mut bytes = [0; 8];
        // A new lock file is empty, and has counted no commit.
        let commits = lock
            .read_exact_at(&mut bytes, 0)
            .map_or(0, |()| u64::from_be_bytes(bytes));
        let count = CommitCount {
            inode: metadata.ino(),
            created_s: created.map(|time| time.as_secs()),
            commits,
        };
        Ok(RestoreDetector { lock, count })
    }

    /// Whether there has been a database beside this lock file.
    pub fn has_counted(&self) -> bool {
        self.count.commits > 0
    }

    /// Whether a database that holds this count is a copy.
    pub fn is_restored(&self, stored: Option<CommitCount>) -> bool {
        let Some(stored) = stored else {
            return self.has_counted();
        };
        stored.commits < self.count.commits
            || stored.inode != self.count.inode
            || stored.created_s != self.count.created_s
    }

    /// The count for the database to store with the next flushed commit.
    pub fn next(&self, stored: Option<CommitCount>) -> CommitCount {
        let stored = stored.map_or(0, |stored| stored.commits);
        CommitCount {
            commits: self.count.commits.max(stored) + 1,
            ..self.count
        }
    }

    /// Call once that commit is stored.
    pub fn record(&mut self, count: CommitCount) -> io::Result<()> {
        self.count = count;
        self.lock.write_all_at(&count.commits.to_be_bytes(), 0)
    }
}
