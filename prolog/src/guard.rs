//! Keeps a slow, hung or crashed driver from reaching Slurm, by working in child processes.
//!
//! A thread would not do: NVML can crash, and a process cannot end while a thread is stuck in the driver.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult, Pid};

use crate::watchdog::{self, TimeLimits};

/// Ends a worker that is stuck outside the driver, where the watchdog does not look.
const LONGEST_WORK: Duration = Duration::from_secs(600);
const DONE: u8 = b'D';
const HUNG: u8 = b'H';

#[derive(Debug, thiserror::Error)]
pub enum WorkerFailure {
    #[error("did not answer in time")]
    Hung,
    #[error("crashed")]
    Crashed,
    #[error("could not be started: {0}")]
    Unstarted(#[from] io::Error),
}

/// Runs `work` in a child, which gets the writing end of a pipe. Call it only while the process has one thread.
fn fork(work: impl FnOnce(PipeWriter)) -> io::Result<(Pid, PipeReader)> {
    let (reader, writer) = io::pipe()?;
    // SAFETY: the process has one thread, so the child may go on running ordinary code.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
        return Ok((child, reader));
    }
    drop(reader);
    catch_unwind(AssertUnwindSafe(|| work(writer))).ok();
    // SAFETY: _exit takes a plain integer. It skips the libraries' exit handlers, which could hang.
    unsafe { libc::_exit(0) }
}

/// Waits for `work` for at most `limit`. After that it goes on in the background, so it is late and not lost.
pub fn wait_at_most(limit: Duration, work: impl FnOnce()) -> Result<(), WorkerFailure> {
    let (_, mut output) = fork(|output| {
        // When a hook exits, Slurm kills its process group and waits for its pipes to close, so the child leaves both.
        unistd::setsid().ok();
        unistd::dup2_stdout(&output).ok();
        unistd::dup2_stderr(&output).ok();
        work();
    })?;
    let deadline = Instant::now() + limit;
    let mut buffer = [0; 4096];
    loop {
        match read_until(&mut output, &mut buffer, deadline) {
            None => return Err(WorkerFailure::Hung),
            Some(0) => return Ok(()),
            Some(length) => drop(io::stderr().write_all(&buffer[..length])),
        }
    }
}

/// Runs work that calls the driver, for as long as each call keeps its limit.
pub fn supervise(limits: TimeLimits, work: impl FnOnce()) -> Result<(), WorkerFailure> {
    let (worker, mut outcome) = fork(|mut outcome| {
        if let Ok(mut outcome) = outcome.try_clone() {
            watchdog::start(limits, move |_| drop(outcome.write_all(&[HUNG])));
        }
        work();
        outcome.write_all(&[DONE]).ok();
    })?;
    let mut byte = [0];
    let length = read_until(&mut outcome, &mut byte, Instant::now() + LONGEST_WORK);
    if length.is_none() || byte == [HUNG] {
        kill(worker, Signal::SIGKILL).ok();
        return Err(WorkerFailure::Hung);
    }
    waitpid(worker, None).ok();
    if byte == [DONE] {
        Ok(())
    } else {
        Err(WorkerFailure::Crashed)
    }
}

/// The guard for work that calls no driver: after `limit` the process prints `message` and exits with 0.
pub fn exit_after(limit: Duration, message: String) {
    let timer = std::thread::Builder::new().spawn(move || {
        std::thread::sleep(limit);
        // It is not logged, because the work may be stuck in syslog.
        writeln!(io::stderr(), "gpupower-hook: {message}").ok();
        std::process::exit(0);
    });
    // Without it the work still goes on, and each of its calls has a limit of its own.
    timer.ok();
}

/// How many bytes were read, which is zero at the end. `None` if the time is up.
fn read_until(output: &mut PipeReader, buffer: &mut [u8], deadline: Instant) -> Option<usize> {
    loop {
        let left = deadline.checked_duration_since(Instant::now())?;
        // The timeout is in whole milliseconds, and must not be rounded down to zero.
        let timeout = PollTimeout::try_from(left.as_millis() + 1).unwrap_or(PollTimeout::MAX);
        let readable = PollFd::new(output.as_fd(), PollFlags::POLLIN);
        if poll(&mut [readable], timeout) != Ok(1) {
            continue;
        }
        match output.read(buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            length => return length.ok(),
        }
    }
}

/// Forks into a session of its own, so that Slurm does not count the process among a step's.
/// False in the parent, which should exit. Call it only while the process has one thread.
pub fn leave_parent() -> bool {
    // SAFETY: the process has one thread. A failed fork leaves only the parent.
    let is_child = unsafe { unistd::fork() }.is_ok_and(|side| side.is_child());
    if is_child {
        unistd::setsid().ok();
    }
    is_child
}
