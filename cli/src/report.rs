//! `gpupower report`.

use api::calls::ShowUsage;
use clap::{Args, ValueEnum};
use host::node_files::NodeFiles;
use host::system::now;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use libpower::run::{GroupId, Run};
use libpower::units::Timestamp;
use libpower::usage::{Grouping, Interval, Row, Usage, UsageReport};

use crate::display::{local_time, or_dash, printable};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::table;
use crate::values::past_time;

const NO_NAME: &str = "(none)";
const IDLE: &str = "(idle)";

#[derive(Clone, Copy, ValueEnum)]
enum By {
    Account,
    User,
    Pool,
    /// The profiles that jobs asked for; each combination has its own row
    Profile,
    Node,
}

impl By {
    fn grouping(self) -> (Grouping, &'static str) {
        match self {
            By::Account => (Grouping::Account, "account"),
            By::User => (Grouping::User, "user"),
            By::Pool => (Grouping::Pool, "pool"),
            By::Profile => (Grouping::Profile, "profile"),
            By::Node => (Grouping::Node, "node"),
        }
    }
}

#[derive(Args)]
pub struct ReportArgs {
    /// What each row is for
    #[arg(long, default_value = "account", ignore_case = true)]
    by: By,
    /// From this time: 2026-11-30, 2026-11-30T14:00, 14:00, or 2h ago as 2h [default: the start of the history]
    #[arg(long, value_name = "TIME", value_parser = past_time, allow_hyphen_values = true)]
    since: Option<Timestamp>,
    /// Up to this time, and not including it [default: now]
    #[arg(long, value_name = "TIME", value_parser = past_time, allow_hyphen_values = true)]
    until: Option<Timestamp>,
    /// One calendar month in the local time zone, such as 2026-11
    #[arg(long, value_name = "YYYY-MM", conflicts_with_all = ["since", "until"],
        value_parser = |text: &str| month(text, &TimeZone::system()).ok_or("write a year and a month, such as 2026-11"))]
    month: Option<Interval>,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

fn month(text: &str, zone: &TimeZone) -> Option<Interval> {
    let (year, month) = text.trim().split_once('-')?;
    let year = year.parse().ok().filter(|year| *year >= 1970)?;
    let first = Date::new(year, month.parse().ok()?, 1).ok()?;
    Some(Interval {
        from: midnight(first, zone)?,
        until: midnight(first.last_of_month().tomorrow().ok()?, zone)?,
    })
}

fn midnight(day: Date, zone: &TimeZone) -> Option<Timestamp> {
    let instant = day.to_zoned_datetime(zone.clone()).ok()?.timestamp();
    Some(Timestamp(instant.as_millisecond().max(0) as u64))
}

pub fn run(source: &Source, args: ReportArgs, json: bool) -> Result<Outcome, Failure> {
    if args.csv && json {
        return Err(Failure::bad_input("choose one of --csv and --json"));
    }
    let window = args.month.unwrap_or(Interval {
        from: args.since.unwrap_or_default(),
        until: args.until.unwrap_or_else(now),
    });
    if window.from >= window.until {
        return Err(Failure::BadInput(format!(
            "the report would start at {} and end at {}; --since must be before --until",
            local_time(window.from),
            local_time(window.until)
        )));
    }
    let (by, heading) = args.by.grouping();
    let mut report = if source.has_server() {
        source.call(&ShowUsage { by, window })?
    } else {
        of_this_machine(source, Usage::new(by, window, None))?
    };
    report.notices.extend(gaps(&report));
    if !args.csv {
        return Ok(Outcome::new(&report, as_text(&report, heading)));
    }
    for notice in &report.notices {
        eprintln!("gpupower: {}", printable(notice));
    }
    let text = as_csv(&report, heading).map_err(Failure::bad_input)?;
    Ok(Outcome::new(&report, text))
}

fn of_this_machine(source: &Source, mut usage: Usage) -> Result<UsageReport, Failure> {
    let runs = source.local_runs(NodeFiles::all_allocations)?;
    let now = now();
    for (id, (run, allocations)) in (0..).map(GroupId).zip(runs) {
        usage.add_run(&Run { id, ..run }, &allocations, now);
    }
    let mut report = usage.finish();
    report.idle = None;
    report.notices.push(
        "there is no server, so this has only the records that you can read on this machine, and \
         idle energy was not measured"
            .to_owned(),
    );
    Ok(report)
}

fn gaps(report: &UsageReport) -> Vec<String> {
    let mut gaps = Vec::new();
    if !report.total.energy_complete {
        let gap = "some jobs' energy was not measured, or not yet, and is left out; `gpupower job \
                   ID` says why";
        gaps.push(gap.to_owned());
    }
    if let Some(idle) = &report.idle
        && !idle.energy_complete
    {
        let mut gap = "idle energy was not measured".to_owned();
        if idle.energy_kwh.is_some() {
            let percent = 100.0 * idle.unmeasured_gpu_hours / idle.gpu_hours;
            gap += &format!(" for {percent:.1}% of the idle time");
        }
        gaps.push(gap + "; that takes gpupowerd, and `gpupower-hook agent` on each node");
    }
    gaps
}

/// Two decimals, or as many more as a small figure needs to show.
fn figure(value: f64) -> String {
    let decimals = match value {
        0.0 | 0.1.. => 2,
        0.001.. => 4,
        _ => 6,
    };
    format!("{value:.decimals$}")
}

fn measured(value: Option<f64>, is_complete: bool) -> String {
    match value {
        Some(value) if is_complete => figure(value),
        Some(value) => format!(">={}", figure(value)),
        None => "missing".to_owned(),
    }
}

fn name_of(row: &Row) -> &str {
    row.name.as_deref().unwrap_or(NO_NAME)
}

fn cells(name: &str, row: &Row) -> [String; 7] {
    [
        printable(name),
        row.jobs.to_string(),
        figure(row.gpu_hours),
        measured(row.energy_kwh, row.energy_complete),
        or_dash(row.mean_power_w.map(|watts| format!("{watts:.0}"))),
        measured(row.throttled_hours, row.throttled_complete),
        figure(row.unmeasured_gpu_hours),
    ]
}

fn as_text(report: &UsageReport, heading: &str) -> String {
    let mut rows = Vec::from_iter(report.rows.iter().map(|row| cells(name_of(row), row)));
    rows.push(cells("(all jobs)", &report.total));
    if let Some(idle) = &report.idle {
        // Idle GPUs have no jobs, and are not throttled.
        let [name, _, hours, kwh, mean, _, unmeasured] = cells(IDLE, idle);
        rows.push([name, "-".into(), hours, kwh, mean, "-".into(), unmeasured]);
    }
    let heading = heading.to_uppercase();
    let header = [
        &heading,
        "JOBS",
        "GPU-HOURS",
        "KWH",
        "MEAN-W",
        "THROTTLED-HOURS",
        "UNMEASURED-HOURS",
    ];
    // `table` takes a column with words in it for text, which it aligns to the left.
    let mut header = header.map(str::to_owned);
    for column in [3, 5] {
        let widths = rows.iter().chain([&header]).map(|row| row[column].len());
        let width = widths.max().unwrap_or(0);
        for row in rows.iter_mut().chain([&mut header]) {
            row[column] = format!("{:>width$}", row[column]);
        }
    }
    let since = match report.since_ms {
        Timestamp(0) => "the start of the history".to_owned(),
        since => local_time(since),
    };
    let mut text = format!("From {since} to {}\n\n", local_time(report.until_ms));
    text += &table(header.each_ref().map(String::as_str), rows);
    if !report.notices.is_empty() {
        text.push('\n');
    }
    for notice in &report.notices {
        text += &format!("Note: {}\n", printable(notice));
    }
    text
}

/// A spreadsheet takes a cell that starts with an apostrophe for text.
fn spreadsheet_text(name: &str) -> String {
    let name = printable(name);
    let mut text = String::new();
    // Where the list separator is a semicolon, a cell starts after each.
    for cell in name.split_inclusive(';') {
        let start = cell.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        if start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) {
            text.push('\'');
        }
        text += cell;
    }
    text
}

fn number(value: Option<f64>) -> String {
    value.map(|value| format!("{value:.6}")).unwrap_or_default()
}

/// There is no row of totals, so that a column adds up. A missing figure is an empty cell.
fn as_csv(report: &UsageReport, heading: &str) -> Result<String, Box<dyn std::error::Error>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record([
        heading,
        "jobs",
        "gpu_hours",
        "energy_kwh",
        "energy_complete",
        "unmeasured_gpu_hours",
        "mean_power_w",
        "throttled_hours",
        "throttled_complete",
    ])?;
    let named = report.rows.iter().map(|row| (name_of(row), row));
    for (name, row) in named.chain(report.idle.iter().map(|idle| (IDLE, idle))) {
        writer.write_record([
            spreadsheet_text(name),
            row.jobs.to_string(),
            number(Some(row.gpu_hours)),
            number(row.energy_kwh),
            row.energy_complete.to_string(),
            number(Some(row.unmeasured_gpu_hours)),
            number(row.mean_power_w),
            number(row.throttled_hours),
            row.throttled_complete.to_string(),
        ])?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_follows_the_local_clock() {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let utc = |time: Timestamp| jiff::Timestamp::from_millisecond(time.0 as i64).unwrap();
        for (text, from, until) in [
            ("2026-10", "2026-09-30T22:00:00Z", "2026-10-31T23:00:00Z"),
            ("2026-12", "2026-11-30T23:00:00Z", "2026-12-31T23:00:00Z"),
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

    #[test]
    fn no_name_becomes_a_formula() {
        for (name, expected) in [
            ("=1+1", "'=1+1"),
            ("+1", "'+1"),
            ("-1", "'-1"),
            (" @sum(a1)", "' @sum(a1)"),
            ("\t=1", "\\t=1"),
            ("a\r\n=1", "a\\r\\n=1"),
            ("a;=1", "a;'=1"),
            ("ml-team", "ml-team"),
        ] {
            assert_eq!(spreadsheet_text(name), expected);
        }
    }
}
