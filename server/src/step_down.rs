//! How a leader becomes a standby.

use std::os::unix::process::CommandExt;
use std::process::Command;

use tracing::error;

use crate::stop;
use crate::store::StoreError;

/// Set for the program that a leader starts in its own place.
const HAS_LED: &str = "GPUPOWER_HAS_LED";

pub fn has_stepped_down() -> bool {
    std::env::var_os(HAS_LED).is_some()
}

/// Starts the program again in this process. That ends every connection, and keeps nothing of the old ledger.
pub fn step_down(why: &StoreError) -> ! {
    error!("{why}; this server stops leading");
    // The new program would not know of the request, and would stand by for ever.
    if stop::is_requested() {
        std::process::exit(0);
    }
    let mut arguments = std::env::args_os();
    let mut again = Command::new(arguments.next().unwrap_or_default());
    let failure = again.args(arguments).env(HAS_LED, "1").exec();
    error!("cannot start again as a standby: {failure}");
    std::process::exit(1);
}
