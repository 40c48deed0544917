//! The loss of speed that a job accepts.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::quote;

/// How much longer a job may take, in thousandths. Zero turns a bundle's own off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Slowdown(u16);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not a slowdown; write a percentage from 1% to 50%, such as 5%, or 0% for none")]
pub struct SlowdownError(String);

impl Slowdown {
    pub fn share(self) -> f64 {
        f64::from(self.0) / 1000.0
    }
}

impl FromStr for Slowdown {
    type Err = SlowdownError;

    fn from_str(text: &str) -> Result<Slowdown, SlowdownError> {
        let number = text.trim().strip_suffix('%').unwrap_or(text);
        match number.trim().parse::<f64>() {
            Ok(percent @ (0.0 | 1.0..=50.0)) => Ok(Slowdown((percent * 10.0).round() as u16)),
            _ => Err(SlowdownError(quote(text))),
        }
    }
}

impl fmt::Display for Slowdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", f64::from(self.0) / 10.0)
    }
}

impl TryFrom<String> for Slowdown {
    type Error = SlowdownError;

    fn try_from(text: String) -> Result<Slowdown, SlowdownError> {
        text.parse()
    }
}

impl From<Slowdown> for String {
    fn from(slowdown: Slowdown) -> String {
        slowdown.to_string()
    }
}
