//! Runs a hook's work in a child process, so that neither a hang nor a crash reaches Slurm.
//!
//! A thread would not do: NVML can crash, and a process cannot end while a thread is stuck in the driver.

use std::fmt::Display;
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::entry::PANICKED;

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

/// A heap of its own would cost the thread that looks up the server's name more than its work does.
pub fn use_one_heap() {
    // SAFETY: mallopt takes plain integers.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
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
