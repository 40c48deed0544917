//! Deletes the groups of jobs that are over.

use std::time::Instant;

use libpower::job::JobLocation;
use libpower::units::JobId;

use crate::{Dps, DpsError, DpsGroup, JobStatus, LockSubject};

/// What one check of DPS against Slurm did.
#[derive(Default)]
pub struct SweepResult {
    pub deleted: Vec<String>,
    /// The first thing that went wrong.
    pub error: Option<DpsError>,
}

impl Dps {
    /// For EpilogSlurmctld, which proves that the job has ended, unless Slurm shows it running again.
    pub fn release(&mut self, job: JobId) -> Result<(), DpsError> {
        self.delete_unless_running(job, self.deadline(), true)
            .map(drop)
    }

    /// Deletes the group only if Slurm confirms that the job is not running. Gives whether it did.
    pub(super) fn release_if_ended(
        &mut self,
        job: JobId,
        deadline: Instant,
    ) -> Result<bool, DpsError> {
        self.delete_unless_running(job, deadline, false)
    }

    /// Every run of a job has the same name, so Slurm is asked under the lock that the next run's PrologSlurmctld takes.
    fn delete_unless_running(
        &mut self,
        job: JobId,
        deadline: Instant,
        has_ended: bool,
    ) -> Result<bool, DpsError> {
        let group = self.controller.names.of(job);
        let subject = LockSubject::GroupOf(job);
        let Some(_lock) = self.controller.folder.lock(subject, deadline) else {
            return Err(DpsError::Busy(group));
        };
        match JobStatus::ask(&self.slurm, job) {
            Ok(Some(status)) if status.is_running => Ok(false),
            Err(error) if !has_ended => Err(error.into()),
            _ => self.delete(&group, deadline).map(|()| true),
        }
    }

    /// The jobs of this cluster's groups among `groups` that Slurm shows gone. COMPLETING is not gone.
    pub fn orphans(&self, groups: &[DpsGroup]) -> Result<Vec<JobId>, DpsError> {
        let names = &self.controller.names;
        let mut jobs = Vec::from_iter(groups.iter().filter_map(|group| names.job_of(group)));
        if !jobs.is_empty() {
            let queue = self.slurm.queue()?;
            jobs.retain(|job| *queue.location(*job) == JobLocation::Gone);
        }
        Ok(jobs)
    }

    /// Deletes the groups whose EpilogSlurmctld was lost, or could not reach DPS.
    pub fn sweep(&mut self, except: Option<JobId>) -> SweepResult {
        let mut sweep = SweepResult::default();
        let orphans = self.groups().and_then(|groups| self.orphans(&groups));
        let orphans = orphans.unwrap_or_else(|error| {
            sweep.error = Some(error);
            Vec::new()
        });
        for job in orphans.into_iter().filter(|job| Some(*job) != except) {
            match self.release_if_ended(job, self.deadline()) {
                Ok(true) => sweep.deleted.push(self.controller.names.of(job)),
                Ok(false) => {}
                Err(error) => {
                    // One group that DPS will not let go must not keep the others.
                    let is_hopeless = !matches!(error, DpsError::Refused(..) | DpsError::Busy(_));
                    sweep.error.get_or_insert(error);
                    if is_hopeless {
                        break;
                    }
                }
            }
        }
        sweep
    }
}
