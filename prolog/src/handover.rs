//! Both ends of the socket over which hooks hand their tasks to the agent.
//!
//! The hook sends its task as one line of JSON. The agent answers with single bytes: a pulse a few times
//! a second while it works, and then the outcome.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use host::node_files::{AGENT_SOCKET, NodeFiles};
use nix::sys::stat::{Mode, umask};
use tracing::warn;

use crate::task::HookTask;
use crate::watchdog::TimeLimits;

pub const PULSE_INTERVAL: Duration = Duration::from_millis(250);
const PULSE: u8 = b'.';
const DONE: u8 = b'D';
const HUNG: u8 = b'H';
/// An agent that has no pulse for this long is stopped or stuck.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);

pub enum AgentReply {
    Done,
    /// The agent is stuck in NVML, so the hook would be too.
    Hung,
    NoAgent,
}

/// A socket's path may have only 107 bytes, so it is reached through its open folder.
fn at_socket<T>(files: &NodeFiles, open: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(files.folder())?;
    let fd = folder.as_raw_fd();
    open(&format!("/proc/self/fd/{fd}/{AGENT_SOCKET}"))
}

/// Waits for as long as the agent is at work. Every task is safe to repeat, so after any failure the hook does it itself.
pub fn hand_over(files: &NodeFiles, task: &HookTask) -> AgentReply {
    let Ok(stream) = at_socket(files, |path| UnixStream::connect(path)) else {
        return AgentReply::NoAgent;
    };
    send_task(stream, task).unwrap_or_else(|error| {
        warn!("job {}: the agent did not finish: {error}", task.job);
        AgentReply::NoAgent
    })
}

fn send_task(mut stream: UnixStream, task: &HookTask) -> io::Result<AgentReply> {
    stream.set_write_timeout(Some(LONGEST_SILENCE))?;
    stream.set_read_timeout(Some(LONGEST_SILENCE))?;
    let mut line = serde_json::to_vec(task)?;
    line.push(b'\n');
    stream.write_all(&line)?;
    let mut byte = [0];
    loop {
        stream.read_exact(&mut byte)?;
        match byte {
            [PULSE] => {}
            [DONE] => return Ok(AgentReply::Done),
            _ => return Ok(AgentReply::Hung),
        }
    }
}

/// Call it before any thread is started, because it changes the umask for a moment.
pub fn listen(files: &NodeFiles) -> io::Result<UnixListener> {
    at_socket(files, |path| {
        if UnixStream::connect(path).is_ok() {
            let why = "another agent is running for this node";
            return Err(io::Error::new(ErrorKind::AddrInUse, why));
        }
        // An agent that was killed has left its socket behind.
        fs::remove_file(path).ok();
        // Only the socket's owner may connect to it.
        let old = umask(Mode::from_bits_truncate(0o177));
        let listener = UnixListener::bind(path);
        umask(old);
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
    limits: TimeLimits,
    submit: impl Fn(HookTask, Receipt) + Clone + Send + 'static,
) {
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let submit = submit.clone();
            let started = stream.and_then(|stream| {
                std::thread::Builder::new().spawn(move || answer(stream, limits, submit))
            });
            if let Err(error) = started {
                warn!("cannot take a hook's task: {error}");
                std::thread::sleep(PULSE_INTERVAL);
            }
        }
    });
}

fn answer(
    mut stream: UnixStream,
    limits: TimeLimits,
    submit: impl Fn(HookTask, Receipt),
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
