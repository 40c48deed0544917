//! `gpupower report`.

mod compare;
mod month;
mod pilot;
mod usage;

use clap::{Args, ValueEnum};
use host::system::now;
use libpower::units::Timestamp;
use libpower::usage::{Grouping, Interval, RunFilter, UsageQuery};

use crate::csv_output::refuse_both_formats;
use crate::display::local_time;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::values::past_time;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum By {
    Account,
    User,
    Pool,
    Qos,
    Partition,
    /// The GPU model
    #[value(alias = "gpu-model", alias = "gpu")]
    Model,
    /// The profiles that jobs asked for; each combination has its own row
    Profile,
    /// The power cap that jobs asked for
    Cap,
    Node,
}

impl By {
    fn grouping(self) -> (Grouping, &'static str) {
        match self {
            By::Account => (Grouping::Account, "account"),
            By::User => (Grouping::User, "user"),
            By::Pool => (Grouping::Pool, "pool"),
            By::Qos => (Grouping::Qos, "qos"),
            By::Partition => (Grouping::Partition, "partition"),
            By::Model => (Grouping::Model, "model"),
            By::Profile => (Grouping::Profile, "profile"),
            By::Cap => (Grouping::Cap, "cap"),
            By::Node => (Grouping::Node, "node"),
        }
    }
}

#[derive(Args)]
pub struct ReportArgs {
    /// What each row is for: one key, or two such as account,user
    #[arg(long, default_value = "account", ignore_case = true, value_delimiter = ',', conflicts_with_all = ["pilot", "compare"])]
    by: Vec<By>,
    /// Only this account's jobs, and those of its sub-accounts
    #[arg(short = 'A', long)]
    account: Option<String>,
    /// Only this user's jobs
    #[arg(short, long)]
    user: Option<String>,
    /// Count sub-accounts under their top accounts, or under the accounts directly beneath --account
    #[arg(long, alias = "rollup", conflicts_with_all = ["pilot", "compare"])]
    roll_up: bool,
    /// Add the GPU-hours of GPUs that jobs held and hardly used
    #[arg(long, conflicts_with_all = ["pilot", "compare"])]
    idle: bool,
    /// Show what a pilot in observe mode has measured, and what the budget would have done
    #[arg(long, conflicts_with_all = ["account", "user", "compare", "csv"])]
    pilot: bool,
    /// Compare runs of the same name on the same GPUs, with and without a profile or a cap
    #[arg(long, conflicts_with = "csv")]
    compare: bool,
    /// From this time: 2026-11-30, 2026-11-30T14:00, 14:00, or 2h ago as 2h [default: the start of the history]
    #[arg(long, value_name = "TIME", value_parser = past_time, allow_hyphen_values = true)]
    since: Option<Timestamp>,
    /// Up to this time, and not including it [default: now]
    #[arg(long, value_name = "TIME", value_parser = past_time, allow_hyphen_values = true)]
    until: Option<Timestamp>,
    /// One calendar month in the local time zone: 2026-11, last or this
    #[arg(long, value_name = "MONTH", conflicts_with_all = ["since", "until"], value_parser = month::parse)]
    month: Option<Interval>,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

pub fn run(source: &Source, args: ReportArgs, json: bool) -> Result<Outcome, Failure> {
    refuse_both_formats(args.csv, json)?;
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
    if args.pilot {
        return pilot::run(source, window);
    }
    if args.compare {
        let filter = RunFilter {
            user: args.user,
            account: args.account,
            since_ms: Some(window.from),
            until_ms: Some(window.until),
            ..RunFilter::default()
        };
        return compare::run(source, filter, window);
    }
    let (by, then_by) = match args.by[..] {
        [by] => (by, None),
        [by, then_by] if by != then_by => (by, Some(then_by)),
        _ => {
            return Err(Failure::bad_input(
                "--by takes one key or two different ones, such as account,user",
            ));
        }
    };
    let query = UsageQuery {
        by: by.grouping().0,
        then_by: then_by.map(|by| by.grouping().0),
        window,
        account: args.account,
        user: args.user,
        roll_up: args.roll_up,
        with_waste: args.idle,
    };
    let headings = Vec::from_iter(args.by.iter().map(|by| by.grouping().1));
    usage::run(source, query, &headings, args.csv)
}

fn title(window: Interval) -> String {
    let since = match window.from {
        Timestamp(0) => "the start of the history".to_owned(),
        since => local_time(since),
    };
    format!("From {since} to {}\n\n", local_time(window.until))
}
