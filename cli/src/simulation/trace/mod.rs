//! Reads a job history: `sacct -P` or `--json`, `gpupower jobs --json`, or a table of submissions.

mod cells;
mod columns;
mod header;
mod json;
mod sheet;
mod unquoted;

use std::collections::BTreeMap;
use std::path::Path;

use host::input::{self, Limit};
use libpower::text::count;

use super::model::TraceJob;

const SACCT: &str = "`sacct -a -X -P -o JobID,Submit,Start,End,AllocTRES`";
/// A longer job is in the wrong unit, and would keep the replay busy for ever.
const LONGEST_JOB_S: f64 = 2.0 * 365.0 * 86_400.0;

#[derive(Debug, thiserror::Error)]
#[error("{file}{}: {message}", line.map(|line| format!(":{line}")).unwrap_or_default())]
pub struct TraceError {
    file: String,
    line: Option<u64>,
    message: String,
}

/// What is wrong, and on which line if on one.
type LineError = (Option<u64>, String);

pub struct Trace {
    /// In order of submission, which starts at 0.
    pub jobs: Vec<TraceJob>,
    /// What was left out, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum LeftOut {
    NoGpus,
    PartsOfGpus,
    NeverRan,
    Unfinished,
    TooLarge,
}

/// A job, or why it is not replayed.
type JobOrLeftOut = Result<TraceJob, LeftOut>;

pub fn read(path: &Path, gpu_count: usize) -> Result<Trace, TraceError> {
    let (file, bytes) = input::read_argument(path, Limit::TRACE);
    bytes
        .map_err(|error| (None, format!("cannot read it: {error}")))
        .and_then(|bytes| parse(&bytes, gpu_count))
        .map_err(|(line, message)| TraceError {
            file,
            line,
            message,
        })
}

fn parse(bytes: &[u8], gpu_count: usize) -> Result<Trace, LineError> {
    let text = input::decode(bytes);
    let mut notes = Vec::new();
    let entries = if let Some(json) = header::json_in(&text) {
        json::entries(json, &mut notes)?
    } else {
        sheet::entries(&text, &mut notes)?
    };
    let mut jobs = Vec::new();
    let mut left_out = BTreeMap::new();
    for entry in entries {
        match entry.and_then(|job| replayable(job, gpu_count)) {
            Ok(job) => jobs.push(job),
            Err(why) => *left_out.entry(why).or_insert(0) += 1,
        }
    }
    for (why, number) in left_out {
        let why = match why {
            LeftOut::NoGpus => "had no GPUs".to_owned(),
            LeftOut::PartsOfGpus => "had only parts of GPUs, such as MIG slices".to_owned(),
            LeftOut::NeverRan => "never ran".to_owned(),
            LeftOut::Unfinished => "had not ended".to_owned(),
            LeftOut::TooLarge => format!("needed more than --gpus {gpu_count}"),
        };
        notes.push(format!("left out {} that {why}", count(number, "job")));
    }
    // The order of the rows must not matter, also among jobs that were submitted together.
    jobs.sort_by(|a, b| {
        a.submitted_s
            .total_cmp(&b.submitted_s)
            .then_with(|| a.duration_s.total_cmp(&b.duration_s))
            .then_with(|| a.gpus.cmp(&b.gpus))
    });
    let Some(first_s) = jobs.first().map(|job| job.submitted_s) else {
        notes.insert(0, "it has no job to replay".to_owned());
        return Err((None, notes.join("; ")));
    };
    jobs.iter_mut().for_each(|job| job.submitted_s -= first_s);
    Ok(Trace { jobs, notes })
}

fn replayable(job: TraceJob, gpu_count: usize) -> JobOrLeftOut {
    if job.duration_s < 0.001 {
        Err(LeftOut::NeverRan)
    } else if job.gpus == 0 {
        Err(LeftOut::NoGpus)
    } else if job.gpus > gpu_count {
        Err(LeftOut::TooLarge)
    } else {
        Ok(job)
    }
}

fn checked_length(duration_s: f64) -> Result<f64, String> {
    match duration_s {
        ..0.0 => Err("the job ends before it starts; correct its times".to_owned()),
        ..=LONGEST_JOB_S => Ok(duration_s),
        _ => Err(format!(
            "a job of {duration_s} s is longer than two years; give lengths in seconds"
        )),
    }
}
