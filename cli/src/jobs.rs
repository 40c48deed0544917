//! `gpupower job` and `gpupower jobs`.

use clap::Args;
use dps::JobStatus;
use host::system::{effective_uid, now, user_name};
use libpower::hostlist::fold;
use libpower::job::{Job, JobName};
use libpower::meter::Gap;
use libpower::pool::DEFAULT_POOL;
use libpower::profile::ProfileSet;
use libpower::run::{GpuReport, Run, RunFilter, RunReport, RunState};
use libpower::units::Timestamp;
use serde_json::json;

use crate::display::{energy, list, local_time, or_dash, printable, seconds, watts};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::table;
use crate::values::past_time;

#[derive(Args)]
pub struct JobArgs {
    /// 123, the array task 123_4, or the heterogeneous part 123+1
    id: JobName,
    /// Also list every limit that the job ran under, for how long and why
    #[arg(long)]
    timeline: bool,
}

#[derive(Args)]
pub struct JobsArgs {
    /// Only this user's jobs
    #[arg(short, long)]
    user: Option<String>,
    /// Only this account's jobs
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
    /// The most runs to list, newest first
    #[arg(long, default_value_t = 1000, value_name = "N")]
    limit: u32,
}

pub fn show(source: &Source, args: JobArgs) -> Result<Outcome, Failure> {
    let place = if source.has_server() {
        ""
    } else {
        " on this machine (there is no server, so ask on one of its nodes)"
    };
    let missing = || {
        Failure::Refused(format!(
            "no record of job {}{place}: it has not started, or it had no GPUs",
            args.id
        ))
    };
    let report = latest_run(source, args.id)?.ok_or_else(missing)?;
    let mut text = heading(&report);
    if !report.gpus.is_empty() {
        text += &format!("\n{}", gpu_table(&report.gpus));
    }
    if args.timeline {
        text += &format!("\n{}", timeline_table(&report.gpus));
    }
    let shared = report
        .gpus
        .iter()
        .any(|gpu| gpu.shared)
        .then_some("a shared GPU's figures are those of the whole GPU");
    let notes: String = report
        .notices
        .iter()
        .map(String::as_str)
        .chain(shared)
        .map(|note| format!("Note: {}\n", printable(note)))
        .collect();
    if !notes.is_empty() {
        text += &format!("\n{notes}");
    }
    Ok(Outcome::new(&report, text))
}

/// Without the server, only Slurm knows of a run that DPS refused, or that ran on other machines.
fn latest_run(source: &Source, job: JobName) -> Result<Option<RunReport>, Failure> {
    let recorded = source.job(job);
    let noted = source
        .config
        .dps
        .as_ref()
        .and_then(|_| noted_run(source, job));
    match (recorded, noted) {
        (Ok(Some(report)), Some(noted)) if report.restart_count >= noted.restart_count => {
            Ok(Some(report))
        }
        (recorded, None) => recorded,
        (_, noted) => Ok(noted),
    }
}

/// What PrologSlurmctld left with the job in Slurm.
fn noted_run(source: &Source, job: JobName) -> Option<RunReport> {
    let slurm = source.slurm();
    let (id, alias) = match job {
        JobName::Plain(id) => (id, None),
        alias => (slurm.resolve(alias).ok()??, Some(alias)),
    };
    let status = JobStatus::ask(&slurm, id).ok()??;
    let note = status
        .note
        .filter(|_| [0, status.uid].contains(&effective_uid()))?;
    let settings = note.outcome.settings.clone().unwrap_or_default();
    let run = Run {
        job: Job {
            id,
            restart_count: note.restart_count,
            uid: status.uid,
            user: user_name(status.uid),
            ..Job::default()
        },
        alias,
        request: note.request,
        bundle: settings.bundle,
        priority: settings.priority,
        started: note.at_ms,
        refusal: note.outcome.refusal(&note.request),
        dps: Some(note.outcome),
        ..Run::default()
    };
    let mut report = RunReport::new(run, Vec::new(), now());
    if report.refusal.is_none() {
        report.nodes = fold(&status.nodes);
        report
            .notices
            .extend(report.dps.iter().filter_map(|dps| dps.notice()));
        report
            .notices
            .push("this is from Slurm alone; the job's nodes have its GPUs' figures".to_owned());
        if !status.is_running {
            report.state = RunState::Ended;
        }
    }
    Some(report)
}

fn shown_id(report: &RunReport) -> String {
    report
        .alias
        .unwrap_or(JobName::Plain(report.job_id))
        .to_string()
}

fn state(report: &RunReport) -> String {
    let state = match report.state {
        RunState::Running => "running",
        RunState::Ended => "ended",
        RunState::Refused => "refused",
    };
    format!("{state}{}", if report.starved { ", starved" } else { "" })
}

fn requested(report: &RunReport) -> String {
    let cap = report.requested_cap.map(|cap| format!("cap {cap}"));
    let parts: Vec<String> = report
        .requested_profiles
        .iter()
        .cloned()
        .chain(cap)
        .chain(report.strict.then(|| "strict".to_owned()))
        .collect();
    if parts.is_empty() {
        "none".to_owned()
    } else {
        parts.join(", ")
    }
}

fn total_energy(report: &RunReport) -> String {
    let lower_bound = || {
        (report.energy_at_least_j > 0.0)
            .then(|| format!("at least {}", energy(report.energy_at_least_j)))
    };
    or_dash(report.energy_j.map(energy).or_else(lower_bound))
}

fn heading(report: &RunReport) -> String {
    let name = report
        .name
        .as_deref()
        .map(|name| format!(" ({})", printable(name)))
        .unwrap_or_default();
    let account = report
        .account
        .as_deref()
        .map(|account| format!(", account {}", printable(account)))
        .unwrap_or_default();
    let until = report
        .ended_ms
        .or_else(|| (report.state == RunState::Running).then(now));
    let length = until.map(|until| {
        format!(
            ", for {}",
            seconds(until.since(report.started_ms).as_secs_f64())
        )
    });
    let mut text = format!(
        "Job {}{name} of {}{account}: {}\n",
        shown_id(report),
        printable(&report.user),
        state(report)
    );
    text += &format!(
        "Started:    {}{}\n",
        local_time(report.started_ms),
        length.unwrap_or_default()
    );
    text += &format!("Requested:  {}\n", requested(report));
    text.extend(
        report
            .changed_to
            .iter()
            .map(|request| format!("Changed to: {request}\n")),
    );
    text.extend(
        report
            .pool
            .iter()
            .filter(|pool| *pool != DEFAULT_POOL)
            .map(|pool| format!("Pool:       {}\n", printable(pool))),
    );
    text.extend(
        report
            .dps
            .iter()
            .map(|dps| format!("DPS:        {}\n", printable(&dps.to_string()))),
    );
    match &report.refusal {
        Some(reason) => text + &format!("Refused:    {reason}\n"),
        None => text + &format!("Energy:     {}\n", total_energy(report)),
    }
}

fn gpu_table(gpus: &[GpuReport]) -> String {
    let row = |gpu: &GpuReport| {
        let measured = match gpu.energy_gap {
            None => or_dash(gpu.energy_j.map(energy)),
            Some(Gap::Pending) => "not read yet".to_owned(),
            Some(Gap::Missing) => "missing".to_owned(),
            Some(Gap::Late) => "partial".to_owned(),
            Some(Gap::Reset) => "counter reset".to_owned(),
        };
        [
            gpu.node.clone(),
            gpu.index.to_string(),
            gpu.model.clone(),
            list(&gpu.enforced_profiles),
            or_dash(gpu.target_w),
            or_dash(gpu.limit_w),
            measured
                + if gpu.energy_is_of_module {
                    " (module)"
                } else {
                    ""
                }
                + if gpu.shared { " (shared)" } else { "" },
            watts(gpu.mean_power_w),
            or_dash(gpu.throttled_s.map(seconds)),
        ]
    };
    table(
        [
            "NODE",
            "GPU",
            "MODEL",
            "ENFORCED",
            "TARGET",
            "LIMIT",
            "ENERGY",
            "MEAN",
            "THROTTLED",
        ],
        gpus.iter().map(row),
    )
}

/// GPUs of one node that went through the same limits share their rows.
fn timeline_table(gpus: &[GpuReport]) -> String {
    let course = |gpu: &GpuReport| {
        gpu.timeline
            .iter()
            .map(|period| {
                (
                    period.limit_w,
                    period.enforced_profiles.clone(),
                    period.reason.clone(),
                    period.step,
                )
            })
            .collect::<Vec<_>>()
    };
    let rows = gpus
        .chunk_by(|a, b| a.node == b.node && course(a) == course(b))
        .flat_map(|alike| {
            let indices = list(&alike.iter().map(|gpu| gpu.index).collect::<Vec<_>>());
            alike[0]
                .timeline
                .iter()
                .enumerate()
                .map(move |(at, period)| {
                    let joules = alike
                        .iter()
                        .map(|gpu| gpu.timeline[at].energy_j)
                        .sum::<Option<f64>>();
                    let (from, length) = (local_time(period.from_ms), seconds(period.duration_s));
                    [
                        alike[0].node.clone(),
                        indices.clone(),
                        from,
                        length,
                        or_dash(period.step),
                        or_dash(period.limit_w),
                        list(&period.enforced_profiles),
                        or_dash(joules.map(energy)),
                        period.reason.clone(),
                    ]
                })
        });
    table(
        [
            "NODE", "GPUS", "FROM", "FOR", "STEP", "LIMIT", "PROFILES", "ENERGY", "WHY",
        ],
        rows,
    )
}

pub fn search(source: &Source, args: JobsArgs) -> Result<Outcome, Failure> {
    let filter = RunFilter {
        user: args.user,
        account: args.account,
        profiles: args.profile.unwrap_or_default(),
        since_ms: args.since,
        until_ms: args.until,
    };
    let mut jobs = source.jobs(filter, args.limit.saturating_add(1))?;
    let has_more = jobs.len() > args.limit as usize;
    jobs.truncate(args.limit as usize);
    // Only `gpupower job` reads whole timelines.
    jobs.iter_mut()
        .flat_map(|job| &mut job.gpus)
        .for_each(|gpu| gpu.timeline.clear());
    let row = |job: &RunReport| {
        let (user, account) = (
            printable(&job.user),
            or_dash(job.account.as_deref().map(printable)),
        );
        [
            shown_id(job),
            user,
            account,
            local_time(job.started_ms),
            state(job),
            job.nodes.clone(),
            job.gpus.len().to_string(),
            requested(job),
            total_energy(job),
        ]
    };
    let mut text = table(
        [
            "JOB",
            "USER",
            "ACCOUNT",
            "STARTED",
            "STATE",
            "NODES",
            "GPUS",
            "REQUESTED",
            "ENERGY",
        ],
        jobs.iter().map(row),
    );
    if has_more {
        text += "There are older runs too: raise --limit, or narrow the search.\n";
    }
    Ok(Outcome::new(
        &json!({"jobs": jobs, "has_more": has_more}),
        text,
    ))
}
