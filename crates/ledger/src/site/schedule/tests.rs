use super::*;

const HOUR_MS: u64 = 3_600_000;

fn time(text: &str) -> Timestamp {
    Timestamp(text.parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64)
}

/// The start in UTC and the length in hours of three windows in central Europe, whose clocks change on 28 March
/// and 31 October 2027.
fn windows(days: &str, at: &str, hours: u64, earliest: Timestamp, now: &str) -> [String; 3] {
    let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
    let every = Recurrence {
        days: days.parse().unwrap(),
        at: at.to_owned(),
        length_ms: hours * HOUR_MS,
        time_zone: None,
    };
    let mut now = time(now);
    [(); 3].map(|()| {
        let window = window_at(&every, &zone, earliest, now).unwrap();
        now = window.until.unwrap();
        let start = instant(window.from).strftime("%a %d %H:%M");
        format!("{start} {}h", (now.0 - window.from.0) / HOUR_MS)
    })
}

#[test]
fn a_cut_keeps_its_local_time_across_a_change_of_daylight_time() {
    let spring = windows("mon-fri", "16:00", 4, Timestamp(0), "2027-03-26T18:00Z");
    assert_eq!(
        spring,
        ["Fri 26 15:00 4h", "Mon 29 14:00 4h", "Tue 30 14:00 4h"]
    );
    let autumn = windows("fri-mon", "00:30", 4, Timestamp(0), "2027-10-29T12:00Z");
    assert_eq!(
        autumn,
        ["Fri 29 22:30 4h", "Sat 30 22:30 4h", "Sun 31 23:30 4h"]
    );
}

#[test]
fn a_time_that_is_skipped_or_repeated_starts_the_cut_once() {
    let skipped = windows("day", "02:30", 1, Timestamp(0), "2027-03-27T00:00Z");
    assert_eq!(
        skipped,
        ["Sat 27 01:30 1h", "Sun 28 01:30 1h", "Mon 29 00:30 1h"]
    );
    let repeated = windows("day", "02:30", 1, Timestamp(0), "2027-10-30T00:00Z");
    assert_eq!(
        repeated,
        ["Sat 30 00:30 1h", "Sun 31 00:30 1h", "Mon 01 01:30 1h"]
    );
}

#[test]
fn whole_days_leave_no_gap_on_the_longest_day() {
    let days = windows("day", "00:00", 24, Timestamp(0), "2027-10-30T00:00Z");
    assert_eq!(
        days,
        ["Fri 29 22:00 24h", "Sat 30 22:00 25h", "Sun 31 23:00 24h"]
    );
}

#[test]
fn a_long_window_is_found_days_after_its_start_and_none_before_the_earliest() {
    let long = windows("mon", "06:00", 167, Timestamp(0), "2027-01-11T03:00Z");
    assert_eq!(long[0], "Mon 04 05:00 167h");
    let earliest = time("2027-06-07T15:00Z");
    let later = windows("mon", "16:00", 4, earliest, "2027-01-01T00:00Z");
    assert_eq!(later[0], "Mon 14 14:00 4h");
}
