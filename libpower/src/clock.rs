//! A node's two clocks, as values.

use serde::{Deserialize, Serialize};

use crate::units::Timestamp;

/// Orders one node's reports, whatever its wall clock does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Stamp"))]
pub struct Uptime {
    pub boot_id: String,
    pub uptime_ns: u64,
}

impl Uptime {
    pub fn is_before(&self, other: &Uptime) -> bool {
        self.boot_id == other.boot_id && self.uptime_ns < other.uptime_ns
    }
}

/// Both of a node's clocks at one moment.
#[derive(Clone, Debug, Default)]
pub struct NodeTime {
    pub wall: Timestamp,
    pub uptime: Uptime,
}
