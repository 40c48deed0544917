//! Slurm's release numbers.

use std::fmt;
use std::str::FromStr;

use libpower::hostlist::{Hostlist, HostlistError};

/// A release such as 24.11.5.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SlurmVersion {
    pub year: u8,
    pub month: u8,
    pub patch: u8,
}

impl SlurmVersion {
    /// Parses as this release does. An unclosed bracket, which 22.05 turns into a garbled name, is
    /// an error for every release.
    pub fn parse_hostlist(self, text: &str) -> Result<Hostlist<'_>, HostlistError> {
        if self < SlurmVersion::new(23, 11, 0) {
            Hostlist::parse_without_suffix(text)
        } else {
            Hostlist::parse(text)
        }
    }

    /// The newest release whose source gpupower has been checked against.
    pub const NEWEST: SlurmVersion = SlurmVersion::new(26, 11, 0);

    pub const fn new(year: u8, month: u8, patch: u8) -> SlurmVersion {
        SlurmVersion { year, month, patch }
    }

    pub fn at_least(self, year: u8, month: u8) -> bool {
        (self.year, self.month) >= (year, month)
    }

    /// Whether it is of a later release than [`SlurmVersion::NEWEST`].
    pub fn is_newer_than_known(self) -> bool {
        !SlurmVersion::NEWEST.at_least(self.year, self.month)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a Slurm version; write one such as 24.11 or 24.11.5")]
pub struct VersionError(String);

impl FromStr for SlurmVersion {
    type Err = VersionError;

    /// Also reads what `slurmd -V` prints and package versions: `slurm-wlm 22.05.8`, `24.11.5-1`.
    fn from_str(text: &str) -> Result<Self, VersionError> {
        let numbers = text.trim_start_matches(|c: char| !c.is_ascii_digit());
        let parts = numbers.split(|c: char| !c.is_ascii_digit());
        let mut parts = parts.map(|part| part.parse::<u8>().ok());
        match std::array::from_fn(|_| parts.next().flatten()) {
            [Some(year @ 14..), Some(month @ 1..=12), patch] => {
                Ok(SlurmVersion::new(year, month, patch.unwrap_or(0)))
            }
            _ => Err(VersionError(text.to_owned())),
        }
    }
}

impl fmt::Display for SlurmVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}.{}", self.year, self.month, self.patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suffix_needs_slurm_23_11() {
        assert!(
            SlurmVersion::new(23, 2, 7)
                .parse_hostlist("g[1-2]-ib")
                .is_err()
        );
        assert!(
            SlurmVersion::new(23, 11, 0)
                .parse_hostlist("g[1-2]-ib")
                .is_ok()
        );
    }
}
