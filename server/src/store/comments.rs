//! The jobs whose energy has yet to go into Slurm's accounting. The list outlasts a restart, and an outage of slurmdbd.

use libpower::units::{JobId, Timestamp};

use super::parameter::params;
use super::{HistoryReader, Store, StoreError, millis};

#[derive(Clone, Copy, Debug)]
pub struct DueComment {
    pub job: JobId,
    /// When the job's figures last changed.
    pub since: Timestamp,
}

impl Store {
    pub fn want_comment(&self, job: JobId, now: Timestamp) -> Result<(), StoreError> {
        self.write(
            "REPLACE INTO comments VALUES (?1, ?2, ?2)",
            params![job.0, millis(now)],
        )
    }

    /// Without a time to try again, it is done. A job whose figures have changed meanwhile stays due.
    pub fn settle_comment(
        &self,
        comment: DueComment,
        again: Option<Timestamp>,
    ) -> Result<(), StoreError> {
        let (job, since) = (comment.job.0, millis(comment.since));
        match again {
            Some(due) => self.write(
                "UPDATE comments SET due_ms = ?3 WHERE job_id = ?1 AND since_ms = ?2",
                params![job, since, millis(due)],
            ),
            None => self.write(
                "DELETE FROM comments WHERE job_id = ?1 AND since_ms = ?2",
                params![job, since],
            ),
        }
    }
}

impl HistoryReader {
    pub fn due_comments(&self, now: Timestamp, most: u32) -> Result<Vec<DueComment>, StoreError> {
        let query =
            "SELECT job_id, since_ms FROM comments WHERE due_ms <= ?1 ORDER BY due_ms LIMIT ?2";
        self.connect()?
            .rows(query, params![millis(now), most], |row| {
                Ok(DueComment {
                    job: JobId(row.get(0)?),
                    since: row.time(1)?,
                })
            })
    }
}
