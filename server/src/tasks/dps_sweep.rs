//! Deletes the DPS groups of jobs that are gone.
//!
//! The controller hooks do the same whenever a job starts or ends. This covers a quiet cluster.

use std::time::Duration;

use dps::{Dps, DpsError};
use host::config::DpsConfig;
use host::log::LastError;

use crate::live_config::LiveConfig;

const FIRST_PAUSE: Duration = Duration::from_secs(2);
/// A bad password that is tried every few seconds would lock the account.
const PAUSE_AFTER_BAD_LOGIN: Duration = Duration::from_secs(900);

pub fn run(config: &LiveConfig, section: &DpsConfig) {
    let mut last_error = LastError::default();
    std::thread::sleep(FIRST_PAUSE);
    loop {
        let error = sweep_until_error(config, section, &mut last_error);
        last_error.warn(format_args!(
            "only the hooks can delete DPS's leftover groups for now: {error}"
        ));
        std::thread::sleep(match error {
            DpsError::Login(_) => PAUSE_AFTER_BAD_LOGIN,
            _ => config.server.reconcile_interval.0,
        });
    }
}

/// Each call reads the credentials again, in case they were the cause of the last error.
fn sweep_until_error(
    config: &LiveConfig,
    section: &DpsConfig,
    last_error: &mut LastError,
) -> DpsError {
    let mut dps = match Dps::open(config, section) {
        Ok(dps) => dps,
        Err(error) => return error,
    };
    loop {
        let sweep = dps.sweep(None);
        for group in sweep.deleted {
            tracing::info!("deleted DPS group {group}, whose job is gone");
        }
        if let Some(error) = sweep.error {
            return error;
        }
        last_error.clear();
        std::thread::sleep(config.server.reconcile_interval.0);
    }
}
