//! Runs a program under a time limit.

use std::io::{self, Read};
use std::process::{Command, Output, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

fn read_in_background(
    pipe: Option<impl Read + Send + 'static>,
) -> io::Result<mpsc::Receiver<io::Result<Vec<u8>>>> {
    let (sender, receiver) = mpsc::channel();
    let mut pipe = pipe.ok_or(io::ErrorKind::BrokenPipe)?;
    std::thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        // Nobody listens once the time is up.
        let _ = sender.send(pipe.read_to_end(&mut bytes).map(|_| bytes));
    })?;
    Ok(receiver)
}

/// Gives `None`, and kills the program, if it takes longer than `limit`.
pub fn output_within(mut command: Command, limit: Duration) -> io::Result<Option<Output>> {
    let deadline = Instant::now() + limit;
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let pipes = [
        read_in_background(child.stdout.take())?,
        read_in_background(child.stderr.take())?,
    ];
    match pipes.map(|pipe| pipe.recv_timeout(deadline.saturating_duration_since(Instant::now()))) {
        [Ok(stdout), Ok(stderr)] => Ok(Some(Output {
            status: child.wait()?,
            stdout: stdout?,
            stderr: stderr?,
        })),
        _ => {
            child.kill()?;
            child.wait()?;
            Ok(None)
        }
    }
}
