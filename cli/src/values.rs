//! Reads the values of options that several commands share.

use std::fmt::Display;
use std::str::FromStr;

use jiff::civil::DateTime;
use jiff::{ToSpan, ZonedDateTime};
use libpower::hostlist::expand;
use libpower::pool::Edit;
use libpower::span::Span;
use libpower::units::Timestamp;

/// An expanded hostlist.
#[derive(Clone, Debug)]
pub struct Hosts(pub Vec<String>);

pub fn hosts(text: &str) -> Result<Hosts, String> {
    let names = expand(text).map_err(|error| error.to_string())?;
    if names.is_empty() {
        Err("it names no node".to_owned())
    } else {
        Ok(Hosts(names))
    }
}

/// A new value for a setting, or `none` to drop it.
pub fn edit_with<T, E: Display>(
    text: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Edit<T>, String> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Edit::Clear);
    }
    Ok(Edit::Set(parse(text).map_err(|error| error.to_string())?))
}

pub fn edit<T: FromStr<Err: Display>>(text: &str) -> Result<Edit<T>, String> {
    edit_with(text, str::parse)
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Past,
    Future,
}

/// A date and time, a time of day, or a length of time from `now`. The last two are taken to lie
/// in `direction`.
fn time_from(text: &str, now: &ZonedDateTime, direction: Direction) -> Option<Timestamp> {
    let text = text.trim();
    let is_future = direction == Direction::Future;
    let sign = if is_future { '+' } else { '-' };
    let instant = if text == "now" {
        now.timestamp()
    } else if let Ok(Span(length)) = text.strip_prefix(sign).unwrap_or(text).parse() {
        match direction {
            Direction::Future => now.timestamp().checked_add(length).ok()?,
            Direction::Past => now.timestamp().checked_sub(length).ok()?,
        }
    } else if let Ok(instant) = text.parse::<jiff::Timestamp>() {
        instant
    } else if let Ok(local) = text.parse::<DateTime>() {
        now.time_zone().to_timestamp(local).ok()?
    } else if text.contains(':') {
        let today = now.with().time(text.parse().ok()?).build().ok()?;
        let days = match direction {
            Direction::Future if today <= *now => 1,
            Direction::Past if today > *now => -1,
            _ => 0,
        };
        today.checked_add(days.days()).ok()?.timestamp()
    } else {
        return None;
    };
    Some(Timestamp(instant.as_millisecond().max(0) as u64))
}

pub fn past_time(text: &str) -> Result<Timestamp, &'static str> {
    time_from(text, &ZonedDateTime::now(), Direction::Past)
        .ok_or("write 2026-11-30, 2026-11-30T14:00, 14:00, or how long ago, such as 2h or 7d")
}

pub fn future_time(text: &str) -> Result<Timestamp, &'static str> {
    time_from(text, &ZonedDateTime::now(), Direction::Future)
        .ok_or("write 2026-11-30T14:00, 14:00, or how long from now, such as +30m")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, direction: Direction) -> Option<String> {
        let now: ZonedDateTime = "2026-11-30T12:00+02:00[+02:00]".parse().unwrap();
        time_from(text, &now, direction).map(|time| {
            jiff::Timestamp::from_millisecond(time.0 as i64)
                .unwrap()
                .to_string()
        })
    }

    #[test]
    fn times_are_local_unless_they_say_otherwise() {
        for (text, direction, expected) in [
            ("2026-11-01", Direction::Past, "2026-10-31T22:00:00Z"),
            ("2026-11-01 08:30", Direction::Past, "2026-11-01T06:30:00Z"),
            (
                "2026-11-01T08:30:00Z",
                Direction::Future,
                "2026-11-01T08:30:00Z",
            ),
            ("2h", Direction::Past, "2026-11-30T08:00:00Z"),
            ("+30m", Direction::Future, "2026-11-30T10:30:00Z"),
            ("11:00", Direction::Future, "2026-12-01T09:00:00Z"),
            ("11:00", Direction::Past, "2026-11-30T09:00:00Z"),
            ("13:00", Direction::Past, "2026-11-29T11:00:00Z"),
        ] {
            assert_eq!(read(text, direction).as_deref(), Some(expected), "{text}");
        }
        for text in ["01/02/2026", "12", "soon", ""] {
            assert_eq!(read(text, Direction::Past), None, "{text}");
        }
    }
}
