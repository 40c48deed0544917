//! Reads the JSON of `gpupower jobs` and of `sacct`. Only what a replay needs is named, so that any release's is read.

use serde::Deserialize;

use super::cells::{self, HeldGpus};
use super::{JobOrLeftOut, LeftOut, LineError, checked_length};

#[derive(Deserialize)]
struct History {
    jobs: Vec<Job>,
    #[serde(default)]
    has_more: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Job {
    /// gpupower's.
    started_ms: Option<f64>,
    ended_ms: Option<f64>,
    refusal: Option<String>,
    gpus: Vec<Gpu>,
    /// sacct's.
    time: Option<Times>,
    tres: Resources,
}

#[derive(Deserialize)]
struct Gpu {
    #[serde(default)]
    shared: bool,
}

#[derive(Deserialize)]
struct Times {
    submission: Number,
    start: Number,
    end: Number,
    elapsed: Option<Number>,
}

/// Slurm wraps some of its numbers, and which ones depends on the release.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a number")]
enum Number {
    Plain(f64),
    Wrapped { number: f64 },
}

impl Number {
    fn value(self) -> f64 {
        let (Number::Plain(number) | Number::Wrapped { number }) = self;
        number.clamp(0.0, cells::LARGEST)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    allocated: Vec<Resource>,
}

#[derive(Deserialize)]
struct Resource {
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    count: Number,
}

/// Slurm's mark for a time that has not come.
const NEVER_S: f64 = 4_294_967_294.0;

impl Job {
    fn entry(&self) -> Result<JobOrLeftOut, String> {
        if let Some(times) = &self.time {
            return self.of_sacct(times);
        }
        let Some(started_ms) = self.started_ms else {
            return Err("it has no time; JSON must be as `sacct --json` or `gpupower jobs --json` prints it".to_owned());
        };
        let ended_ms = match (&self.refusal, self.ended_ms) {
            (Some(_), _) => return Ok(Err(LeftOut::NeverRan)),
            (None, None) => return Ok(Err(LeftOut::Unfinished)),
            (None, Some(ended_ms)) => ended_ms,
        };
        let parts = self.gpus.iter().filter(|gpu| gpu.shared).count();
        let gpus = HeldGpus {
            whole: self.gpus.len() - parts,
            parts,
        };
        let duration_s = checked_length((ended_ms - started_ms).max(0.0) / 1e3)?;
        Ok(gpus.job((started_ms / 1e3).clamp(0.0, cells::LARGEST), duration_s))
    }

    fn of_sacct(&self, times: &Times) -> Result<JobOrLeftOut, String> {
        let [start, end] = [times.start, times.end].map(Number::value);
        if start == 0.0 || start >= NEVER_S {
            return Ok(Err(LeftOut::NeverRan));
        }
        if end == 0.0 || end >= NEVER_S {
            return Ok(Err(LeftOut::Unfinished));
        }
        let gres = self.tres.allocated.iter().filter(|it| it.kind == "gres");
        let gpus = HeldGpus::of(
            gres.filter_map(|it| Some((it.name.as_deref()?, it.count.value() as u32))),
        );
        let duration_s = checked_length(times.elapsed.map_or(end - start, Number::value))?;
        Ok(gpus.job(times.submission.value(), duration_s))
    }
}

pub fn entries(text: &str, notes: &mut Vec<String>) -> Result<Vec<JobOrLeftOut>, LineError> {
    let History { jobs, has_more } = serde_json::from_str(text).map_err(|error| {
        (
            None,
            format!("{error}; JSON must be as `sacct --json` or `gpupower jobs --json` prints it"),
        )
    })?;
    if has_more {
        notes.push("the history is cut short; raise the --limit of `gpupower jobs`".to_owned());
    }
    let entry = |(index, job): (usize, &Job)| {
        job.entry()
            .map_err(|why| (None, format!("jobs[{index}]: {why}")))
    };
    jobs.iter().enumerate().map(entry).collect()
}
