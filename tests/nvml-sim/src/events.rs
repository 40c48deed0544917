//! The cluster-wide log: one JSON object a line, in the order in which things happened.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A client of the library.
    Nvml,
    /// A test, standing in for another writer.
    Test,
    /// The last client left a GPU that has no persistence mode.
    Unload,
    Reboot,
    /// A firmware profile moved the limit.
    Firmware,
    /// The GPU was put into its node or taken out.
    Install,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    time_us: u64,
    pid: u32,
    cause: Cause,
    what: String,
    uuid: String,
    old: Value,
    new: Value,
}

impl Event {
    pub fn new(cause: Cause, what: &str, uuid: &str, old: Value, new: Value) -> Self {
        Self {
            time_us: now_us(),
            pid: std::process::id(),
            cause,
            what: what.into(),
            uuid: uuid.into(),
            old,
            new,
        }
    }
}

/// One appending write, so that lines of different processes never mix.
pub fn append(root: &Path, node: &str, events: &[Event]) -> io::Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        node: &'a str,
        #[serde(flatten)]
        event: &'a Event,
    }
    let mut lines = Vec::new();
    for event in events {
        serde_json::to_writer(&mut lines, &Line { node, event })?;
        lines.push(b'\n');
    }
    OpenOptions::new()
        .append(true)
        .open(root.join("events.log"))?
        .write_all(&lines)
}

pub fn now_us() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |time| time.as_micros() as u64)
}
