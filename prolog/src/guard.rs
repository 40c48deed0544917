//! Keeps a slow, hung or crashed driver from reaching Slurm, by working in child processes.
//!
//! A thread would not do: NVML can crash, and a process cannot end while a thread is stuck in the driver.

use std::fmt::Display;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::watchdog::{self, Limits};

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
fn fork(work: impl FnOnce(PipeWriter)) -> io::Result<(libc::pid_t, PipeReader)> {
    let (reader, writer) = io::pipe()?;
    // SAFETY: the process has one thread, so the child may go on running ordinary code.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error());
    }
    if child == 0 {
        drop(reader);
        catch_unwind(AssertUnwindSafe(|| work(writer))).ok();
        exit_at_once();
    }
    Ok((child, reader))
}

/// Skips the libraries' exit handlers, which could hang.
fn exit_at_once() -> ! {
    // SAFETY: _exit takes a plain integer.
    unsafe { libc::_exit(0) }
}

/// Waits for `work` for at most `limit`. After that it goes on in the background, so it is late and not lost.
pub fn wait_at_most(limit: Duration, work: impl FnOnce()) -> Result<(), WorkerFailure> {
    let (_, mut output) = fork(|output| {
        // SAFETY: these calls take plain integers. When a hook exits, Slurm kills its process group and
        // waits for its pipes to close, so the child leaves both.
        unsafe {
            libc::setsid();
            libc::dup2(output.as_raw_fd(), libc::STDOUT_FILENO);
            libc::dup2(output.as_raw_fd(), libc::STDERR_FILENO);
        }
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
pub fn supervise(limits: Limits, work: impl FnOnce()) -> Result<(), WorkerFailure> {
    let (worker, mut verdict) = fork(|mut verdict| {
        if let Ok(mut verdict) = verdict.try_clone() {
            watchdog::start(limits, move |_| drop(verdict.write_all(&[HUNG])));
        }
        work();
        verdict.write_all(&[DONE]).ok();
    })?;
    let mut byte = [0];
    let length = read_until(&mut verdict, &mut byte, Instant::now() + LONGEST_WORK);
    if length.is_none() || byte == [HUNG] {
        // SAFETY: `worker` is our own child and has not been waited for, so the id is still its own.
        unsafe { libc::kill(worker, libc::SIGKILL) };
        return Err(WorkerFailure::Hung);
    }
    // SAFETY: a null pointer asks for no status.
    unsafe { libc::waitpid(worker, null_mut(), 0) };
    if byte == [DONE] {
        Ok(())
    } else {
        Err(WorkerFailure::Crashed)
    }
}

/// The cheaper guard, for work that calls no driver: after `limit` the process says `last_words` and exits with 0.
pub fn exit_after(limit: Duration, last_words: impl Display) {
    static LINE: OnceLock<String> = OnceLock::new();
    extern "C" fn give_up(_signal: libc::c_int) {
        let line = LINE.get().map_or("", String::as_str);
        // SAFETY: both calls are allowed in a signal handler, and the length is the line's own.
        unsafe {
            libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
            libc::_exit(0);
        }
    }
    LINE.get_or_init(|| format!("gpupower-hook: {last_words}\n"));
    // SAFETY: zero is valid for both structs, every pointer is valid for its call, and the handler only reads `LINE`, which is set.
    unsafe {
        libc::signal(
            libc::SIGALRM,
            give_up as extern "C" fn(libc::c_int) as libc::sighandler_t,
        );
        // Slurm's daemons may leave it blocked.
        let mut alarm = std::mem::zeroed();
        libc::sigaddset(&mut alarm, libc::SIGALRM);
        libc::sigprocmask(libc::SIG_UNBLOCK, &alarm, null_mut());
        let mut timer: libc::itimerval = std::mem::zeroed();
        timer.it_value.tv_sec = limit.as_secs().try_into().unwrap_or(libc::time_t::MAX);
        // Zero would turn the timer off.
        timer.it_value.tv_usec = limit.subsec_micros().max(1).into();
        libc::setitimer(libc::ITIMER_REAL, &timer, null_mut());
    }
}

/// How many bytes were read, which is zero at the end. `None` if the time is up.
fn read_until(output: &mut PipeReader, buffer: &mut [u8], deadline: Instant) -> Option<usize> {
    loop {
        let left = deadline.checked_duration_since(Instant::now())?;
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
    unsafe {
        let is_child = libc::fork() == 0;
        if is_child {
            libc::setsid();
        }
        is_child
    }
}
