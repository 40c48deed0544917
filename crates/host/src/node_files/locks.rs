//! The lock of a node's one writer, and the locks that keep one job's hooks in order.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use libpower::converge::Lag;
use libpower::protocol::sync::Generation;
use libpower::units::JobId;
use nix::fcntl::{FcntlArg, fcntl};

use super::{FileError, NodeFiles, at, document};

const POLL: Duration = Duration::from_millis(5);
/// The lock's file holds two big-endian numbers.
const GENERATION_AT: u64 = 0;
const LAG_AT: u64 = 8;

/// Held by the node's one writer. What it notes is overwritten in place, which needs no room on the disk.
/// Nor is that flushed, since a power cut makes it void.
#[must_use]
pub struct NodeLock {
    file: File,
}

impl NodeLock {
    fn number_at(&self, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        let read = self.file.read_exact_at(&mut bytes, offset);
        read.map_or(0, |()| u64::from_be_bytes(bytes))
    }

    pub fn newest_generation(&self) -> Generation {
        Generation(self.number_at(GENERATION_AT))
    }

    pub fn note_generation(&self, generation: Generation) -> io::Result<()> {
        self.file
            .write_all_at(&generation.0.to_be_bytes(), GENERATION_AT)
    }

    pub fn lag(&self) -> Lag {
        Lag(self.number_at(LAG_AT))
    }

    pub fn note_lag(&self, lag: Lag) -> io::Result<()> {
        self.file.write_all_at(&lag.0.to_be_bytes(), LAG_AT)
    }

    /// Tells those who wait for the lock that its holder is slow, and not stuck.
    pub fn show_progress(&self) {
        self.file.set_modified(SystemTime::now()).ok();
    }
}

/// Describes to `fcntl` a lock on the byte at `offset` of a file.
pub fn one_byte(offset: libc::off_t, is_shared: bool) -> libc::flock {
    let kind = if is_shared {
        libc::F_RDLCK
    } else {
        libc::F_WRLCK
    };
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: offset,
        l_len: 1,
        l_pid: 0,
    }
}

/// Whoever can open the file can lock it, so only its owner may.
fn open(path: &Path) -> Result<File, FileError> {
    document::open_private(path, File::options().read(true)).map_err(at(path))
}

impl NodeFiles {
    /// Gives up once the lock's holder has shown no progress for `patience`.
    pub fn lock(&self, patience: Duration) -> Result<NodeLock, FileError> {
        let path = self.folder.join("lock");
        let file = open(&path)?;
        let mut progress = None;
        let mut since = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(NodeLock { file }),
                Err(TryLockError::Error(error)) => return Err(at(&path)(error)),
                Err(TryLockError::WouldBlock) => {}
            }
            let modified = file.metadata().and_then(|it| it.modified()).ok();
            if modified != progress {
                progress = modified;
                since = Instant::now();
            }
            if since.elapsed() >= patience {
                return Err(FileError::Busy { path });
            }
            std::thread::sleep(POLL);
        }
    }

    /// Waits for the job's earlier hook, which a slow driver may have kept at work past its deadline.
    /// Each job has one byte of a file, so nothing has to be cleaned up. Closing the file unlocks it.
    pub fn lock_job(&self, job: JobId, is_shared: bool) -> Result<File, FileError> {
        let path = self.folder.join("jobs.lock");
        let file = open(&path)?;
        let byte = one_byte(job.0.into(), is_shared);
        fcntl(&file, FcntlArg::F_OFD_SETLKW(&byte)).map_err(|errno| at(&path)(errno.into()))?;
        Ok(file)
    }
}
