//! The errors that end a command, and the logging of those that do not.

use std::fmt::Display;

use host::config::Config;
use tracing::warn;

#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error(transparent)]
    Files(#[from] host::node_files::FileError),
    #[error(transparent)]
    Server(#[from] api::client::ClientError),
    #[error(transparent)]
    Dps(#[from] dps::DpsError),
    #[error("this command is for the SPANK plugin to run")]
    NotFromPlugin,
    #[error("{0}")]
    Incomplete(String),
}

/// For `unwrap_or_else` and `map_err`, where the work goes on after a failure.
pub fn log_error(error: impl Display) {
    warn!("{error}");
}

pub fn log_broken_config(config: &Config) {
    if let Some(error) = &config.error {
        warn!("{error}; using the last good config");
    }
}
