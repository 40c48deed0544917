//! `gpupower job`.

mod from_slurm;
pub mod tables;
pub mod text;

use std::str::FromStr;

use clap::Args;
use libpower::job::{JobName, JobNameError};
use libpower::report::{JobReport, RunReport, RunState};
use libpower::text::count;
use libpower::units::{JobId, StepId};
use slurm::environment;

use crate::history;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;

/// A job, or one of its steps.
#[derive(Clone, Copy)]
struct Subject {
    job: JobName,
    step: Option<StepId>,
}

impl FromStr for Subject {
    type Err = String;

    fn from_str(text: &str) -> Result<Subject, String> {
        // The batch and the extern step last as long as their job.
        let (job, step) = match text.split_once('.') {
            Some((job, "batch" | "extern")) => (job, None),
            Some((job, step)) => (
                job,
                Some(step.parse().map_err(|_| "write a step as 123.0")?),
            ),
            None => (text, None),
        };
        let job = job
            .parse()
            .map_err(|error: JobNameError| error.to_string())?;
        Ok(Subject {
            job,
            step: step.map(StepId),
        })
    }
}

#[derive(Args)]
pub struct JobArgs {
    /// 123, its step 123.0, the array task 123_4, or the heterogeneous part 123+1. An array's id gives all its tasks
    /// [default: the job that this runs in]
    id: Option<Subject>,
    /// Show this run of a requeued job, counted from 1 [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    run: Option<u32>,
    /// Also list every limit that the job ran under, for how long and why
    #[arg(long)]
    timeline: bool,
}

fn own_job() -> Result<Subject, Failure> {
    let id = environment::number("SLURM_JOB_ID").ok_or_else(|| {
        Failure::bad_input(
            "give a job's id, since this does not run inside a job; `gpupower jobs` lists them",
        )
    })?;
    // One task of an array has the whole array's id.
    let job = environment::alias().unwrap_or(JobName::Plain(JobId(id)));
    Ok(Subject { job, step: None })
}

pub fn show(source: &Source, args: JobArgs, json: bool) -> Result<Outcome, Failure> {
    let Subject { job, step } = args.id.map_or_else(own_job, Ok)?;
    let mut runs = history::runs_of_job(source, job, step, !args.timeline && !json);
    if source.config.dps.is_some() && step.is_none() {
        runs = from_slurm::with_noted_run(source, job, runs);
    }
    let mut runs = runs?;
    if let Some(number) = args.run {
        runs = vec![numbered_run(job, runs, number)?];
    }
    let Some(report) = JobReport::new(job, runs) else {
        return Err(no_record(source, job, step));
    };
    Ok(Outcome::new(
        &report,
        text::describe(&report, args.timeline),
    ))
}

fn numbered_run(job: JobName, mut runs: Vec<RunReport>, number: u32) -> Result<RunReport, Failure> {
    if runs.iter().any(|run| run.job_id != runs[0].job_id) {
        let part = runs[0].shown_id();
        return Err(Failure::BadInput(format!(
            "job {job} has several tasks or parts; give --run with one of them, such as {part}"
        )));
    }
    runs.retain(|run| run.state != RunState::Refused);
    let known = count(runs.len(), "run");
    let run = runs.into_iter().rev().nth(number as usize - 1);
    run.ok_or_else(|| {
        Failure::Refused(format!(
            "job {job} has had {known}, so there is no run {number}"
        ))
    })
}

fn no_record(source: &Source, job: JobName, step: Option<StepId>) -> Failure {
    let mut what = match step {
        Some(step) => format!("step {job}.{step}"),
        None => format!("job {job}"),
    };
    if !source.has_server() {
        what += " on this machine (there is no server, so ask on one of its nodes)";
    }
    let why = match step {
        Some(_) => {
            "it has not started, or its job had no GPUs. Without an agent on its nodes, it is \
             recorded when its job ends"
        }
        None => "it has not started, or it had no GPUs",
    };
    Failure::Refused(format!("no record of {what}: {why}"))
}
