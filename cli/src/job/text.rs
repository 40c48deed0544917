//! A job's report in words.

use libpower::pool::DEFAULT_POOL;
use libpower::report::{JobReport, RunReport, RunState};
use libpower::text::{count, join};
use libpower::units::Joules;

use super::tables::{self, state};
use crate::display::{local_time, notes, or_dash, printable, seconds};

pub fn requested(report: &RunReport) -> String {
    let mut parts = report.requested_profiles.clone();
    parts.extend(
        report
            .requested_bundle
            .iter()
            .map(|name| format!("bundle {name}")),
    );
    parts.extend(report.requested_cap.map(|cap| format!("cap {cap}")));
    parts.extend(
        report
            .requested_slowdown
            .iter()
            .map(|bound| format!("slowdown {bound}")),
    );
    if report.strict {
        parts.push("strict".to_owned());
    }
    if parts.is_empty() {
        "none".to_owned()
    } else {
        parts.join(", ")
    }
}

pub fn describe(job: &JobReport, with_timeline: bool) -> String {
    let report = &job.latest;
    let mut text = title(job);
    for (label, value) in facts(job) {
        text += &format!("{:<12}{}\n", format!("{label}:"), printable(&value));
    }
    if !job.tasks.is_empty() {
        text += &format!(
            "\n{}",
            tables::runs(&job.tasks, "TASK", |_, task| task.shown_id().to_string())
        );
    } else if !report.gpus.is_empty() {
        text += &format!("\n{}", tables::gpus(&report.gpus));
    }
    if !job.earlier_runs.is_empty() {
        let table = if job.tasks.is_empty() {
            tables::runs(&job.earlier_runs, "RUN", |at, _| (at + 1).to_string())
        } else {
            tables::runs(&job.earlier_runs, "TASK", |_, run| {
                run.shown_id().to_string()
            })
        };
        text += &format!("\nEarlier runs, which --run shows in full:\n{table}");
    }
    if with_timeline {
        text += &format!("\n{}", tables::timeline(&report.gpus));
    }
    let mut notices = report.notices.clone();
    if report.gpus.iter().any(|gpu| gpu.shared) {
        notices.push("a shared GPU's figures are those of the whole GPU".to_owned());
    }
    if job.tasks.is_empty()
        && report
            .gpus
            .iter()
            .any(|gpu| gpu.slowed.is_some() || gpu.throttled_s > Some(0.0))
    {
        notices.push(
            "SLOWED is the time with a limit beneath the target. THROTTLED is the time for \
             which a GPU drew all of a limit that gpupower set, even one that the job asked \
             for"
            .to_owned(),
        );
    }
    text + &notes(&notices)
}

/// The parts of a heterogeneous job each have their own options.
fn requested_by_all(job: &JobReport) -> String {
    let first = requested(&job.latest);
    if job.tasks.iter().all(|task| requested(task) == first) {
        return first;
    }
    let parts = job.tasks.iter();
    join(
        parts.map(|it| format!("{} for {}", requested(it), it.shown_id())),
        "; ",
    )
}

fn title(job: &JobReport) -> String {
    let report = &job.latest;
    let mut text = match report.step {
        Some(step) => format!("Step {}.{step}", report.shown_id()),
        None => format!("Job {}", report.shown_id()),
    };
    if let Some(name) = &report.name {
        text += &format!(" ({name})");
    }
    text += &format!(" of {}", report.user);
    if let Some(account) = &report.account {
        text += &format!(", account {account}");
    }
    text += &format!(": {}", state(report));
    let started = job.tasks.iter().filter(|it| it.state != RunState::Refused);
    if let started @ 1.. = started.count() {
        text += &format!(
            "; these figures add up the {} that started",
            count(started, "task")
        );
    }
    printable(&text) + "\n"
}

fn facts(job: &JobReport) -> Vec<(&'static str, String)> {
    let report = &job.latest;
    let mut facts = Vec::new();
    if !report.gpus.is_empty() && report.refusal.is_none() {
        facts.push(("Speed", report.speed_in_words()));
    }
    let mut started = local_time(report.started_ms);
    if report.ended_ms.is_some() || report.state == RunState::Running {
        started += &format!(", for {}", seconds(report.length_s));
    }
    facts.extend([("Started", started), ("Requested", requested_by_all(job))]);
    facts.extend(
        report
            .changed_to
            .clone()
            .map(|request| ("Changed to", request)),
    );
    let pool = report.pool.clone().filter(|pool| pool != DEFAULT_POOL);
    facts.extend(pool.map(|pool| ("Pool", pool)));
    facts.extend(report.dps.as_ref().map(|dps| ("DPS", dps.to_string())));
    if let Some(reason) = &report.refusal {
        facts.push(("Refused", reason.clone()));
        return facts;
    }
    facts.push(("Energy", energy(report)));
    if !job.earlier_runs.is_empty() {
        let total = job.all_runs_energy_j.map(Joules);
        facts.push((
            "All runs",
            or_dash(total.map(|total| format!("{total}, with the earlier runs"))),
        ));
    }
    if let (Some(bill), Some(includes)) = (report.bill_in_words(), &report.terms.bill_includes) {
        facts.push(("Bill", format!("{bill}, for {includes}")));
    }
    facts.extend(
        report
            .saving
            .as_ref()
            .map(|saving| ("Saving", saving.to_string())),
    );
    facts.extend(report.waste_in_words().map(|waste| ("Idle", waste)));
    facts
}

fn energy(report: &RunReport) -> String {
    let Some(mut text) = report.energy_in_words() else {
        let is_running = report.state == RunState::Running;
        return if is_running {
            "not read yet"
        } else {
            "not measured"
        }
        .to_owned();
    };
    if let Some(read) = report.read_ms {
        text += &format!(" so far, as read at {}", local_time(read));
    }
    if let Some(mean_w) = report.mean_power_w {
        text += &format!(", at a mean of {mean_w:.0} W per GPU");
    }
    if report.gpus.iter().any(|gpu| gpu.energy_is_of_module) {
        return text + "; this counts the GPUs' whole Grace modules, and not the rest of the nodes";
    }
    text + "; this counts GPUs only, and not the rest of the nodes"
}
