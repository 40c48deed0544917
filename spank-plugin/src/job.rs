//! In slurmstepd: what this node knows of the job.

use std::error::Error;
use std::path::Path;

use host::config::Config;
use host::node_files::NodeFiles;
use host::system::node_name;
use libpower::allocation::{LocalAllocation, NodeAllocation};
use libpower::units::JobId;

use crate::spank::{Spank, SpankItem};

pub struct JobFiles {
    pub id: JobId,
    pub files: NodeFiles,
    pub config_error: Option<String>,
    /// The config's `jobs.closing_line`.
    pub closing_line: Option<bool>,
}

impl JobFiles {
    pub fn open(spank: &Spank) -> Result<JobFiles, Box<dyn Error>> {
        let id = spank
            .item(SpankItem::JobId)
            .ok_or("Slurm does not give the job's id")?;
        let config = Config::load_ignoring_environment(spank.argument("config").map(Path::new))
            .or_else(Config::last_good)?;
        Ok(JobFiles {
            id: JobId(id),
            files: NodeFiles::new(&config.state_dir, &node_name())?,
            config_error: config.error,
            closing_line: config.jobs.closing_line,
        })
    }

    pub fn open_entry(&self) -> Result<Option<LocalAllocation>, Box<dyn Error>> {
        let newest = self.files.job_file(self.id)?.pop();
        Ok(newest.filter(|entry| entry.allocation.is_open()))
    }
}

/// Whether the job's own environment names any GPUs.
pub fn has_gpus(spank: &Spank) -> bool {
    spank.job_variable("SLURM_JOB_GPUS").is_some()
        || spank.job_variable("SLURM_STEP_GPUS").is_some()
}

/// A job that asked for nothing is told only what a budget, a pool or a default does to it.
pub fn is_concerned(allocation: &NodeAllocation) -> bool {
    allocation.has_asked
        || !allocation.node_profiles.is_empty()
        || allocation.gpus.iter().any(|gpu| gpu.target.is_some())
}
