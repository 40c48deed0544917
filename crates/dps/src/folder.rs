//! `gpupower/` in Slurm's StateSaveLocation, the one place that the controller hooks are sure to own.
//!
//! It holds DPS's tokens and a lock file. Neither is needed: without them, each hook logs in and locks nothing.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use host::system::effective_uid;
use libpower::units::JobId;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

const TOKENS: &str = "dps-tokens.json";
const LOCKS: &str = "dps.lock";
const LOCK_POLL: Duration = Duration::from_millis(5);

#[derive(Clone, Debug)]
pub struct StateFolder {
    path: Option<PathBuf>,
    /// Whether this process is SlurmUser's. The hooks could not open a file that root had made.
    is_own: bool,
}

/// What a lock is for. Each is one byte of the lock file.
#[derive(Clone, Copy)]
pub enum LockSubject {
    Sweep,
    NextSweep,
    Login,
    GroupOf(JobId),
}

/// Held until it is dropped.
#[must_use]
pub struct Lock {
    _file: Option<File>,
}

impl StateFolder {
    pub(super) fn new(state_save_location: Option<&str>, slurm_uid: u32) -> StateFolder {
        StateFolder {
            path: state_save_location.map(|folder| Path::new(folder).join("gpupower")),
            is_own: effective_uid() == slurm_uid,
        }
    }

    fn own_path(&self) -> Option<&Path> {
        if self.is_own {
            self.path.as_deref()
        } else {
            None
        }
    }

    fn open(&self, name: &str) -> io::Result<File> {
        let folder = self.path.as_ref().ok_or(ErrorKind::NotFound)?;
        if self.is_own && !folder.exists() {
            // Another hook may be first.
            DirBuilder::new().mode(0o700).create(folder).ok();
        }
        File::options()
            .write(true)
            .create(self.is_own)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(folder.join(name))
    }

    pub fn tokens(&self) -> Option<Vec<u8>> {
        fs::read(self.own_path()?.join(TOKENS)).ok()
    }

    pub fn keep_tokens(&self, bytes: &[u8]) -> io::Result<()> {
        let Some(folder) = self.own_path() else {
            return Ok(());
        };
        let draft = format!("{TOKENS}.{}", std::process::id());
        let mut file = self.open(&draft)?;
        file.set_len(0)?;
        file.write_all(bytes)?;
        fs::rename(folder.join(draft), folder.join(TOKENS))
    }

    /// `None` if another process still has it at `deadline`.
    pub fn lock(&self, subject: LockSubject, deadline: Instant) -> Option<Lock> {
        let Ok(file) = self.open(LOCKS) else {
            return Some(Lock { _file: None });
        };
        let offset = match subject {
            LockSubject::Sweep => 0,
            LockSubject::NextSweep => 1,
            LockSubject::Login => 2,
            LockSubject::GroupOf(job) => 3 + libc::off_t::from(job.0),
        };
        let byte = host::node_files::one_byte(offset, false);
        // Any other error means that the file system has no locks.
        while let Err(Errno::EAGAIN | Errno::EACCES) = fcntl(&file, FcntlArg::F_OFD_SETLK(&byte)) {
            if Instant::now() >= deadline {
                return None;
            }
            std::thread::sleep(LOCK_POLL);
        }
        Some(Lock { _file: Some(file) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_subject_admits_one_holder() {
        let place = tempfile::tempdir().unwrap();
        let folder = StateFolder::new(place.path().to_str(), effective_uid());
        let lock = |job| folder.lock(LockSubject::GroupOf(JobId(job)), Instant::now());
        let held = lock(7);
        assert!(held.is_some() && lock(7).is_none() && lock(8).is_some());
    }

    #[test]
    fn only_slurm_s_user_makes_files() {
        let place = tempfile::tempdir().unwrap();
        let folder = StateFolder::new(place.path().to_str(), effective_uid() + 1);
        folder.keep_tokens(b"{}").unwrap();
        assert!(folder.lock(LockSubject::Sweep, Instant::now()).is_some());
        assert_eq!(fs::read_dir(&place).unwrap().count(), 0);
    }
}
