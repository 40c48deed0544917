//! One run of a job.

use serde::{Deserialize, Serialize};

use crate::allocation::NodeAllocation;
use crate::dps::DpsOutcome;
use crate::effective::EffectiveRequest;
use crate::job::{Job, JobName};
use crate::policy::Policy;
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::rules::JobPolicy;
use crate::units::{Priority, Timestamp};

/// Numbers the server's groups. A job's group and its run share one.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct GroupId(pub u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: GroupId,
    pub job: Job,
    /// The job's `--job-name`. Only the controller hooks are told it.
    pub title: Option<String>,
    /// The job's name as an array task or a heterogeneous part.
    pub alias: Option<JobName>,
    pub request: Request,
    /// Absent where no server has placed the run in a pool.
    pub pool: Option<String>,
    #[serde(rename = "ruling")]
    pub job_policy: JobPolicy,
    /// Zero where PrologSlurmctld did not report.
    pub node_count: usize,
    /// The job had no GPUs, and only counts in reports.
    pub without_gpus: bool,
    pub bundle: String,
    pub priority: Priority,
    /// Its pool gave it that priority, so no new config changes it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ranked_by_pool: bool,
    pub started: Timestamp,
    pub ended: Option<Timestamp>,
    /// Why PrologSlurmctld did not let the job in.
    pub refusal: Option<String>,
    /// Slurm showed the job suspended when it was last asked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_suspended: bool,
    /// Slurm gave it an exit code other than 0, or cut it short.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
    /// What PrologSlurmctld told of the run's group in DPS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dps: Option<DpsOutcome>,
}

impl Run {
    /// The run as far as one node knows it.
    pub fn of_allocation(allocation: &NodeAllocation, policy: &Policy) -> Run {
        let effective = EffectiveRequest::of_job(allocation.request, &allocation.job_policy);
        Run {
            job: allocation.job.clone(),
            request: allocation.request,
            bundle: policy.bundle_for(effective).name.clone(),
            priority: policy.priorities.of(&allocation.job),
            started: allocation.started,
            ended: allocation.ending.map(|ending| ending.at),
            ..Run::default()
        }
    }

    /// The job as Slurm shows it.
    pub fn name(&self) -> JobName {
        self.alias.unwrap_or(JobName::Plain(self.job.id))
    }

    /// Whether this is a run of that very job, and not of another task of the same array.
    pub fn is_called(&self, job: JobName) -> bool {
        job == self.name() || job == JobName::Plain(self.job.id)
    }

    /// The job's own profiles, its pool's default, or what `gpupower set` last gave it.
    pub fn profiles(&self) -> ProfileSet {
        let effective = EffectiveRequest::of_job(self.request, &self.job_policy);
        effective.request.profiles
    }

    pub fn is_of(&self, job: &Job) -> bool {
        (self.job.id, self.job.restart_count, self.job.uid) == (job.id, job.restart_count, job.uid)
    }

    /// Whether another node's allocation can be part of this run. Job ids come round again, so time counts too.
    pub fn could_include(&self, allocation: &NodeAllocation) -> bool {
        // Covers clock skew, and a Prolog that is still running when the job is cancelled.
        const SLACK: std::time::Duration = std::time::Duration::from_secs(600);
        let (job, started) = (&allocation.job, allocation.started);
        // A job that runs now is this run's job, whatever any clock has done since.
        let is_running = self.ended.is_none() && (allocation.adopted || allocation.is_open());
        self.is_of(job)
            && (self.request == allocation.request || allocation.adopted)
            && self.refusal.is_none()
            && (self.started.since(started) < SLACK || is_running)
            && self.ended.is_none_or(|ended| started.since(ended) < SLACK)
    }
}

/// Groups allocations into runs, newest first, where no server has done so.
pub fn runs_of(
    mut allocations: Vec<NodeAllocation>,
    policy: &Policy,
) -> Vec<(Run, Vec<NodeAllocation>)> {
    allocations.sort_by_key(|allocation| (allocation.job.id, allocation.started));
    let mut runs: Vec<(Run, Vec<NodeAllocation>)> = Vec::new();
    for allocation in allocations {
        match runs.last_mut() {
            Some((run, others))
                if run.could_include(&allocation)
                    && others.iter().all(|other| other.node != allocation.node) =>
            {
                let both = run.ended.zip(allocation.ending);
                run.ended = both.map(|(ended, ending)| ended.max(ending.at));
                others.push(allocation);
            }
            _ => runs.push((Run::of_allocation(&allocation, policy), vec![allocation])),
        }
    }
    runs.sort_by_key(|(run, _)| std::cmp::Reverse(run.started));
    runs
}
