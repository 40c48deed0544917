//! What became of a job's group. PrologSlurmctld leaves it at the end of the job's AdminComment.
//!
//! It is the one thing that the controller can write, nodes can read without gpupowerd, and users cannot forge.

use libpower::dps::DpsOutcome;
use libpower::hostlist::expand;
use libpower::job::JobName;
use libpower::request::Request;
use libpower::units::{JobId, Timestamp};
use serde::{Deserialize, Serialize};
use slurm::commands::{Slurm, SlurmError};

const MARK: &str = "gpupower-dps=";
const COLUMNS: &str = "--Format=JobID:|,State:|,UserID:|,NodeList:|,admin_comment:";
/// Any other state, known or not, counts as running.
const NOT_RUNNING: [&str; 15] = [
    "PENDING",
    "COMPLETING",
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
    "OUT_OF_MEMORY",
    "REQUEUED",
    "REQUEUE_HOLD",
    "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub outcome: DpsOutcome,
    pub request: Request,
    pub restart_count: u32,
    pub at_ms: Timestamp,
}

/// One job, as Slurm shows it now.
#[derive(Clone, Debug, PartialEq)]
pub struct JobStatus {
    pub is_running: bool,
    pub uid: u32,
    pub nodes: Vec<String>,
    pub note: Option<Note>,
    /// The AdminComment without the note.
    site_comment: String,
}

fn id_of(line: &str) -> Option<JobId> {
    line.split_once('|')?.0.parse().ok().map(JobId)
}

impl JobStatus {
    /// `None` once Slurm has forgotten the job.
    pub fn ask(slurm: &Slurm, job: JobId) -> Result<Option<JobStatus>, SlurmError> {
        match slurm.job_rows(job, COLUMNS) {
            Err(SlurmError::Failed { message, .. }) if message.contains("Invalid job id") => {
                Ok(None)
            }
            answer => JobStatus::parse(&answer?, job),
        }
    }

    /// An array's or a heterogeneous job's id brings its other parts too, and a comment may have line breaks.
    pub fn parse(answer: &str, job: JobId) -> Result<Option<JobStatus>, SlurmError> {
        let mut lines = answer.lines().skip_while(|line| id_of(line) != Some(job));
        let Some(row) = lines.next() else {
            return Ok(None);
        };
        let unexpected = SlurmError::Unexpected(row.to_owned());
        let [_, state, uid, nodes, comment] = row.splitn(5, '|').collect::<Vec<_>>()[..] else {
            return Err(unexpected);
        };
        let rest = lines.take_while(|line| id_of(line).is_none());
        let comment = Vec::from_iter([comment].into_iter().chain(rest)).join("\n");
        let (before, marked) = comment.split_once(MARK).unwrap_or((&comment, ""));
        // A site's own hook may have added to the comment since.
        let mut notes = serde_json::Deserializer::from_str(marked).into_iter();
        let note = notes.next().and_then(Result::ok);
        let after = note.as_ref().map_or("", |_| &marked[notes.byte_offset()..]);
        Ok(Some(JobStatus {
            is_running: !NOT_RUNNING.contains(&state),
            uid: uid.parse().map_err(|_| unexpected)?,
            nodes: expand(nodes).unwrap_or_default(),
            note,
            site_comment: match before.trim_end() {
                "(null)" | "N/A" => String::new(),
                before => format!("{before}{}", after.trim_end()),
            },
        }))
    }
}

impl Note {
    /// Replaces an earlier run's note, and keeps what the site has written.
    pub fn leave(
        &self,
        slurm: &Slurm,
        job: JobId,
        alias: Option<JobName>,
    ) -> Result<(), SlurmError> {
        let status = JobStatus::ask(slurm, job)?;
        let of_site = status.map(|status| status.site_comment).unwrap_or_default();
        let note = serde_json::to_string(self)
            .map_err(|error| SlurmError::Unexpected(error.to_string()))?;
        let gap = if of_site.is_empty() { "" } else { " " };
        // An array's or a heterogeneous job's plain id would change all of its parts.
        let name = alias.unwrap_or(JobName::Plain(job));
        slurm.update_job(name, &format!("AdminComment={of_site}{gap}{MARK}{note}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_note_is_told_apart_from_the_site_s_comment() {
        let note = Note {
            outcome: DpsOutcome::new("a|b".to_owned(), None),
            request: Request::NONE,
            restart_count: 1,
            at_ms: Timestamp(5),
        };
        let json = serde_json::to_string(&note).unwrap();
        let answer = format!(
            "8|COMPLETING|5|n3|(null)\n7|STOPPED|5|n[1-2]|two\nlines {MARK}{json},later\n9|PENDING|5||x\n"
        );
        let status = |job| JobStatus::parse(&answer, JobId(job)).unwrap();
        let expected = JobStatus {
            is_running: true,
            uid: 5,
            nodes: vec!["n1".to_owned(), "n2".to_owned()],
            note: Some(note),
            site_comment: "two\nlines,later".to_owned(),
        };
        assert_eq!(status(7), Some(expected));
        let ending = status(8).unwrap();
        assert!(!ending.is_running && ending.note.is_none() && ending.site_comment.is_empty());
        assert_eq!(status(10), None);
    }
}
