//! Faults that tests inject into calls.

use serde::{Deserialize, Serialize};

use crate::abi::Error;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Error(Error),
    /// Blocks until the fault is cleared, and then goes on.
    Hang,
    DelayMs(u64),
    Abort,
    /// A write reports success and changes nothing.
    Ignore,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Fault {
    effect: Effect,
    /// An NVML index. None means the whole node, with the calls that take no GPU.
    gpu: Option<usize>,
    /// Parts of function names, where `$` marks the end. Empty means every call.
    calls: Vec<String>,
    /// How many matching calls still pass before the fault starts.
    after: u32,
    /// How many more calls it strikes. None means all.
    times: Option<u32>,
}

impl Fault {
    pub fn matches(&self, call: &str, gpu: Option<usize>) -> bool {
        self.times != Some(0)
            && (self.gpu.is_none() || self.gpu == gpu)
            && (self.calls.is_empty() || self.calls.iter().any(|part| names(part, call)))
    }

    /// Counts one matching call.
    pub fn strike(&mut self) -> Option<Effect> {
        if self.after > 0 {
            self.after -= 1;
            return None;
        }
        self.times = self.times.map(|times| times - 1);
        Some(self.effect)
    }

    pub fn is_hang(&self) -> bool {
        self.effect == Effect::Hang
    }
}

fn names(part: &str, call: &str) -> bool {
    match part.strip_suffix('$') {
        Some(end) => call.ends_with(end),
        None => call.contains(part),
    }
}
