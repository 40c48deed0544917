//! Reads the rules of the cuts' time zones for the ledger, which reads no file itself.

use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::TimeZone;
use ledger::{Ledger, Observation, views};
use libpower::units::Timestamp;

/// The server's own zone, and those of the named ones that this machine knows.
pub fn read(names: impl IntoIterator<Item = String>) -> Observation<'static> {
    let mut zones = vec![(None, TimeZone::try_system().unwrap_or(TimeZone::UTC))];
    for name in names {
        if let Ok(zone) = DateTimeParser::new().parse_time_zone(&name) {
            zones.push((Some(name), zone));
        }
    }
    Observation::TimeZones(zones)
}

/// For a ledger that has just been loaded.
pub fn hand_over(ledger: &mut Ledger, now: Timestamp) {
    ledger.observe(read(views::missing_time_zones(ledger)), now);
}
