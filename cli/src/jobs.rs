//! `gpupower job` and `gpupower jobs`.

use clap::Args;
use dps::JobStatus;
use host::system::{effective_uid, now, user_name};
use libpower::counters::Gap;
use libpower::hostlist::fold;
use libpower::job::{Job, JobName};
use libpower::pool::DEFAULT_POOL;
use libpower::profile::ProfileSet;
use libpower::run::{GpuReport, Run, RunFilter, RunReport, RunState};
use libpower::units::Timestamp;
use serde_json::json;

use crate::display::{energy, list, local_time, or_dash, printable, seconds, watts};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table, table_of};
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

pub fn show(source: &Source, args: JobArgs, json: bool) -> Result<Outcome, Failure> {
    let Some(report) = latest_run(source, args.id, !args.timeline && !json)? else {
        let mut job = format!("job {}", args.id);
        if !source.has_server() {
            job += " on this machine (there is no server, so ask on one of its nodes)";
        }
        let message = format!("no record of {job}: it has not started, or it had no GPUs");
        return Err(Failure::Refused(message));
    };
    let mut text = heading(&report);
    if !report.gpus.is_empty() {
        text += &format!("\n{}", gpu_table(&report.gpus));
    }
    if args.timeline {
        text += &format!("\n{}", timeline_table(&report.gpus));
    }
    let mut notes = String::new();
    for notice in &report.notices {
        notes += &format!("Note: {}\n", printable(notice));
    }
    if report.gpus.iter().any(|gpu| gpu.shared) {
        notes += "Note: a shared GPU's figures are those of the whole GPU\n";
    }
    if !notes.is_empty() {
        text += &format!("\n{notes}");
    }
    Ok(Outcome::new(&report, text))
}

/// Without the server, only Slurm knows of a run that DPS refused, or that ran on other machines.
fn latest_run(
    source: &Source,
    job: JobName,
    only_latest_period: bool,
) -> Result<Option<RunReport>, Failure> {
    let recorded = source.job(job, only_latest_period);
    if source.config.dps.is_some()
        && let Some(noted) = noted_run(source, job)
    {
        return Ok(Some(match recorded {
            Ok(Some(report)) if report.restart_count >= noted.restart_count => report,
            _ => noted,
        }));
    }
    recorded
}

/// What PrologSlurmctld left with the job in Slurm.
fn noted_run(source: &Source, job: JobName) -> Option<RunReport> {
    let slurm = source.slurm();
    let (id, alias) = match job {
        JobName::Plain(id) => (id, None),
        alias => (slurm.resolve(alias).ok()??, Some(alias)),
    };
    let status = JobStatus::ask(&slurm, id).ok()??;
    if ![0, status.uid].contains(&effective_uid()) {
        return None;
    }
    let note = status.note?;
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
        let notices = &mut report.notices;
        notices.extend(report.dps.iter().filter_map(|dps| dps.notice()));
        notices.push("this is from Slurm alone; the job's nodes have its GPUs' figures".to_owned());
        if !status.is_running {
            report.state = RunState::Ended;
        }
    }
    Some(report)
}

fn shown_id(report: &RunReport) -> String {
    let plain = JobName::Plain(report.job_id);
    report.alias.unwrap_or(plain).to_string()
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
    let mut parts = report.requested_profiles.clone();
    parts.extend(report.requested_cap.map(|cap| format!("cap {cap}")));
    if report.strict {
        parts.push("strict".to_owned());
    }
    if parts.is_empty() {
        "none".to_owned()
    } else {
        parts.join(", ")
    }
}

fn total_energy(report: &RunReport) -> String {
    if report.energy_j.is_none() && report.energy_at_least_j > 0.0 {
        return format!("at least {}", energy(report.energy_at_least_j));
    }
    or_dash(report.energy_j.map(energy))
}

fn heading(report: &RunReport) -> String {
    let mut text = format!("Job {}", shown_id(report));
    if let Some(name) = &report.name {
        text += &format!(" ({})", printable(name));
    }
    text += &format!(" of {}", printable(&report.user));
    if let Some(account) = &report.account {
        text += &format!(", account {}", printable(account));
    }
    text += &format!(": {}\n", state(report));
    text += &format!("Started:    {}", local_time(report.started_ms));
    if report.ended_ms.is_some() || report.state == RunState::Running {
        let length = report.ended_ms.unwrap_or_else(now).since(report.started_ms);
        text += &format!(", for {}", seconds(length.as_secs_f64()));
    }
    text += &format!("\nRequested:  {}\n", requested(report));
    if let Some(request) = &report.changed_to {
        text += &format!("Changed to: {request}\n");
    }
    if let Some(pool) = &report.pool
        && pool != DEFAULT_POOL
    {
        text += &format!("Pool:       {}\n", printable(pool));
    }
    if let Some(dps) = &report.dps {
        text += &format!("DPS:        {}\n", printable(&dps.to_string()));
    }
    match &report.refusal {
        Some(reason) => text + &format!("Refused:    {}\n", printable(reason)),
        None => text + &format!("Energy:     {}\n", total_energy(report)),
    }
}

fn gpu_energy(gpu: &GpuReport) -> String {
    let measured = match gpu.energy_gap {
        None => or_dash(gpu.energy_j.map(energy)),
        Some(Gap::Pending) => "not read yet".to_owned(),
        Some(Gap::Missing) => "missing".to_owned(),
        Some(Gap::Late) => "partial".to_owned(),
        Some(Gap::Reset) => "counter reset".to_owned(),
    };
    let shared = if gpu.shared { " (shared)" } else { "" };
    if gpu.energy_is_of_module {
        return format!("{measured} (module){shared}");
    }
    measured + shared
}

fn gpu_table(gpus: &[GpuReport]) -> String {
    let columns: [Column<GpuReport>; 9] = [
        ("NODE", |gpu| gpu.node.clone()),
        ("GPU", |gpu| gpu.index.to_string()),
        ("MODEL", |gpu| gpu.model.clone()),
        ("ENFORCED", |gpu| list(&gpu.enforced_profiles)),
        ("TARGET", |gpu| or_dash(gpu.target_w)),
        ("LIMIT", |gpu| or_dash(gpu.limit_w)),
        ("ENERGY", gpu_energy),
        ("MEAN", |gpu| watts(gpu.mean_power_w)),
        ("THROTTLED", |gpu| or_dash(gpu.throttled_s.map(seconds))),
    ];
    table_of(gpus, columns)
}

fn settings_over_time(gpu: &GpuReport) -> impl Iterator<Item = impl PartialEq> {
    let periods = gpu.timeline.iter();
    periods.map(|it| (it.limit_w, &it.enforced_profiles, &it.reason, it.step))
}

/// GPUs of one node that went through the same limits share their rows.
fn timeline_table(gpus: &[GpuReport]) -> String {
    let mut rows = Vec::new();
    for alike in
        gpus.chunk_by(|a, b| a.node == b.node && settings_over_time(a).eq(settings_over_time(b)))
    {
        let indices = Vec::from_iter(alike.iter().map(|gpu| gpu.index));
        for (at, period) in alike[0].timeline.iter().enumerate() {
            let joules: Option<f64> = alike.iter().map(|gpu| gpu.timeline[at].energy_j).sum();
            rows.push([
                alike[0].node.clone(),
                list(&indices),
                local_time(period.from_ms),
                seconds(period.duration_s),
                or_dash(period.step),
                or_dash(period.limit_w),
                list(&period.enforced_profiles),
                or_dash(joules.map(energy)),
                period.reason.clone(),
            ]);
        }
    }
    let header = [
        "NODE", "GPUS", "FROM", "FOR", "STEP", "LIMIT", "PROFILES", "ENERGY", "WHY",
    ];
    table(header, rows)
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
    for gpu in jobs.iter_mut().flat_map(|job| &mut job.gpus) {
        gpu.timeline.clear();
    }
    let columns: [Column<RunReport>; 9] = [
        ("JOB", shown_id),
        ("USER", |job| job.user.clone()),
        ("ACCOUNT", |job| or_dash(job.account.as_ref())),
        ("STARTED", |job| local_time(job.started_ms)),
        ("STATE", state),
        ("NODES", |job| job.nodes.clone()),
        ("GPUS", |job| job.gpus.len().to_string()),
        ("REQUESTED", requested),
        ("ENERGY", total_energy),
    ];
    let mut text = table_of(&jobs, columns);
    if has_more {
        text += "There are older runs too: raise --limit, or narrow the search.\n";
    }
    let answer = json!({"jobs": jobs, "has_more": has_more});
    Ok(Outcome::new(&answer, text))
}
