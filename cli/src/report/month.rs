//! The value of `--month`.

use jiff::ZonedDateTime;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use libpower::units::Timestamp;
use libpower::usage::Interval;

pub fn parse(text: &str) -> Result<Interval, &'static str> {
    month(text, &ZonedDateTime::now())
        .ok_or("write a year and a month such as 2026-11, or `last` or `this`")
}

fn month(text: &str, now: &ZonedDateTime) -> Option<Interval> {
    let this_month = now.date().first_of_month();
    let first = match text.trim().to_lowercase().as_str() {
        "this" => this_month,
        "last" => this_month.yesterday().ok()?.first_of_month(),
        text => {
            let (year, month) = text.split_once('-')?;
            let year = year.parse().ok().filter(|year| *year >= 1970)?;
            Date::new(year, month.parse().ok()?, 1).ok()?
        }
    };
    Some(Interval {
        from: midnight(first, now.time_zone())?,
        until: midnight(first.last_of_month().tomorrow().ok()?, now.time_zone())?,
    })
}

fn midnight(day: Date, zone: &TimeZone) -> Option<Timestamp> {
    let instant = day.to_zoned_datetime(zone.clone()).ok()?.timestamp();
    Some(Timestamp(instant.as_millisecond().max(0) as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_follows_the_local_clock() {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let berlin = jiff::civil::date(2027, 1, 31)
            .to_zoned_datetime(berlin)
            .unwrap();
        let utc = |time: Timestamp| jiff::Timestamp::from_millisecond(time.0 as i64).unwrap();
        for (text, from, until) in [
            ("2026-10", "2026-09-30T22:00:00Z", "2026-10-31T23:00:00Z"),
            ("2026-12", "2026-11-30T23:00:00Z", "2026-12-31T23:00:00Z"),
            ("Last", "2026-11-30T23:00:00Z", "2026-12-31T23:00:00Z"),
            ("this", "2026-12-31T23:00:00Z", "2027-01-31T23:00:00Z"),
            ("2028-2", "2028-01-31T23:00:00Z", "2028-02-29T23:00:00Z"),
        ] {
            let month = month(text, &berlin).unwrap();
            assert_eq!(utc(month.from).to_string(), from);
            assert_eq!(utc(month.until).to_string(), until);
        }
        for text in [
            "",
            "2026",
            "2026-13",
            "2026-11-01",
            "11-2026",
            "26-11",
            "9999-12",
        ] {
            assert_eq!(month(text, &berlin), None, "{text}");
        }
    }
}
