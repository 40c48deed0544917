//! Finds the running jobs that have GPUs and that gpupower has no record of.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use libpower::units::JobId;

use super::{Slurm, SlurmError};

/// How long one round may question Slurm. The remaining jobs wait for the next round.
const TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct UnknownJobs {
    /// The jobs that turned out to have no GPUs, so that Slurm is asked about each only once.
    without_gpus: BTreeSet<JobId>,
}

impl UnknownJobs {
    /// Takes each unknown job with its nodes. Gives each node with those of the jobs that have GPUs there.
    pub fn sift(
        &mut self,
        slurm: &Slurm,
        jobs: &BTreeMap<JobId, Vec<String>>,
    ) -> BTreeMap<String, Vec<JobId>> {
        self.without_gpus.retain(|job| jobs.contains_key(job));
        let started = Instant::now();
        let mut by_node = BTreeMap::<String, Vec<JobId>>::new();
        for (job, nodes) in jobs {
            if self.without_gpus.contains(job) || started.elapsed() > TIME_LIMIT {
                continue;
            }
            // A job that has ended meanwhile gives an error.
            let Ok(Some(with_gpus)) = nodes_with_gpus(slurm, *job) else {
                continue;
            };
            let found = Vec::from_iter(nodes.iter().filter(|node| with_gpus.contains(*node)));
            if found.is_empty() {
                self.without_gpus.insert(*job);
            }
            for node in found {
                by_node.entry(node.clone()).or_default().push(*job);
            }
        }
        by_node
    }
}

/// `None` unless the job is running and past its Prologs.
fn nodes_with_gpus(slurm: &Slurm, job: JobId) -> Result<Option<BTreeSet<String>>, SlurmError> {
    let shown = slurm.show_job(job)?;
    if !shown.is_running || shown.is_in_prolog {
        return Ok(None);
    }
    let mut parts = slurm.allocation(job)?;
    parts.retain(|part| part.has_gpus());
    Ok(Some(parts.into_iter().map(|part| part.node).collect()))
}
