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
    List { only_active: bool },
    OnGroup(&'a str, GroupStep<'a>),
}

/// DPS answers `Activate` once the nodes have their settings.
#[derive(Clone, Copy)]
pub enum GroupStep<'a> {
    Create(JobId, &'a DpsSettings),
    Add { nodes: &'a [String], strict: bool },
    Remove { nodes: &'a [String] },
    Activate { strict: bool },
    Delete,
}

impl DpsCall<'_> {
    pub fn purpose(&self) -> &'static str {
        match self {
            DpsCall::List { .. } => "list its groups",
            DpsCall::OnGroup(_, GroupStep::Create(..)) => "create the group",
            DpsCall::OnGroup(_, GroupStep::Add { .. }) => "add the nodes",
            DpsCall::OnGroup(_, GroupStep::Remove { .. }) => "remove nodes",
            DpsCall::OnGroup(_, GroupStep::Activate { .. }) => "activate the group",
            DpsCall::OnGroup(_, GroupStep::Delete) => "delete the group",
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
