//! Finds the jobs that have GPUs and no allocation, and asks Slurm about any other job only once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use libpower::units::JobId;

use super::{Slurm, SlurmError};

/// The questions of one round. The rest wait for the next.
const TIME_LIMIT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct UnknownJobs {
    /// The jobs that have no GPUs on any node where they lack an allocation.
    without_gpus: BTreeSet<JobId>,
}

impl UnknownJobs {
    /// Takes each job without an allocation with its nodes, and gives each node with those jobs that have GPUs there.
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
            for node in self.gpu_nodes(slurm, *job, nodes).unwrap_or_default() {
                by_node.entry(node).or_default().push(*job);
            }
        }
        by_node
    }

    fn gpu_nodes(
        &mut self,
        slurm: &Slurm,
        job: JobId,
        nodes: &[String],
    ) -> Result<Vec<String>, SlurmError> {
        let shown = slurm.show_job(job)?;
        if !shown.is_running || shown.is_in_prolog {
            return Ok(Vec::new());
        }
        let parts = slurm.allocation(job)?.into_iter();
        let with_gpus: BTreeSet<String> = parts
            .filter(|part| part.has_gpus())
            .map(|part| part.node)
            .collect();
        let found: Vec<String> = nodes
            .iter()
            .filter(|node| with_gpus.contains(*node))
            .cloned()
            .collect();
        if found.is_empty() {
            self.without_gpus.insert(job);
        }
        Ok(found)
    }
}
