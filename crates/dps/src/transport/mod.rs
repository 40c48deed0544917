//! The calls that gpupower makes, and the two ways to send them.

pub mod dpsctl;
pub mod gateway;

use std::time::{Duration, Instant};

use libpower::dps::DpsSettings;
use libpower::units::JobId;
use serde_json::Value;

use crate::DpsError;

/// All that gpupower asks of DPS.
pub enum DpsCall<'a> {
    Create {
        group: &'a str,
        job: JobId,
        settings: &'a DpsSettings,
    },
    Add {
        group: &'a str,
        nodes: &'a [String],
        strict: bool,
    },
    Remove {
        group: &'a str,
        nodes: &'a [String],
    },
    /// Answered once the nodes have their settings.
    Activate {
        group: &'a str,
        strict: bool,
    },
    Delete {
        group: &'a str,
    },
    List {
        only_active: bool,
    },
}

impl DpsCall<'_> {
    pub fn purpose(&self) -> &'static str {
        match self {
            DpsCall::Create { .. } => "create the group",
            DpsCall::Add { .. } => "add the nodes",
            DpsCall::Remove { .. } => "remove nodes",
            DpsCall::Activate { .. } => "activate the group",
            DpsCall::Delete { .. } => "delete the group",
            DpsCall::List { .. } => "list its groups",
        }
    }
}

pub trait Transport {
    /// DPS's reply, whose own status is yet to be checked.
    fn send(&mut self, call: &DpsCall, deadline: Instant) -> Result<Value, DpsError>;
}

fn time_left(deadline: Instant, purpose: &'static str) -> Result<Duration, DpsError> {
    let left = deadline.saturating_duration_since(Instant::now());
    if left.is_zero() {
        return Err(DpsError::Timeout(purpose));
    }
    Ok(left)
}
