//! Runs a hook's work in a child process, so that neither a hang nor a crash reaches Slurm.
//!
//! A thread would not do: NVML can crash, and a process cannot end while a thread is stuck in the driver.

use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

const PANICKED: u8 = 101;

#[derive(Debug, thiserror::Error)]
pub enum Mishap {
    #[error("did not answer within {} s", .0.as_secs_f32())]
    Hung(Duration),
    #[error("crashed")]
    Crashed,
    #[error("could not be started: {0}")]
    Unstarted(#[from] io::Error),
}

/// Gives the status that `work` returns. Call it only while the process has one thread.
pub fn run_within(limit: Duration, work: impl FnOnce() -> u8) -> Result<u8, Mishap> {
    let (mut output, child_output) = io::pipe()?;
    // SAFETY: the process has one thread, so the child may go on running ordinary code.
    // An inherited SIG_IGN would make the child's status unreadable.
    let child = unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::fork()
    };
    if child < 0 {
        return Err(io::Error::last_os_error().into());
    }
    if child == 0 {
        // SAFETY: these calls take plain integers. Slurm waits for its own pipes to close, so the child lets go of them.
        unsafe {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            libc::dup2(child_output.as_raw_fd(), libc::STDOUT_FILENO);
            libc::dup2(child_output.as_raw_fd(), libc::STDERR_FILENO);
        }
        let status = catch_unwind(AssertUnwindSafe(work)).unwrap_or(PANICKED);
        // SAFETY: _exit takes a plain integer, and skips libraries' exit handlers, which could hang.
        unsafe { libc::_exit(status.into()) };
    }
    drop(child_output);

    if !relay_until_closed(&mut output, Instant::now() + limit) {
        // SAFETY: `child` is our own child and has not been waited for, so the id is still its own.
        unsafe { libc::kill(child, libc::SIGKILL) };
        return Err(Mishap::Hung(limit));
    }
    let mut status = 0;
    // SAFETY: `status` is valid for the call.
    let waited = unsafe { libc::waitpid(child, &mut status, 0) };
    let code =
        (waited == child && libc::WIFEXITED(status)).then(|| libc::WEXITSTATUS(status) as u8);
    code.filter(|code| *code != PANICKED).ok_or(Mishap::Crashed)
}

/// The cheaper guard, for work that calls no driver. The caller must exit afterwards, which ends a thread that hangs.
pub fn run_in_thread(
    limit: Duration,
    work: impl FnOnce() -> u8 + Send + 'static,
) -> Result<u8, Mishap> {
    let (sender, receiver) = mpsc::channel();
    std::thread::Builder::new().spawn(move || sender.send(work()))?;
    receiver.recv_timeout(limit).map_err(|error| match error {
        RecvTimeoutError::Timeout => Mishap::Hung(limit),
        RecvTimeoutError::Disconnected => Mishap::Crashed,
    })
}

/// Copies the child's output to standard error. Returns whether the child closed it in time.
fn relay_until_closed(output: &mut PipeReader, deadline: Instant) -> bool {
    let mut buffer = [0; 4096];
    loop {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else {
            return false;
        };
        let mut watched = libc::pollfd {
            fd: output.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: `watched` is one valid pollfd.
        if unsafe {
            libc::poll(
                &mut watched,
                1,
                i32::try_from(left.as_millis() + 1).unwrap_or(i32::MAX),
            )
        } <= 0
        {
            continue;
        }
        match output.read(&mut buffer) {
            Ok(0) => return true,
            Ok(length) => drop(io::stderr().write_all(&buffer[..length])),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(_) => return false,
        }
    }
}

/// Forks into a session of its own, so that Slurm does not count the process among a step's.
/// False in the parent, which should exit. Call it only while the process has one thread.
pub fn leave_parent() -> bool {
    // SAFETY: the process has one thread. A failed fork leaves only the parent.
    unsafe {
        let is_child = libc::fork() == 0;
        if is_child {
            libc::setsid();
        }
        is_child
    }
}
