//! Slurm jobs, as the hooks and Slurm's commands describe them.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::quote;
use crate::units::{JobId, Timestamp};

/// What every hook is told of its job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Job {
    pub id: JobId,
    pub restart_count: u32,
    /// Absent for an adopted job, and for one from 0.1.0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    pub uid: u32,
    pub user: String,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub qos: Option<String>,
    /// The pool that the job names.
    pub pool: Option<String>,
}

impl Job {
    /// The job's cluster, if that is known to be another than `own`. Its id then means nothing there.
    pub fn other_cluster(&self, own: Option<&str>) -> Option<&str> {
        let (cluster, own) = (self.cluster.as_deref()?, own?);
        if cluster == own { None } else { Some(cluster) }
    }
}

/// A job as users name it: `123`, the array task `123_4`, or the heterogeneous part `123+1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum JobName {
    Plain(JobId),
    ArrayTask(JobId, u32),
    HetPart(JobId, u32),
}

impl JobName {
    /// Whether `other` is this job, or one of its tasks or parts.
    pub fn covers(self, other: JobName) -> bool {
        match (self, other) {
            (JobName::Plain(id), JobName::ArrayTask(whole, _) | JobName::HetPart(whole, _)) => {
                id == whole
            }
            _ => self == other,
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0} is not a job id; write 123, an array task as 123_4, or a heterogeneous part as 123+1")]
pub struct JobNameError(String);

fn parse_job_name(text: &str) -> Option<JobName> {
    let Some((job, part)) = text.split_once(['_', '+']) else {
        return text.parse().ok().map(JobId).map(JobName::Plain);
    };
    // `parse` would take a sign.
    if part.starts_with('+') {
        return None;
    }
    let job = JobId(job.parse().ok()?);
    if text.contains('_') {
        Some(JobName::ArrayTask(job, part.parse().ok()?))
    } else {
        Some(JobName::HetPart(job, part.parse().ok()?))
    }
}

impl FromStr for JobName {
    type Err = JobNameError;

    fn from_str(text: &str) -> Result<JobName, JobNameError> {
        parse_job_name(text).ok_or_else(|| JobNameError(quote(text)))
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            JobName::Plain(job) => write!(f, "{job}"),
            JobName::ArrayTask(job, task) => write!(f, "{job}_{task}"),
            JobName::HetPart(job, part) => write!(f, "{job}+{part}"),
        }
    }
}

impl TryFrom<String> for JobName {
    type Error = JobNameError;

    fn try_from(text: String) -> Result<JobName, JobNameError> {
        text.parse()
    }
}

impl From<JobName> for String {
    fn from(name: JobName) -> String {
        name.to_string()
    }
}

/// Where Slurm shows one job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobLocation {
    /// Allocated these nodes.
    On(Vec<String>),
    /// Allocated these nodes, with its tasks stopped.
    Suspended(Vec<String>),
    /// Being cleaned up. Its tasks may still be computing.
    Completing,
    /// Finished, or back in the queue.
    Gone,
}

impl JobLocation {
    /// The nodes on which the job runs or is suspended.
    pub fn nodes(&self) -> &[String] {
        match self {
            JobLocation::On(nodes) | JobLocation::Suspended(nodes) => nodes,
            JobLocation::Completing | JobLocation::Gone => &[],
        }
    }
}

/// One complete answer of squeue. A job that it lacks is gone.
#[derive(Clone, Debug, Default)]
pub struct Queue(pub HashMap<JobId, JobLocation>);

impl Queue {
    pub fn location(&self, job: JobId) -> &JobLocation {
        self.0.get(&job).unwrap_or(&JobLocation::Gone)
    }

    pub fn is_gone_from(&self, job: JobId, node: &str) -> bool {
        match self.location(job) {
            JobLocation::Completing => false,
            location => !location.nodes().iter().any(|name| name == node),
        }
    }
}

/// A job that has GPUs on a node, according to Slurm.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlurmJob {
    pub id: JobId,
    pub user: String,
    pub node: String,
}

/// Whether a node has power, according to Slurm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodePower {
    Down,
    /// By slurmctld's clock.
    BootedAt(Timestamp),
    /// Its slurmd has not registered.
    Unknown,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn job_names_survive_printing_and_others_are_refused() {
        for text in ["123", "123_4", "123+1"] {
            assert_eq!(text.parse::<JobName>().unwrap().to_string(), text);
        }
        for text in ["", "12x", "1_", "+1", "1_+2", "1.0", "-3", "99999999999"] {
            assert!(text.parse::<JobName>().is_err(), "{text}");
        }
    }
}
