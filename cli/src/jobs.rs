//! `gpupower jobs`.

use clap::{Args, ValueEnum};
use libpower::profile::ProfileSet;
use libpower::report::RunReport;
use libpower::text::figure;
use libpower::units::{Joules, Timestamp};
use libpower::usage::{RunFilter, RunOrder};
use serde_json::json;

use crate::csv_output::{csv, number, refuse_both_formats, spreadsheet_text};
use crate::display::{local_time, or_dash, seconds, watts};
use crate::history;
use crate::job::tables::state;
use crate::job::text::requested;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table_of_lists};
use crate::values::past_time;

#[derive(Clone, Copy, ValueEnum)]
enum Sort {
    #[value(alias = "started")]
    Start,
    #[value(alias = "duration")]
    Length,
    Gpus,
    Energy,
    /// The mean power of one GPU
    #[value(alias = "mean")]
    Power,
    /// The idle GPU-hours of GPUs that the job hardly used
    Wasted,
}

#[derive(Args)]
pub struct JobsArgs {
    /// Only this user's jobs
    #[arg(short, long)]
    user: Option<String>,
    /// Only this account's jobs, and those of its sub-accounts
    #[arg(short = 'A', long)]
    account: Option<String>,
    /// Only jobs that asked for these profiles
    #[arg(long, value_name = "LIST")]
    profile: Option<ProfileSet>,
    /// Only jobs that ran at or after this time: 2026-11-30, 2026-11-30T14:00, 14:00, or 2h ago as 2h
    #[arg(long, value_name = "TIME", value_parser = past_time, allow_hyphen_values = true)]
    since: Option<Timestamp>,
    /// Only jobs that started before this time
    #[arg(long, value_name = "TIME", value_parser = past_time, allow_hyphen_values = true)]
    until: Option<Timestamp>,
    /// Only jobs that held GPUs and hardly used them, by GPU-hours wasted
    #[arg(long)]
    idle: bool,
    /// List the largest of this first [default: start, so the newest first]
    #[arg(long, value_name = "KEY", ignore_case = true)]
    sort: Option<Sort>,
    /// Print CSV
    #[arg(long)]
    csv: bool,
    /// The most runs to list
    #[arg(long, default_value_t = 1000, value_name = "N")]
    limit: u32,
}

pub fn search(source: &Source, args: JobsArgs, json: bool) -> Result<Outcome, Failure> {
    refuse_both_formats(args.csv, json)?;
    let order = match args.sort {
        None if args.idle => RunOrder::Wasted,
        None | Some(Sort::Start) => RunOrder::Start,
        Some(Sort::Length) => RunOrder::Length,
        Some(Sort::Gpus) => RunOrder::Gpus,
        Some(Sort::Energy) => RunOrder::Energy,
        Some(Sort::Power) => RunOrder::Power,
        Some(Sort::Wasted) => RunOrder::Wasted,
    };
    let filter = RunFilter {
        user: args.user,
        account: args.account,
        profiles: args.profile.unwrap_or_default(),
        since_ms: args.since,
        until_ms: args.until,
        only_idle: args.idle,
        order,
    };
    let mut jobs = history::search(source, filter, args.limit.saturating_add(1))?;
    let has_more = jobs.len() > args.limit as usize;
    jobs.truncate(args.limit as usize);
    // Only `gpupower job` reads whole timelines.
    for gpu in jobs.iter_mut().flat_map(|job| &mut job.gpus) {
        gpu.timeline.clear();
    }
    let others = if order == RunOrder::Start {
        "older"
    } else {
        "more"
    };
    let more = has_more
        .then(|| format!("There are {others} runs too: raise --limit, or narrow the search."));
    let text = if args.csv {
        as_csv(&jobs, more.as_slice())?
    } else {
        as_text(&jobs, args.idle || order == RunOrder::Wasted) + &more.unwrap_or_default()
    };
    let answer = json!({"jobs": jobs, "has_more": has_more});
    Ok(Outcome::new(&answer, text))
}

fn cells(job: &RunReport, columns: &[Column<RunReport>]) -> Vec<String> {
    Vec::from_iter(columns.iter().map(|(_, cell)| cell(job)))
}

fn as_text(jobs: &[RunReport], with_waste: bool) -> String {
    let mut columns: Vec<Column<RunReport>> = vec![
        ("JOB", |job| job.shown_id().to_string()),
        ("NAME", |job| or_dash(job.name.as_ref())),
        ("USER", |job| job.user.clone()),
        ("ACCOUNT", |job| or_dash(job.account.as_ref())),
        ("STARTED", |job| local_time(job.started_ms)),
        ("LENGTH", |job| seconds(job.length_s)),
        ("STATE", state),
        ("NODES", |job| job.nodes.clone()),
        ("GPUS", |job| job.gpus.len().to_string()),
        ("REQUESTED", requested),
        ("ENERGY", |job| or_dash(job.energy_in_words())),
        ("MEAN", |job| watts(job.mean_power_w)),
    ];
    if jobs
        .iter()
        .any(|job| job.cost.is_some() || job.co2_kg.is_some())
    {
        columns.push(("BILL", |job| or_dash(job.bill_in_words())));
    }
    if with_waste {
        columns.push(("IDLE-GPUS", |job| job.idle_gpus.to_string()));
        columns.push(("WASTED-HOURS", |job| figure(job.wasted_gpu_hours)));
    }
    let header = Vec::from_iter(columns.iter().map(|(heading, _)| *heading));
    table_of_lists(&header, jobs.iter().map(|job| cells(job, &columns)))
}

fn text(value: &Option<String>) -> String {
    spreadsheet_text(value.as_deref().unwrap_or_default())
}

fn as_csv(jobs: &[RunReport], notices: &[String]) -> Result<String, Failure> {
    let columns: [Column<RunReport>; 22] = [
        ("job_id", |job| job.shown_id().to_string()),
        ("name", |job| text(&job.name)),
        ("user", |job| spreadsheet_text(&job.user)),
        ("account", |job| text(&job.account)),
        ("partition", |job| text(&job.partition)),
        ("qos", |job| text(&job.qos)),
        ("started", |job| local_time(job.started_ms)),
        ("length_s", |job| format!("{:.3}", job.length_s)),
        ("state", state),
        ("nodes", |job| spreadsheet_text(&job.nodes)),
        ("gpus", |job| job.gpus.len().to_string()),
        ("requested", requested),
        ("gpu_hours", |job| number(Some(job.gpu_hours))),
        ("energy_kwh", |job| {
            number(
                job.energy_in_words()
                    .map(|_| Joules(job.energy_at_least_j).kwh()),
            )
        }),
        ("energy_complete", |job| {
            (job.energy_j.is_some() && job.ended_ms.is_some()).to_string()
        }),
        ("mean_power_w", |job| number(job.mean_power_w)),
        ("slowed_s", |job| {
            number(Some(job.slowed.as_ref().map_or(0.0, |slowed| slowed.for_s)))
        }),
        ("idle_gpus", |job| job.idle_gpus.to_string()),
        ("wasted_gpu_hours", |job| number(Some(job.wasted_gpu_hours))),
        ("cost", |job| number(job.cost)),
        ("currency", |job| text(&job.terms.currency)),
        ("co2_kg", |job| number(job.co2_kg)),
    ];
    let header = columns.map(|(heading, _)| heading);
    csv(
        &header,
        jobs.iter().map(|job| cells(job, &columns)),
        notices,
    )
}
