//! Both ends of the socket over which hooks hand their tasks to the agent.
//!
//! The hook sends its task as one line of JSON. The agent answers with single bytes: a pulse a few times
//! a second while it works, and then a verdict.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use host::node_files::{AGENT_SOCKET, NodeFiles};

use crate::log;
use crate::task::Task;
use crate::watchdog::Limits;

pub const PULSE_INTERVAL: Duration = Duration::from_millis(250);
const PULSE: u8 = b'.';
const DONE: u8 = b'D';
const HUNG: u8 = b'H';
/// An agent that has no pulse for this long is stopped or stuck.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);

pub enum Verdict {
    Done,
    /// The agent is stuck in NVML, so the hook would be too.
    Hung,
    NoAgent,
}

/// A socket's path may have only 107 bytes, so it is reached through its open folder.
fn at_socket<T>(files: &NodeFiles, open: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(files.folder())?;
    open(&format!(
        "/proc/self/fd/{}/{AGENT_SOCKET}",
        folder.as_raw_fd()
    ))
}

/// Waits for as long as the agent is at work. Every task is safe to repeat, so after any failure the hook does it itself.
pub fn hand_over(files: &NodeFiles, task: &Task) -> Verdict {
    let Ok(stream) = at_socket(files, |path| UnixStream::connect(path)) else {
        return Verdict::NoAgent;
    };
    converse(stream, task).unwrap_or_else(|error| {
        log::problem(format_args!(
            "job {}: the agent did not finish: {error}",
            task.job
        ));
        Verdict::NoAgent
    })
}

fn converse(mut stream: UnixStream, task: &Task) -> io::Result<Verdict> {
    stream.set_write_timeout(Some(LONGEST_SILENCE))?;
    stream.set_read_timeout(Some(LONGEST_SILENCE))?;
    let mut line = serde_json::to_vec(task)?;
    line.push(b'\n');
    stream.write_all(&line)?;
    let mut byte = [PULSE];
    while byte == [PULSE] {
        stream.read_exact(&mut byte)?;
    }
    Ok(if byte == [DONE] {
        Verdict::Done
    } else {
        Verdict::Hung
    })
}

/// Call it before any thread is started, because it changes the umask for a moment.
pub fn listen(files: &NodeFiles) -> io::Result<UnixListener> {
    at_socket(files, |path| {
        if UnixStream::connect(path).is_ok() {
            return Err(io::Error::new(
                ErrorKind::AddrInUse,
                "another agent is running for this node",
            ));
        }
        // An agent that was killed has left its socket behind.
        fs::remove_file(path).ok();
        // SAFETY: umask takes a plain integer. Only the socket's owner may connect to it.
        let old = unsafe { libc::umask(0o177) };
        let listener = UnixListener::bind(path);
        // SAFETY: as above.
        unsafe { libc::umask(old) };
        listener
    })
}

/// Tells a task's hook that it is done.
pub struct Receipt(mpsc::Sender<()>);

impl Receipt {
    pub fn send(self) {
        // The hook may have gone.
        self.0.send(()).ok();
    }
}

/// Takes tasks on threads of its own. Hooks are told of a call to NVML that passes `limits`.
pub fn serve(
    listener: UnixListener,
    limits: Limits,
    submit: impl Fn(Task, Receipt) + Clone + Send + 'static,
) {
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let submit = submit.clone();
            let started = stream.and_then(|stream| {
                std::thread::Builder::new().spawn(move || answer(stream, limits, submit))
            });
            if let Err(error) = started {
                log::problem(format_args!("cannot take a hook's task: {error}"));
                std::thread::sleep(PULSE_INTERVAL);
            }
        }
    });
}

fn answer(
    mut stream: UnixStream,
    limits: Limits,
    submit: impl Fn(Task, Receipt),
) -> io::Result<()> {
    stream.set_read_timeout(Some(LONGEST_SILENCE))?;
    let mut line = String::new();
    BufReader::new(&stream).read_line(&mut line)?;
    let task = serde_json::from_str(&line)?;
    // This fails if the hook has given up on a stopped agent, and has done the task itself.
    stream.write_all(&[PULSE])?;
    let (receipt, done) = mpsc::channel();
    submit(task, Receipt(receipt));
    loop {
        match done.recv_timeout(PULSE_INTERVAL) {
            Ok(()) => return stream.write_all(&[DONE]),
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
            Err(_) if limits.exceeded().is_some() => return stream.write_all(&[HUNG]),
            Err(_) => stream.write_all(&[PULSE])?,
        }
    }
}
