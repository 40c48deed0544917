//! The calendar of cuts: when a recurring one is in force, and how a time is written.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::ToSpan;
use jiff::civil::{Date, Time};
use jiff::tz::{Offset, TimeZone};
use libpower::protocol::settings::Recurrence;
use libpower::text::quote;
use libpower::units::Timestamp;

use crate::Result;

const DAY_MS: u64 = 86_400_000;
const LONGEST_MS: u64 = 7 * DAY_MS;

/// One stretch of time for which a cut is in force.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub from: Timestamp,
    pub until: Option<Timestamp>,
}

/// The rules of the time zones, as the server has read them. The one without a name is its own.
#[derive(Clone, Debug, Default)]
pub struct TimeZones(BTreeMap<Option<String>, TimeZone>);

impl TimeZones {
    pub fn insert(&mut self, name: Option<String>, zone: TimeZone) {
        self.0.insert(name, zone);
    }

    pub fn has(&self, name: &Option<String>) -> bool {
        self.0.contains_key(name)
    }

    /// Without its rules, a zone stays at this offset from UTC.
    pub fn get(&self, name: &Option<String>, offset_s: i32) -> TimeZone {
        match self.0.get(name) {
            Some(zone) => zone.clone(),
            None => TimeZone::fixed(Offset::from_seconds(offset_s).unwrap_or(Offset::UTC)),
        }
    }

    pub fn offset_s(&self, name: &Option<String>, time: Timestamp) -> i32 {
        self.get(name, 0).to_offset(instant(time)).seconds()
    }

    /// In the server's zone, which it names.
    pub fn show(&self, time: Timestamp) -> String {
        let local = instant(time).to_zoned_datetime(self.get(&None, 0));
        local.strftime("%Y-%m-%dT%H:%M:%S %Z").to_string()
    }
}

fn instant(time: Timestamp) -> jiff::Timestamp {
    let milliseconds = i64::try_from(time.0).unwrap_or(i64::MAX);
    jiff::Timestamp::from_millisecond(milliseconds).unwrap_or(jiff::Timestamp::MAX)
}

pub fn check(every: &Recurrence) -> Result<()> {
    if every.at.parse::<Time>().is_err() {
        refuse!("{} is not a time of day; write 16:00", quote(&every.at));
    }
    if !(1..=LONGEST_MS).contains(&every.length_ms) {
        refuse!(
            "a recurring cut must last for some time, and for at most 7 days; check its length"
        );
    }
    Ok(())
}

/// The first window that has not ended at `time`, among those that start at `earliest` or later.
pub fn window_at(
    every: &Recurrence,
    zone: &TimeZone,
    earliest: Timestamp,
    time: Timestamp,
) -> Option<Window> {
    let at: Time = every.at.parse().ok()?;
    let (whole_days, rest_ms) = (every.length_ms / DAY_MS, every.length_ms % DAY_MS);
    let today = zone.to_datetime(instant(time.max(earliest))).date();
    // A window lasts for at most a week, and the next starts within a week.
    for day in today.saturating_sub(8.days()).series(1.day()).take(18) {
        if !every
            .days
            .has(day.weekday().to_monday_zero_offset() as usize)
        {
            continue;
        }
        let from = local_time(zone, day, at)?;
        let last_day = day.checked_add((whole_days as i32).days()).ok()?;
        let until = local_time(zone, last_day, at)? + Duration::from_millis(rest_ms);
        if from >= earliest && until > time {
            let until = Some(until);
            return Some(Window { from, until });
        }
    }
    None
}

/// A time that the clocks skip comes as much later as they jump, and one that comes twice counts the first time.
fn local_time(zone: &TimeZone, day: Date, at: Time) -> Option<Timestamp> {
    let instant = zone.to_timestamp(day.to_datetime(at)).ok()?;
    Some(Timestamp(instant.as_millisecond().max(0) as u64))
}
