//! How values look in text output.

use std::fmt::Display;

use jiff::tz::TimeZone;
use libpower::span::Span;
use libpower::units::Timestamp;

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn list(items: &[impl Display]) -> String {
    if items.is_empty() {
        return "-".to_owned();
    }
    Vec::from_iter(items.iter().map(ToString::to_string)).join(",")
}

/// Users' text, with nothing in it that a terminal would act on.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        if c.is_control() || is_invisible(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// These reorder the text around them, break its line, or make two different names look alike.
fn is_invisible(c: char) -> bool {
    matches!(
        c,
        '\u{ad}'
            | '\u{61c}'
            | '\u{200b}'
            | '\u{200e}'..='\u{200f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}'
            | '\u{feff}'
            | '\u{fff9}'..='\u{fffb}'
    )
}

pub fn watts(watts: Option<f64>) -> String {
    or_dash(watts.map(|watts| format!("{watts:.0} W")))
}

pub fn seconds(seconds: f64) -> String {
    Span::of_seconds(seconds).to_string()
}

/// Each on a line of its own, after an empty one.
pub fn notes(notices: &[String]) -> String {
    let lines = notices
        .iter()
        .map(|notice| format!("Note: {}\n", printable(notice)));
    let gap = if notices.is_empty() { "" } else { "\n" };
    format!("{gap}{}", String::from_iter(lines))
}

pub fn local_time(time: Timestamp) -> String {
    let milliseconds = i64::try_from(time.0).unwrap_or(i64::MAX);
    let instant = jiff::Timestamp::from_millisecond(milliseconds).ok();
    let local = instant.map(|instant| instant.to_zoned_datetime(TimeZone::system()));
    or_dash(local.map(|local| local.strftime("%Y-%m-%dT%H:%M:%S").to_string()))
}
