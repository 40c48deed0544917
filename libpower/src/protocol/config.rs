//! The config that is in force, and how the files differ from it.

use serde::{Deserialize, Serialize};

use super::operation::Operation;
use super::status::NodeTrouble;
use crate::policy::{Policy, PolicyDigest};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct ConfigView {
    /// The server's release, without which its digest means nothing.
    pub version: String,
    pub policy: Policy,
    pub digest: PolicyDigest,
    /// The machines whose files are broken, or differ from what is in force.
    pub faults: Vec<NodeTrouble>,
}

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

/// What is said of a machine whose file differs from the server's config in these keys.
pub fn unlike_the_server(keys: &[&str]) -> String {
    format!(
        "gpupower.toml differs from the config that gpupowerd has in force, in {}; make the files \
         the same, and run `gpupower config reload` if the server's has changed",
        keys.join(", ")
    )
}
