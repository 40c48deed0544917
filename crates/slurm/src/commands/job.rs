//! What Slurm shows of one job, in place of what its lost Prolog would have been told.

use std::collections::BTreeMap;
use std::time::Duration;

use libpower::job::{Job, JobName};
use libpower::units::JobId;

use super::{Slurm, SlurmError, two_columns};

/// None of these is a user's own text, which could pose as another row.
const FORMAT: &str = "--Format=JobID:|,State:|,Reason:|,RestartCnt:|,UserID:|,UserName:|,Partition:|,QOS:|,TimeUsed:";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShownJob {
    pub job: Job,
    pub is_running: bool,
    /// Slurm has yet to hear back from one of its Prologs.
    pub is_in_prolog: bool,
    pub elapsed: Duration,
}

/// Reads `[DAYS-][HOURS:]MINUTES:SECONDS`.
pub(super) fn parse_elapsed(text: &str) -> Option<Duration> {
    let mut seconds = 0;
    for (part, unit) in text.rsplit([':', '-']).zip([1, 60, 3600, 86_400]) {
        seconds += u64::from(part.parse::<u32>().ok()?) * unit;
    }
    Some(Duration::from_secs(seconds))
}

fn named(text: &str) -> Option<String> {
    match text {
        "" | "(null)" => None,
        name => Some(name.to_owned()),
    }
}

/// An array or a heterogeneous job has several rows, of which one is the job's.
pub fn parse(answer: &str, id: JobId) -> Option<ShownJob> {
    answer.lines().find_map(|line| {
        let fields: Vec<&str> = line.split('|').map(str::trim).collect();
        let [
            shown,
            state,
            reason,
            restarts,
            uid,
            user,
            partition,
            qos,
            elapsed,
        ] = fields[..]
        else {
            return None;
        };
        if shown.parse() != Ok(id.0) {
            return None;
        }
        Some(ShownJob {
            job: Job {
                id,
                restart_count: restarts.parse().ok()?,
                uid: uid.parse().ok()?,
                user: user.to_owned(),
                partition: named(partition),
                qos: named(qos),
                ..Job::default()
            },
            is_running: ["RUNNING", "SUSPENDED"].contains(&state),
            is_in_prolog: reason == "Prolog",
            // Slurm prints INVALID where its clock is behind the job's start.
            elapsed: parse_elapsed(elapsed).unwrap_or_default(),
        })
    })
}

impl SlurmError {
    /// No controller has answered, so the same command may yet succeed.
    pub fn is_outage(&self) -> bool {
        const WORDS: [&str; 4] = [
            "Unable to contact",
            "standby mode",
            "timed out",
            "Zero Bytes",
        ];
        match self {
            SlurmError::Timeout { .. } => true,
            SlurmError::Failed { message, .. } => WORDS.iter().any(|word| message.contains(word)),
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Slurm shows how it went only once every Epilog has run.
    Completing,
    /// It was cancelled or preempted, ran out of time or memory, or failed.
    CutShort,
}

impl Slurm {
    /// Slurm refuses this for srun and salloc, and for a batch job that may not be requeued.
    pub fn requeue(&self, id: JobId) -> Result<(), SlurmError> {
        let answer = self.job_rows(id, "--format=%A|%i")?;
        let shown = two_columns(&answer).find(|(raw, _)| raw.parse() == Ok(id.0));
        // One task of an array has the whole array's id, and a heterogeneous job is requeued only whole.
        let name = match shown.map(|(_, name)| name.parse()) {
            Some(Ok(JobName::HetPart(leader, _))) => JobName::Plain(leader),
            Some(Ok(name)) => name,
            _ => return Err(SlurmError::Unexpected(answer)),
        };
        self.run("scontrol", &["requeue", &name.to_string()])
            .map(drop)
    }

    /// The job's account is left out; see [`Slurm::account`].
    pub fn show_job(&self, id: JobId) -> Result<ShownJob, SlurmError> {
        let answer = self.job_rows(id, FORMAT)?;
        parse(&answer, id).ok_or(SlurmError::Unexpected(answer))
    }

    pub fn qos_of_running_jobs(&self) -> Result<BTreeMap<JobId, String>, SlurmError> {
        self.qos_by_job("--states=running,suspended,configuring")
    }

    /// Also those that have ended a few minutes ago, and none that wait.
    pub fn qos_of_started_jobs(&self) -> Result<BTreeMap<JobId, String>, SlurmError> {
        self.qos_by_job("--states=R,S,CF,CG,CD,CA,F,TO,NF,PR,OOM")
    }

    fn qos_by_job(&self, states: &str) -> Result<BTreeMap<JobId, String>, SlurmError> {
        let answer = self.squeue(&[states, "--format=%A|%q"])?;
        let rows = two_columns(&answer);
        Ok(rows
            .filter_map(|(id, qos)| Some((JobId(id.parse().ok()?), named(qos)?)))
            .collect())
    }

    /// The jobs of the last few minutes that have ended, but for those that have completed.
    pub fn endings(&self) -> Result<BTreeMap<JobId, Ending>, SlurmError> {
        let answer = self.squeue(&["--states=CG,CA,F,TO,NF,PR,DL,OOM", "--format=%A|%T"])?;
        let endings = two_columns(&answer).filter_map(|(id, state)| {
            let ending = match state {
                "COMPLETING" => Ending::Completing,
                _ => Ending::CutShort,
            };
            Some((JobId(id.parse().ok()?), ending))
        });
        Ok(endings.collect())
    }

    pub fn account(&self, id: JobId) -> Result<Option<String>, SlurmError> {
        let answer = self.job_rows(id, "--format=%A|%a")?;
        let row = format!("{id}|");
        let mut lines = answer.lines().map(str::trim);
        Ok(lines.find_map(|line| named(line.strip_prefix(&row)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_told_from_its_array_and_from_one_that_is_still_in_prolog() {
        let answer = "8|RUNNING|Prolog|0|2001|alice|gpu|(null)|0:01\n\
                      7|RUNNING|None|2|2001|alice|gpu|high|1-02:03:04\n";
        let shown = parse(answer, JobId(7)).unwrap();
        assert_eq!(
            (
                shown.is_in_prolog,
                shown.job.restart_count,
                shown.elapsed.as_secs()
            ),
            (false, 2, 93_784)
        );
        assert!(parse(answer, JobId(8)).unwrap().is_in_prolog);
        assert_eq!(parse(answer, JobId(9)), None);
    }
}
