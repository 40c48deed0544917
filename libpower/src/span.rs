//! Lengths of time as people write them: `500ms`, `90s`, `1h30m`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

const UNITS: [(&str, u64); 5] = [
    ("d", 86_400_000),
    ("h", 3_600_000),
    ("m", 60_000),
    ("s", 1000),
    ("ms", 1),
];

/// A length of time above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpanError {
    #[error(
        "{0:?} is not a length of time; write whole numbers with units, such as 500ms, 30s, 1h30m \
         or 7d"
    )]
    Unreadable(String),
    #[error("{0:?} could mean months or minutes; write a month as 30d, and a minute as 1m")]
    MonthsOrMinutes(String),
}

impl Span {
    /// For showing a measured time.
    pub fn of_seconds(seconds: f64) -> Span {
        Span(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }

    pub const fn seconds(seconds: u64) -> Span {
        Span(Duration::from_secs(seconds))
    }
}

fn milliseconds(text: &str) -> Option<u64> {
    let mut rest = text.trim();
    let mut total: u64 = 0;
    while !rest.is_empty() {
        let (number, tail) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
        rest = tail.trim_start_matches(|c: char| !c.is_ascii_digit());
        let unit = tail[..tail.len() - rest.len()].trim().to_ascii_lowercase();
        let (_, size) = UNITS.iter().find(|(name, _)| *name == unit)?;
        total = total.checked_add(u64::from(number.parse::<u32>().ok()?) * size)?;
    }
    Some(total)
}

impl FromStr for Span {
    type Err = SpanError;

    fn from_str(text: &str) -> Result<Span, SpanError> {
        // To systemd, M is a month.
        if let Some(number) = text.trim().strip_suffix('M')
            && number.trim().parse::<u32>().is_ok()
        {
            return Err(SpanError::MonthsOrMinutes(text.to_owned()));
        }
        match milliseconds(text) {
            Some(total @ 1..) => Ok(Span(Duration::from_millis(total))),
            _ => Err(SpanError::Unreadable(text.to_owned())),
        }
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Span, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(de::Error::custom)
    }
}

/// Tenths of a second under a minute, else the two largest units.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        match seconds {
            0..60 => write!(f, "{}s", (self.0.as_millis() / 100) as f64 / 10.0),
            60..3600 => write!(f, "{}m{:02}s", seconds / 60, seconds % 60),
            3600..86_400 => write!(f, "{}h{:02}m", seconds / 3600, seconds % 3600 / 60),
            _ => write!(f, "{}d{:02}h", seconds / 86_400, seconds % 86_400 / 3600),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_add_up() {
        assert_eq!("1h30m".parse(), Ok(Span::seconds(5400)));
        assert_eq!("2 H".parse(), Ok(Span::seconds(7200)));
        assert_eq!("250ms".parse(), Ok(Span(Duration::from_millis(250))));
        assert_eq!(Span::seconds(5400).to_string(), "1h30m");
    }

    #[test]
    fn a_number_needs_a_unit() {
        for text in [
            "",
            "5",
            "0s",
            "-5s",
            "1.5h",
            "h",
            "5x",
            "1M",
            "6 M",
            "99999999999d",
        ] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
