//! The config that is in force, and how the files differ from it.

use serde::{Deserialize, Serialize};

use super::operation::Operation;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ConfigReload {
    /// The keys whose new values are in force.
    pub applied: Vec<String>,
    /// The keys that keep their old values until gpupowerd restarts.
    pub need_restart: Vec<String>,
    /// It is complete once the agents have read the new limits back.
    pub operation: Operation,
}
