//! The `[dps]` section.

use std::path::Path;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DpsConfig {}

impl DpsConfig {
    /// Makes relative paths start from `folder`, and checks the keys against each other.
    pub(super) fn settle(self, _folder: &Path, _has_topology: bool) -> Result<DpsConfig, String> {
        Ok(self)
    }
}
