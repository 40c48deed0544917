//! Quantities that must not be mixed up.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::text::{figure, quote};

/// Whole watts: the unit of every limit that gpupower chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct Watts(pub u32);

impl Watts {
    pub fn as_f64(self) -> f64 {
        f64::from(self.0)
    }

    /// How far this lies above `other`, or zero.
    pub fn above(self, other: Watts) -> Watts {
        Watts(self.0.saturating_sub(other.0))
    }
}

impl fmt::Display for Watts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} W", self.0)
    }
}

impl std::iter::Sum for Watts {
    fn sum<I: Iterator<Item = Watts>>(iter: I) -> Watts {
        Watts(iter.fold(0, |sum, watts| sum.saturating_add(watts.0)))
    }
}

/// NVML's unit. A limit that was found on a GPU stays in it, so that it is restored exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct Milliwatts(pub u32);

impl Milliwatts {
    pub fn round_up(self) -> Watts {
        Watts(self.0.div_ceil(1000))
    }

    pub fn round_down(self) -> Watts {
        Watts(self.0 / 1000)
    }
}

impl From<Watts> for Milliwatts {
    fn from(watts: Watts) -> Self {
        Milliwatts(watts.0.saturating_mul(1000))
    }
}

/// An amount of energy in joules, which people are always shown in kWh.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Joules(pub f64);

impl Joules {
    pub fn kwh(self) -> f64 {
        self.0 / 3.6e6
    }
}

impl fmt::Display for Joules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} kWh", figure(self.kwh()))
    }
}

/// Why a text is no amount of power.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PowerError {
    #[error("{0} is not a power; write watts such as 500, 500W or 7.5kW")]
    NotWatts(String),
    #[error(
        "{0} is not a power limit; write watts (500 or 500W) or a share of the default (1% to \
         100%)"
    )]
    NotAmount(String),
}

/// Reads an unsigned decimal number in thousandths. Further digits are dropped.
fn thousandths(text: &str, scale_digits: usize) -> Option<u64> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut digits = whole.bytes().chain(fraction.bytes());
    if whole.is_empty() || !digits.all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let places = 3 + scale_digits;
    format!("{whole}{fraction:0<places$.places$}").parse().ok()
}

/// Reads `500`, `500W`, `7.5 kW` or `1MW`, in any letter case, as watts.
pub fn parse_power(text: &str) -> Result<f64, PowerError> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, scale_digits) = [("mw", 6), ("kw", 3), ("w", 0)]
        .into_iter()
        .find_map(|(unit, digits)| Some((lower.strip_suffix(unit)?, digits)))
        .unwrap_or((&lower, 0));
    thousandths(number.trim_end(), scale_digits)
        .filter(|milliwatts| milliwatts / 1000 < u64::from(u32::MAX))
        .map(|milliwatts| milliwatts as f64 / 1000.0)
        .ok_or_else(|| PowerError::NotWatts(quote(text)))
}

/// A limit in watts, or as a share of some maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    Watts(Watts),
    /// Thousandths of a percent.
    Share(u32),
}

impl Amount {
    const WHOLE: u32 = 100_000;

    pub const fn percent(percent: u32) -> Amount {
        Amount::Share(percent * 1000)
    }

    /// The amount in watts, rounded down.
    pub fn of(self, maximum: Watts) -> Watts {
        match self {
            Amount::Watts(watts) => watts,
            Amount::Share(share) => {
                Watts((u64::from(maximum.0) * u64::from(share) / u64::from(Self::WHOLE)) as u32)
            }
        }
    }
}

impl FromStr for Amount {
    type Err = PowerError;

    fn from_str(text: &str) -> Result<Self, PowerError> {
        let amount = match text.trim().strip_suffix('%') {
            Some(number) => thousandths(number.trim_end(), 0)
                .filter(|share| (1000..=u64::from(Self::WHOLE)).contains(share))
                .map(|share| Amount::Share(share as u32)),
            None => parse_power(text)
                .ok()
                .filter(|watts| *watts >= 1.0)
                .map(|watts| Amount::Watts(Watts(watts as u32))),
        };
        amount.ok_or_else(|| PowerError::NotAmount(quote(text)))
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Amount::Watts(watts) => write!(f, "{}W", watts.0),
            Amount::Share(share) => write!(f, "{}%", f64::from(*share) / 1000.0),
        }
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(
            untagged,
            expecting = "watts such as \"500W\", or a share such as \"80%\""
        )]
        enum Written {
            Number(f64),
            Text(String),
        }
        let text = match Written::deserialize(deserializer)? {
            Written::Number(number) => number.to_string(),
            Written::Text(text) => text,
        };
        text.parse().map_err(de::Error::custom)
    }
}

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A GPU's NVML index, as nvidia-smi shows it.
    GpuIndex
}
number! {
    /// N in `/dev/nvidiaN`.
    MinorNumber
}
number! {
    /// A position in slurmd's device list, as in `SLURM_JOB_GPUS` and `IDX:`.
    SlurmIndex
}
number! {
    /// Slurm's number for a job, an array task or one part of a heterogeneous job.
    JobId
}
number! {
    /// Slurm's number for a step within its job.
    StepId
}
number! {
    /// The rate of a GPU's SM clock.
    Megahertz
}
number! {
    /// A group's importance. 0 is the highest.
    Priority
}

/// Milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// The time since `earlier`, or zero.
    pub fn since(self, earlier: Timestamp) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

impl std::ops::Sub<Duration> for Timestamp {
    type Output = Timestamp;

    fn sub(self, duration: Duration) -> Timestamp {
        Timestamp(self.0.saturating_sub(milliseconds(duration)))
    }
}

impl std::ops::Add<Duration> for Timestamp {
    type Output = Timestamp;

    fn add(self, duration: Duration) -> Timestamp {
        Timestamp(self.0.saturating_add(milliseconds(duration)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn power_is_read_in_any_case_and_spacing() {
        for text in ["7500", "7500W", "7.5kW", "7.5 KW", " 0.0075 MW "] {
            assert_eq!(parse_power(text), Ok(7500.0), "{text}");
        }
        assert_eq!(parse_power("1.001kW"), Ok(1001.0));
    }

    #[test]
    fn what_is_no_limit_is_refused() {
        for text in [
            "",
            "0",
            "-5",
            "+5",
            "1e3",
            "NaN",
            "inf",
            "0%",
            "101%",
            "5,5",
            "5 5",
            "W",
            "９",
            "99999999999999999999",
        ] {
            assert!(text.parse::<Amount>().is_err(), "{text}");
        }
    }

    #[test]
    fn amounts_round_down_and_survive_printing() {
        for (text, watts) in [("85%", 595), ("33.3 %", 233), ("450.9w", 450)] {
            let amount: Amount = text.parse().unwrap();
            assert_eq!(amount.of(Watts(700)), Watts(watts));
            assert_eq!(amount.to_string().parse(), Ok(amount));
        }
    }
}
