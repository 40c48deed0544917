//! How a command ends: its answer, its exit status or its error. Errors that end nothing are logged.

use std::fmt::Display;
use std::io::Write;

use host::config::Config;
use tracing::warn;

#[derive(Clone, Copy)]
pub enum Status {
    Done = 0,
    /// Also a strict job's refusal.
    Faulted = 1,
    BadInput = 2,
}

impl Status {
    pub fn faulted_if(has_faults: bool) -> Status {
        if has_faults {
            Status::Faulted
        } else {
            Status::Done
        }
    }
}

/// A reader that has gone away is no failure.
pub fn print(answer: &str) -> Status {
    writeln!(std::io::stdout(), "{answer}").ok();
    Status::Done
}

#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error(transparent)]
    Files(#[from] host::node_files::FileError),
    #[error(transparent)]
    Server(#[from] api::client::ClientError),
    #[error(transparent)]
    Dps(#[from] dps::DpsError),
    #[error(transparent)]
    Driver(#[from] crate::nvml::DriverError),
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
