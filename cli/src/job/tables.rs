//! The tables in a job's report.

use libpower::counters::Gap;
use libpower::report::{GpuReport, RunReport, RunState};
use libpower::units::Joules;

use crate::display::{list, local_time, or_dash, seconds, watts};
use crate::table::{Column, table, table_of};

/// `label` gives a run's first cell, from its position and itself.
pub fn runs(runs: &[RunReport], heading: &str, label: fn(usize, &RunReport) -> String) -> String {
    let rows = runs.iter().enumerate().map(|(at, run)| {
        [
            label(at, run),
            state(run),
            local_time(run.started_ms),
            seconds(run.length_s),
            run.nodes.clone(),
            or_dash(run.energy_in_words()),
            watts(run.mean_power_w),
            or_dash(run.slowed.as_ref().map(|slowed| seconds(slowed.for_s))),
        ]
    });
    table(
        [
            heading, "STATE", "STARTED", "LENGTH", "NODES", "ENERGY", "MEAN", "SLOWED",
        ],
        rows,
    )
}

fn gpu_energy(gpu: &GpuReport) -> String {
    let measured = match gpu.energy_gap {
        None => or_dash(gpu.energy_j.map(Joules)),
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

pub fn gpus(gpus: &[GpuReport]) -> String {
    let columns: [Column<GpuReport>; 10] = [
        ("NODE", |gpu| gpu.node.clone()),
        ("GPU", |gpu| gpu.index.to_string()),
        ("MODEL", |gpu| gpu.model.clone()),
        ("ENFORCED", |gpu| list(&gpu.enforced_profiles)),
        ("TARGET", |gpu| or_dash(gpu.target_w)),
        ("LIMIT", |gpu| or_dash(gpu.limit_w)),
        ("ENERGY", gpu_energy),
        ("MEAN", |gpu| watts(gpu.mean_power_w)),
        ("SLOWED", |gpu| {
            or_dash(gpu.slowed.as_ref().map(|it| seconds(it.for_s)))
        }),
        ("THROTTLED", |gpu| or_dash(gpu.throttled_s.map(seconds))),
    ];
    table_of(gpus, columns)
}

fn settings_over_time(gpu: &GpuReport) -> impl Iterator<Item = impl PartialEq> {
    let periods = gpu.timeline.iter();
    periods.map(|it| (it.limit_w, &it.enforced_profiles, &it.reason, it.step))
}

/// GPUs of one node that went through the same limits share their rows.
pub fn timeline(gpus: &[GpuReport]) -> String {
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
                or_dash(joules.map(Joules)),
                period.reason.clone(),
            ]);
        }
    }
    let header = [
        "NODE", "GPUS", "FROM", "FOR", "STEP", "LIMIT", "PROFILES", "ENERGY", "WHY",
    ];
    table(header, rows)
}

pub fn state(report: &RunReport) -> String {
    let is_slowed_now = report.slowed.as_ref().is_some_and(|slowed| slowed.is_now);
    match report.state {
        RunState::Running if report.starved && is_slowed_now => "running, starved",
        RunState::Running if report.starved => "running, no longer starved",
        RunState::Running => "running",
        RunState::Ended if report.starved => "ended, was starved",
        RunState::Ended => "ended",
        RunState::Refused => "refused",
    }
    .to_owned()
}
