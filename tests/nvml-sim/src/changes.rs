//! Counts the writes to a node's state, in shared memory. While the count stands still, a process
//! needs no system call to know that what it has read is current.

use std::fs::OpenOptions;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

pub const SIZE: usize = size_of::<AtomicU64>();

pub struct Changes(AtomicPtr<AtomicU64>);

impl Changes {
    /// The file must have `SIZE` bytes.
    pub fn open(path: &Path) -> io::Result<Changes> {
        let file = OpenOptions::new().read(true).write(true).open(path)?;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: this makes a new mapping of an open file.
        let count = unsafe {
            libc::mmap(
                null_mut(),
                SIZE,
                access,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                0,
            )
        };
        if count == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Changes(AtomicPtr::new(count.cast())))
    }

    fn shared(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned and lives as long as `self`, and every process treats it as an atomic.
        unsafe { &*self.0.load(Ordering::Relaxed) }
    }

    pub fn count(&self) -> u64 {
        self.shared().load(Ordering::SeqCst)
    }

    /// Call it under the node's lock and before the write, so that no kill can hide one.
    pub fn announce(&self) {
        self.shared().fetch_add(1, Ordering::SeqCst);
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        unsafe { libc::munmap(self.0.get_mut().cast(), SIZE) };
    }
}
