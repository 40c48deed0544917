//! Each job's allocations on this node, readable by root and by the job's owner.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use libpower::allocation::{AllocationId, LocalAllocation, NodeAllocation};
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

fn without_local_state(entries: Vec<LocalAllocation>) -> Vec<NodeAllocation> {
    entries.into_iter().map(|entry| entry.allocation).collect()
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

    /// The entries of the job's file, oldest first.
    pub fn job_file(&self, job: JobId) -> Result<Vec<LocalAllocation>, FileError> {
        Ok(document::read(&self.job_path(job))?.unwrap_or_default())
    }

    pub fn job_allocations(&self, job: JobId) -> Result<Vec<NodeAllocation>, FileError> {
        self.job_file(job).map(without_local_state)
    }

    /// The entries of every job's file that the caller can read.
    pub(super) fn all_job_files(&self) -> Result<Vec<LocalAllocation>, FileError> {
        let mut entries = Vec::new();
        for path in document::list(&self.folder.join("jobs"))? {
            if document::is_document(&path)
                && let Ok(Some(mut of_job)) = document::read(&path)
            {
                entries.append(&mut of_job);
            }
        }
        Ok(entries)
    }

    pub fn all_allocations(&self) -> Result<Vec<NodeAllocation>, FileError> {
        self.all_job_files().map(without_local_state)
    }

    pub fn publish(&self, entry: &LocalAllocation) -> Result<(), FileError> {
        let new = &entry.allocation;
        let mut entries = self.job_file(new.job.id).unwrap_or_default();
        let mut stored = entries.iter().map(|entry| &entry.allocation);
        if stored.any(|old| old.id == new.id && !new.replaces(old.ended_by())) {
            return Ok(());
        }
        // A job id that has come round again must not show one user another's job.
        entries.retain(|old| old.allocation.id != new.id && old.allocation.job.uid == new.job.uid);
        entries.push(entry.clone());
        entries.sort_by_key(|entry| (entry.allocation.is_open(), entry.allocation.started));
        entries.drain(..entries.len().saturating_sub(MOST_RUNS));
        let readers = Readers::Also(new.job.uid);
        let path = self.job_path(new.job.id);
        document::write(&path, &entries, Durability::Cache, readers)?;
        if !new.is_open() {
            document::remove(&self.told_path(&new.id))?;
        }
        Ok(())
    }

    /// Prolog is not told a job's other name, so the plugin leaves it here.
    pub fn set_alias(&self, alias: JobName, job: JobId) -> Result<(), FileError> {
        let path = self.alias_path(alias);
        document::write(&path, &job, Durability::Cache, Readers::All)
    }

    pub fn job_named(&self, alias: JobName) -> Option<JobId> {
        document::read(&self.alias_path(alias)).ok()?
    }

    /// The array's tasks that have run here, each with its own id.
    pub fn tasks_of(&self, array: JobName) -> Vec<(JobName, JobId)> {
        let paths = document::list(&self.folder.join("names")).unwrap_or_default();
        let names = paths
            .iter()
            .filter_map(|path| path.file_stem()?.to_str()?.parse().ok());
        let tasks = names.filter(|name| array.covers(*name));
        Vec::from_iter(tasks.filter_map(|name| Some((name, self.job_named(name)?))))
    }

    /// True for the first caller only, so that a job with many steps and tasks is told once.
    pub fn claim_telling(&self, allocation: &NodeAllocation) -> bool {
        let job = self.job_path(allocation.job.id);
        let path = self.told_path(&allocation.id);
        // A second name for a file is far cheaper than a new file.
        let created = document::in_new_folder_if_needed(&path, || fs::hard_link(&job, &path));
        !created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    }

    /// Deletes the files of jobs that ended long ago. It looks once a day.
    pub fn prune(&self, running: &[NodeAllocation]) -> Result<(), FileError> {
        let marker = self.folder.join("pruned");
        if marker.exists() && !is_older(&marker, DAY) {
            return Ok(());
        }
        fs::write(&marker, "\n").map_err(at(&marker))?;
        let running = Vec::from_iter(running.iter().map(|it| self.job_path(it.job.id)));
        for folder in ["jobs", "names"] {
            for path in document::list(&self.folder.join(folder))? {
                if is_older(&path, RETENTION) && !running.contains(&path) {
                    document::remove(&path)?;
                }
            }
        }
        Ok(())
    }
}
