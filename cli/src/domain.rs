//! `gpupower domain`: cuts of a domain's limit.

use std::time::Duration;

use api::calls::{CutDomain, ListCuts, ResetDomain};
use clap::{Args, Subcommand};
use jiff::civil::Time;
use jiff::fmt::temporal::DateTimePrinter;
use jiff::tz::TimeZone;
use jiff::{ToSpan, ZonedDateTime};
use libpower::protocol::settings::{Cut, CutId, CutView, Recurrence, Weekdays};
use libpower::span::Span;
use libpower::units::{Amount, Timestamp};
use serde_json::json;

use crate::display::{local_time, or_dash, printable, watts};
use crate::operation::perform;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table_of};
use crate::values::future_time;

/// A time of day that passed no longer ago than this means today.
const JUST_PASSED: Duration = Duration::from_secs(3600);

#[derive(Subcommand)]
pub enum DomainCommand {
    /// Lower a domain's limit, now, later or on given days of every week; the lowest cut holds
    Set(SetArgs),
    /// List the cuts, the one in force first
    List {
        /// Only this domain's
        name: Option<String>,
    },
    /// Drop a domain's cuts, scheduled ones too, or only one of them
    Reset {
        name: String,
        /// Only this cut, by the id that `domain list` shows
        #[arg(long, value_name = "ID")]
        cut: Option<u64>,
        /// Change nothing, and list the cuts that would be dropped
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub struct SetArgs {
    name: String,
    /// Watts (5kW), or a share of the topology's limit (75%)
    #[arg(long)]
    limit: Amount,
    /// When the cut starts: 2026-11-30T14:00, 14:00 or +30m [default: now]
    #[arg(long, value_name = "TIME", value_parser = start)]
    at: Option<Start>,
    /// How long it lasts, such as 2h [default: until reset]
    #[arg(long = "for", value_name = "LENGTH")]
    length: Option<Span>,
    /// Repeat it on these days, in local time: mon-fri, sat,sun or day. It needs --at and --for
    #[arg(long, value_name = "DAYS", requires = "at", requires = "length")]
    every: Option<Weekdays>,
    /// Change nothing, and show who would lose how much
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy)]
struct Start {
    /// The next time that fits.
    next: Timestamp,
    /// Present if no more than this was given.
    time_of_day: Option<Time>,
}

fn start(text: &str) -> Result<Start, &'static str> {
    let has_no_date = text
        .chars()
        .all(|c| c.is_ascii_digit() || ": .".contains(c));
    Ok(Start {
        next: future_time(text)?,
        time_of_day: text.trim().parse().ok().filter(|_| has_no_date),
    })
}

pub fn run(source: &Source, command: DomainCommand) -> Result<Outcome, Failure> {
    match command {
        DomainCommand::Set(args) => set(source, args),
        DomainCommand::List { name } => list(source, name),
        DomainCommand::Reset { name, cut, dry_run } => {
            let call = ResetDomain {
                domain: name,
                cut: cut.map(CutId),
                dry_run,
            };
            perform(source, &call)
        }
    }
}

fn set(source: &Source, args: SetArgs) -> Result<Outcome, Failure> {
    let mut cut = Cut::new(&args.name, args.limit);
    match (args.at, args.length, args.every) {
        (Some(at), Some(length), Some(days)) => repeat(&mut cut, at, length, days),
        (Some(at), length, _) => {
            let from = first_start(at, length, &ZonedDateTime::now());
            cut.from_ms = from;
            cut.until_ms = length.map(|length| from + length.0);
        }
        (None, length, _) => cut.length_ms = length.map(|length| length.0.as_millis() as u64),
    }
    let dry_run = args.dry_run;
    perform(source, &CutDomain { cut, dry_run })
}

/// Someone who is a little late for a cut means today's, as long as some of it is left.
fn first_start(at: Start, length: Option<Span>, now: &ZonedDateTime) -> Timestamp {
    let grace = length.map_or(JUST_PASSED, |length| length.0.min(JUST_PASSED));
    let Some(time) = at.time_of_day else {
        return at.next;
    };
    let just_passed = now.timestamp() - grace..=now.timestamp();
    for day in [now.date(), now.date().saturating_sub(1.day())] {
        if let Ok(start) = now.time_zone().to_timestamp(day.to_datetime(time))
            && just_passed.contains(&start)
        {
            return Timestamp(start.as_millisecond() as u64);
        }
    }
    at.next
}

/// A start with a date gives the time of day, and no window starts before it.
fn repeat(cut: &mut Cut, at: Start, length: Span, days: Weekdays) {
    let zone = TimeZone::try_system().unwrap_or(TimeZone::UTC);
    let time = at.time_of_day.unwrap_or_else(|| {
        let seconds = at.next.0 / 1000;
        cut.from_ms = Timestamp(seconds * 1000);
        let first = jiff::Timestamp::from_second(seconds as i64).unwrap_or_default();
        zone.to_datetime(first).time()
    });
    let format = if time.second() == 0 { "%H:%M" } else { "%T" };
    cut.every = Some(Recurrence {
        days,
        at: time.strftime(format).to_string(),
        length_ms: length.0.as_millis() as u64,
        // A copied /etc/localtime has no name, and the server's own zone then counts.
        time_zone: DateTimePrinter::new().time_zone_to_string(&zone).ok(),
    });
}

fn list(source: &Source, domain: Option<String>) -> Result<Outcome, Failure> {
    let cuts = source.call(&ListCuts { domain })?;
    let columns: [Column<CutView>; 7] = [
        ("ID", |view| view.id.to_string()),
        ("DOMAIN", |view| printable(&view.cut.domain)),
        ("LIMIT", limit),
        ("FROM", |view| local_time(view.cut.from_ms)),
        ("UNTIL", until),
        ("STATE", |view| state(view).to_owned()),
        ("REPEATS", |view| {
            printable(&or_dash(view.cut.every.as_ref()))
        }),
    ];
    let text = if cuts.is_empty() {
        "There are no cuts.".to_owned()
    } else {
        table_of(&cuts, columns)
    };
    Ok(Outcome::new(&json!({"cuts": cuts}), text))
}

/// One line of `gpupower status`.
pub fn cut_line(view: &CutView) -> String {
    let (domain, from) = (&view.cut.domain, local_time(view.cut.from_ms));
    let (limit, until, state) = (limit(view), until(view), state(view));
    let id = view.id;
    let mut line = format!("{domain} to {limit} from {from} until {until}: cut {id}, {state}");
    if let Some(every) = &view.cut.every {
        line += &format!(", {every}");
    }
    line
}

fn limit(view: &CutView) -> String {
    let watts = watts(Some(view.limit_w));
    match view.cut.limit {
        Amount::Watts(_) => watts,
        share => format!("{share} ({watts})"),
    }
}

fn until(view: &CutView) -> String {
    view.cut.until_ms.map_or("reset".to_owned(), local_time)
}

fn state(view: &CutView) -> &'static str {
    if view.is_lowest {
        "in force"
    } else if view.in_force {
        "begun, but a lower limit holds"
    } else {
        "scheduled"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_day_that_has_just_passed_means_today_while_some_of_the_cut_is_left() {
        let now: ZonedDateTime = "1970-01-02T00:42+00:00[+00:00]".parse().unwrap();
        let next = Timestamp(1);
        for (time, length, expected) in [
            ("00:00", Some("4h"), Timestamp(86_400_000)),
            ("23:50", None, Timestamp(85_800_000)),
            ("00:00", Some("30m"), next),
            ("23:00", Some("4h"), next),
        ] {
            let at = Start {
                next,
                ..start(time).unwrap()
            };
            let length = length.map(|length| length.parse().unwrap());
            assert_eq!(first_start(at, length, &now), expected, "{time}");
        }
        assert_eq!(start("2027-01-04T16:00").unwrap().time_of_day, None);
    }
}
