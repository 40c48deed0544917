//! Each job's holds on this node, readable by root and by the job's owner.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use libpower::hold::{Hold, HoldId};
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

    fn told_path(&self, hold: &HoldId) -> PathBuf {
        self.folder.join("told").join(&hold.0)
    }

    /// The job's holds, oldest first.
    pub fn job_holds(&self, job: JobId) -> Result<Vec<Hold>, FileError> {
        Ok(document::read(&self.job_path(job))?.unwrap_or_default())
    }

    /// The holds of every job whose file the caller can read.
    pub fn all_holds(&self) -> Result<Vec<Hold>, FileError> {
        let paths = document::list(&self.folder.join("jobs"))?
            .into_iter()
            .filter(|path| document::is_document(path));
        Ok(paths
            .filter_map(|path| document::read::<Vec<Hold>>(&path).ok().flatten())
            .flatten()
            .collect())
    }

    pub fn publish(&self, hold: &Hold) -> Result<(), FileError> {
        let mut holds = self.job_holds(hold.job.id).unwrap_or_default();
        if holds
            .iter()
            .any(|old| old.id == hold.id && !hold.replaces(old.ended_by()))
        {
            return Ok(());
        }
        // A job id that has come round again must not show one user another's job.
        holds.retain(|old| old.id != hold.id && old.job.uid == hold.job.uid);
        holds.push(hold.clone());
        holds.sort_by_key(|hold| (hold.is_open(), hold.started));
        holds.drain(..holds.len().saturating_sub(MOST_RUNS));
        document::write(
            &self.job_path(hold.job.id),
            &holds,
            Durability::Cache,
            Readers::Also(hold.job.uid),
        )?;
        if hold.is_open() {
            Ok(())
        } else {
            document::remove(&self.told_path(&hold.id))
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
    pub fn claim_telling(&self, hold: &Hold) -> bool {
        let (job, path) = (self.job_path(hold.job.id), self.told_path(&hold.id));
        // A second name for a file is far cheaper than a new file.
        let created = document::in_new_folder_if_needed(&path, || fs::hard_link(&job, &path));
        !created.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
    }

    /// Deletes the files of jobs that ended long ago. It looks once a day.
    pub fn prune(&self, running: &[JobId]) -> Result<(), FileError> {
        let stamp = self.folder.join("pruned");
        if stamp.exists() && !is_older(&stamp, DAY) {
            return Ok(());
        }
        fs::write(&stamp, "\n").map_err(at(&stamp))?;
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
