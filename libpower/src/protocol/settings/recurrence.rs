//! When a cut comes again.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::span::Span;
use crate::text::quote;

/// The days of the week and the local time at which a cut starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Recurrence {
    pub days: Weekdays,
    /// The time of day, such as `16:00`.
    pub at: String,
    /// How long it lasts each time. Whole days count by the calendar.
    pub length_ms: u64,
    /// A name such as `Europe/Berlin`, or a POSIX `TZ` rule. Absent means the server's own.
    pub time_zone: Option<String>,
}

impl fmt::Display for Recurrence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let length = Span(Duration::from_millis(self.length_ms));
        let zone = self.time_zone.as_deref().unwrap_or("server's time");
        write!(
            f,
            "every {} at {} ({zone}) for {length}",
            self.days, self.at
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Weekday {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

const WEEK: [(Weekday, &str); 7] = [
    (Weekday::Mon, "monday"),
    (Weekday::Tue, "tuesday"),
    (Weekday::Wed, "wednesday"),
    (Weekday::Thu, "thursday"),
    (Weekday::Fri, "friday"),
    (Weekday::Sat, "saturday"),
    (Weekday::Sun, "sunday"),
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct Weekdays(BTreeSet<Weekday>);

impl Weekdays {
    /// Monday is 0.
    pub fn has(&self, day: usize) -> bool {
        WEEK.get(day).is_some_and(|(day, _)| self.0.contains(day))
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0} is not a day of the week; write days and ranges such as sat, mon,wed or mon-fri, or \
     `day` for all of them"
)]
pub struct NotAWeekday(String);

fn position(name: &str) -> Result<usize, NotAWeekday> {
    let name = name.trim();
    match WEEK.iter().position(|(_, whole)| whole.starts_with(name)) {
        Some(day) if name.len() >= 3 => Ok(day),
        _ => Err(NotAWeekday(quote(name))),
    }
}

impl FromStr for Weekdays {
    type Err = NotAWeekday;

    fn from_str(text: &str) -> Result<Weekdays, NotAWeekday> {
        let mut days = BTreeSet::new();
        for item in text.to_ascii_lowercase().split(',') {
            let (first, last) = match item.split_once('-') {
                Some((first, last)) => (position(first)?, position(last)?),
                None if item.trim() == "day" => (0, 6),
                None => (position(item)?, position(item)?),
            };
            let week = WEEK.iter().cycle().skip(first);
            days.extend(week.take((last + 7 - first) % 7 + 1).map(|(day, _)| *day));
        }
        Ok(Weekdays(days))
    }
}

impl fmt::Display for Weekdays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.len() == WEEK.len() {
            return f.write_str("day");
        }
        let mut items = Vec::new();
        for run in WEEK.split(|(day, _)| !self.0.contains(day)) {
            match run {
                [] => {}
                [(_, only)] => items.push(only[..3].to_owned()),
                [(_, first), .., (_, last)] => {
                    items.push(format!("{}-{}", &first[..3], &last[..3]));
                }
            }
        }
        f.write_str(&items.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_lists_and_ranges_are_read_in_any_letter_case() {
        for (text, shown) in [
            ("mon-fri", "mon-fri"),
            ("Sat", "sat"),
            ("WED, monday,Tues", "mon-wed"),
            ("fri-mon", "mon,fri-sun"),
            ("mon-mon,thu-fri", "mon,thu-fri"),
            ("tue-mon", "day"),
            ("Day", "day"),
        ] {
            let days: Weekdays = text.parse().unwrap();
            assert_eq!(days.to_string(), shown);
            assert_eq!(shown.parse(), Ok(days));
        }
        for text in ["", "mo", "mon-", "mon,", "mon-wed-fri", "month", "1-5", "é"] {
            assert!(text.parse::<Weekdays>().is_err(), "{text}");
        }
    }
}
