//! Slurm's error messages that several rules quote.

pub const COUNT_TOO_LOW: &str = "gres/gpu count reported lower than configured";
pub const STEP_FAILS: &str =
    "Unable to create step for job: Invalid generic resource (gres) specification";
pub const EXTRA_IGNORED: &str =
    "A line in gres.conf has more configured than expected in slurm.conf. Ignoring extra GRES.";
pub const SPLIT_SOCKET: &str = "doesn't match socket boundaries";
pub const NOT_AVAILABLE: &str = "Requested node configuration is not available";
pub const NO_SUCH_FILE: &str = "fatal: can't stat gres.conf file";
