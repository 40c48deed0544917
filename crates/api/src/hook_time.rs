//! How long a hook has run, which it tells the server with its last call.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hook {
    PrologSlurmctld,
    Prolog,
    Epilog,
    EpilogSlurmctld,
}

impl Hook {
    pub const ALL: [Hook; 4] = [
        Hook::PrologSlurmctld,
        Hook::Prolog,
        Hook::Epilog,
        Hook::EpilogSlurmctld,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Hook::PrologSlurmctld => "prolog_slurmctld",
            Hook::Prolog => "prolog",
            Hook::Epilog => "epilog",
            Hook::EpilogSlurmctld => "epilog_slurmctld",
        }
    }
}

/// It travels in a header that no signature covers, because it feeds only the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookTime {
    pub hook: Hook,
    pub elapsed: Duration,
}

impl HookTime {
    pub const HEADER: &str = "gpupower-hook-time";

    pub fn parse(text: &str) -> Option<HookTime> {
        let (name, microseconds) = text.split_once(' ')?;
        Some(HookTime {
            hook: Hook::ALL.into_iter().find(|hook| hook.name() == name)?,
            elapsed: Duration::from_micros(microseconds.parse::<u32>().ok()?.into()),
        })
    }
}

impl fmt::Display for HookTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.hook.name(), self.elapsed.as_micros())
    }
}
