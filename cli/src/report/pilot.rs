//! `gpupower report --pilot`.

use api::calls::ShowPilot;
use libpower::text::{count, figure};
use libpower::usage::{Interval, Peak, PilotJob, PilotReport};

use crate::display::{local_time, or_dash, seconds, watts};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table_of};

/// The JSON has more.
const MOST_LINES: usize = 10;

pub fn run(source: &Source, window: Interval) -> Result<Outcome, Failure> {
    let report = source.call(&ShowPilot { window })?;
    let text = super::title(window) + &measured(&report) + &estimated(&report);
    Ok(Outcome::new(&report, text))
}

fn measured(report: &PilotReport) -> String {
    let measured = &report.measured;
    if measured.jobs == 0 && measured.peaks.is_empty() {
        return "Nothing was recorded in observe mode in this time. To run a pilot, start the agents, and give \
                `gpupower mode observe` and then `gpupower budget set`.\n".to_owned();
    }
    let (jobs, hours) = (
        count(measured.jobs as usize, "job"),
        figure(measured.gpu_hours),
    );
    let mut text = format!("Measured\n{jobs} ran in observe mode, for {hours} GPU-hours.\n");
    if measured.peaks.is_empty() {
        return text + "There is no peak, because no agent has reported the GPUs' draw.\n";
    }
    let columns: [Column<Peak>; 6] = [
        ("DOMAIN", |peak| {
            peak.domain.clone().unwrap_or("(all GPUs)".to_owned())
        }),
        ("PEAK", |peak| at_least(peak, watts(Some(peak.peak_w)))),
        ("AT", |peak| local_time(peak.peak_ms)),
        ("LIMIT", |peak| watts(peak.limit_w)),
        ("OVER THE LIMIT", |peak| {
            or_dash(
                peak.limit_w
                    .map(|_| at_least(peak, seconds(peak.over_limit_s))),
            )
        }),
        ("SAMPLED", |peak| seconds(peak.sampled_s)),
    ];
    text += &table_of(&measured.peaks, columns);
    let partial_s = measured.peaks.iter().map(|peak| peak.partial_s);
    let partial_s = partial_s.fold(0.0, f64::max);
    if partial_s > 0.0 {
        text += &format!(
            "For {} some GPUs gave no draw, as when a node is down. The figures with >= leave them out.\n",
            seconds(partial_s)
        );
    }
    text + "A domain's peak is the GPUs' measured draw, plus the base load that an admin has given for its nodes.\n"
}

fn at_least(peak: &Peak, figure: String) -> String {
    if peak.partial_s > 0.0 {
        format!(">={figure}")
    } else {
        figure
    }
}

fn estimated(report: &PilotReport) -> String {
    if report.measured.jobs == 0 {
        return String::new();
    }
    let Some(estimated) = &report.estimated else {
        return "\nThere is no estimate of throttling, because no budget was set in this time. \
                Set one with `gpupower budget set`; in observe mode it changes no GPU.\n"
            .to_owned();
    };
    let mut text = "\nEstimated, if the same jobs had run at the same times\n".to_owned();
    if estimated.throttled_jobs == 0 {
        return text + "No job would have been throttled.\n";
    }
    text += &format!(
        "{} would have been throttled, with limits beneath their targets for {} GPU-hours.\n\
         {} of them drew more than those limits: for {} GPU-hours, and by {} kWh. Only these would have run slower.\n",
        count(estimated.throttled_jobs as usize, "job"),
        figure(estimated.throttled_gpu_hours),
        estimated.slowed_jobs,
        figure(estimated.slowed_gpu_hours),
        figure(estimated.excess_kwh),
    );
    let columns: [Column<PilotJob>; 7] = [
        ("JOB", |job| job.job.to_string()),
        ("NAME", |job| or_dash(job.name.as_ref())),
        ("USER", |job| job.user.clone()),
        ("ACCOUNT", |job| or_dash(job.account.as_ref())),
        ("THROTTLED-HOURS", |job| figure(job.throttled_gpu_hours)),
        ("SLOWED-HOURS", |job| figure(job.slowed_gpu_hours)),
        ("EXCESS-KWH", |job| figure(job.excess_kwh)),
    ];
    text += &table_of(
        &estimated.jobs[..estimated.jobs.len().min(MOST_LINES)],
        columns,
    );
    if estimated.jobs.len() > MOST_LINES {
        text += "These lose most; --json lists more.\n";
    }
    text
}
