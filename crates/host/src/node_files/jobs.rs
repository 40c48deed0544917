//! Each job's allocations on this node, readable by root and by the job's owner.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use libpower::allocation::{AllocationId, NodeAllocation};
use libpower::job::JobName;
use libpower::units::JobId;

use super::document::{self, Durability, Readers};
use super::{FileError, NodeFiles, at};

const DAY: Duration = Duration::from_secs(86_400);
const RETENTION: Duration = Duration::from_secs(90 * 86_400);
const MOST_RUNS: usize = 20;

fn is_older(path: &Path, age: Duration) -> bool {
    let modified = fs::metadata(path).and_then(|metadata| metadata.modified());
    modified.is_ok_and(|modified| modified.elapsed().is_ok_and(|elapsed| elapsed > age))
}

impl NodeFiles {
    fn job_path(&self, job: JobId) -> PathBuf {
        self.folder.join("jobs").join(format!("{job}.json"))
    }

    fn alias_path(&self, alias: JobName) -> PathBuf {
        self.folder.join("names").join(format!("{alias}.json"))
    }

    fn told_path(&self, allocation: &AllocationId) -> PathBuf {
        self.folder.join("told").join(&allocation.0)
    }

    /// The job's allocations, oldest first.
    pub fn job_allocations(&self, job: JobId) -> Result<Vec<NodeAllocation>, FileError> {
        Ok(document::read(&self.job_path(job))?.unwrap_or_default())
    }

    /// The allocations of every job whose file the caller can read.
    pub fn all_allocations(&self) -> Result<Vec<NodeAllocation>, FileError> {
        let paths = document::list(&self.folder.join("jobs"))?
            .into_iter()
            .filter(|path| document::is_document(path));
        Ok(paths
            .filter_map(|path| document::read::<Vec<NodeAllocation>>(&path).ok().flatten())
            .flatten()
            .collect())
    }

    pub fn publish(&self, allocation: &NodeAllocation) -> Result<(), FileError> {
        let mut allocations = self.job_allocations(allocation.job.id).unwrap_or_default();
        if allocations
            .iter()
            .any(|old| old.id == allocation.id && !allocation.replaces(old.ended_by()))
        {
            return Ok(());
        }
        // A job id that has come round again must not show one user another's job.
        allocations.retain(|old| old.id != allocation.id && old.job.uid == allocation.job.uid);
        allocations.push(allocation.clone());
        allocations.sort_by_key(|allocation| (allocation.is_open(), allocation.started));
        allocations.drain(..allocations.len().saturating_sub(MOST_RUNS));
        document::write(
            &self.job_path(allocation.job.id),
            &allocations,
            Durability::Cache,
            Readers::Also(allocation.job.uid),
        )?;
        if allocation.is_open() {
            Ok(())
        } else {
            document::remove(&self.told_path(&allocation.id))
        }
    }

    /// Prolog is not told a job's other name, so the plugin leaves it here.
    pub fn set_alias(&self, alias: JobName, job: JobId) -> Result<(), FileError> {
        document::write(
            &self.alias_path(alias),
            &job,
            Durability::Cache,
            Readers::All,
        )
    }

    pub fn job_named(&self, alias: JobName) -> Option<JobId> {
        document::read(&self.alias_path(alias)).ok()?
    }

    /// True for the first caller only, so that a job with many steps and tasks is told once.
    pub fn claim_telling(&self, allocation: &NodeAllocation) -> bool {
        let (job, path) = (
            self.job_path(allocation.job.id),
            self.told_path(&allocation.id),
        );
        // A second name for a file is far cheaper than a new file.
        let created = document::in_new_folder_if_needed(&path, || fs::hard_link(&job, &path));
        !created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    }

    /// Deletes the files of jobs that ended long ago. It looks once a day.
    pub fn prune(&self, running: &[JobId]) -> Result<(), FileError> {
        let uptime = self.folder.join("pruned");
        if uptime.exists() && !is_older(&uptime, DAY) {
            return Ok(());
        }
        fs::write(&uptime, "\n").map_err(at(&uptime))?;
        let is_running = |path: &PathBuf| running.iter().any(|job| self.job_path(*job) == *path);
        let paths = [
            document::list(&self.folder.join("jobs"))?,
            document::list(&self.folder.join("names"))?,
        ]
        .concat();
        paths
            .iter()
            .filter(|path| is_older(path, RETENTION) && !is_running(path))
            .try_for_each(|path| document::remove(path))
    }
}
