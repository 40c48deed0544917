//! A licence's count, its reservations, and the jobs that hold it or wait for it.

use std::time::Duration;

use libpower::job::JobName;
use libpower::units::{JobId, Timestamp, Watts};

use super::job::parse_elapsed;
use super::{Slurm, SlurmError, shown_settings};
use crate::fields::field;
use crate::licence::{BACKFILL, LUA_PLUGIN, NeededWord, count_in};

/// A list of licences may hold a bar. Only the last column can hold anything else.
const JOB_FORMAT: &str = "--Format=JobArrayID:^,JobID:^,State:^,Reason:^,EndTime:^,TimeLimit:^,Licenses:^,admin_comment:";
/// Slurm ends a reservation without an end after this long, and plans a job without a limit for as long.
pub const YEAR: Duration = Duration::from_secs(365 * 86_400);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub name: String,
    pub start: Timestamp,
    pub end: Timestamp,
    /// How many of the licence it has.
    pub watts: Watts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It could start, but for nodes, licences or more important jobs.
    Waiting,
    /// It is pending for another reason, such as a hold or a dependency.
    Ineligible,
    Running,
    /// It is suspended or completing, and still has its licences.
    Paused,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QueuedJob {
    pub id: JobId,
    /// Absent for the tasks of an array that are still one record.
    pub name: Option<JobName>,
    pub stage: Stage,
    pub end: Option<Timestamp>,
    pub time_limit: Duration,
    pub licences: String,
    pub watts: Watts,
    /// What the Lua module has noted for a later part of a heterogeneous job.
    pub noted_watts: Option<Watts>,
}

fn time(seconds: &str) -> Option<Timestamp> {
    Some(Timestamp(seconds.parse::<u64>().ok()?.checked_mul(1000)?))
}

fn parse_total(answer: &str, licence: &str) -> Option<Watts> {
    let mut rows = answer.lines();
    let row = rows.find(|row| field(row, "LicenseName=") == Some(licence))?;
    field(row, "Total=")?.parse().ok().map(Watts)
}

fn parse_reservations(answer: &str, licence: &str) -> Vec<Reservation> {
    let rows = answer.lines().filter_map(|row| {
        Some(Reservation {
            name: field(row, "ReservationName=")?.to_owned(),
            start: time(field(row, "StartTime=")?)?,
            end: time(field(row, "EndTime=")?).unwrap_or(Timestamp(u64::MAX)),
            watts: count_in(field(row, "Licenses=")?, licence),
        })
    });
    rows.collect()
}

/// A line of another shape is the rest of some admin's comment.
fn parse_job(row: &str, licence: &str) -> Option<QueuedJob> {
    let columns = Vec::from_iter(row.splitn(8, '^').map(str::trim));
    let [name, id, state, reason, end, limit, licences, comment] = columns[..] else {
        return None;
    };
    let stage = match (state, reason) {
        ("PENDING", "None" | "Licenses" | "Priority" | "Resources") => Stage::Waiting,
        ("PENDING", _) => Stage::Ineligible,
        ("RUNNING" | "CONFIGURING", _) => Stage::Running,
        _ => Stage::Paused,
    };
    let noted = field(comment, &format!("{licence}="));
    Some(QueuedJob {
        id: JobId(id.parse().ok()?),
        name: name.parse().ok(),
        stage,
        end: time(end),
        time_limit: parse_elapsed(limit).unwrap_or(YEAR),
        licences: licences.to_owned(),
        watts: count_in(licences, licence),
        noted_watts: noted.and_then(|watts| watts.parse().ok()).map(Watts),
    })
}

impl Slurm {
    /// What the running controller's settings lack.
    pub fn missing_words(&self) -> Result<Vec<NeededWord>, SlurmError> {
        let shown = self.run("scontrol", &["show", "config"])?;
        let mut words = vec![LUA_PLUGIN, BACKFILL];
        words.retain(|word| !shown_settings(&shown, word.key).any(|list| word.is_in(list)));
        Ok(words)
    }

    /// Absent if the running controller has no such licence.
    pub fn licence_total(&self, licence: &str) -> Result<Option<Watts>, SlurmError> {
        let answer = self.run("scontrol", &["--oneliner", "show", "licenses"])?;
        Ok(parse_total(&answer, licence))
    }

    /// Every reservation, whether or not it has the licence.
    pub fn reservations(&self, licence: &str) -> Result<Vec<Reservation>, SlurmError> {
        let answer = self.run("scontrol", &["--oneliner", "show", "reservations"])?;
        Ok(parse_reservations(&answer, licence))
    }

    /// It has no nodes, and may take more than is free.
    pub fn create_reservation(&self, it: &Reservation, licence: &str) -> Result<(), SlurmError> {
        let arguments = [
            "create",
            "reservation",
            &format!("ReservationName={}", it.name),
            &format!("StartTime=uts{}", it.start.0 / 1000),
            &format!("EndTime=uts{}", it.end.0 / 1000),
            &format!("Licenses={licence}:{}", it.watts.0),
            "Users=root",
            "Flags=ANY_NODES,IGNORE_JOBS",
        ];
        self.run("scontrol", &arguments).map(drop)
    }

    pub fn resize_reservation(&self, it: &Reservation, licence: &str) -> Result<(), SlurmError> {
        let which = format!("ReservationName={}", it.name);
        let count = format!("Licenses={licence}:{}", it.watts.0);
        self.run("scontrol", &["update", &which, &count]).map(drop)
    }

    pub fn delete_reservation(&self, name: &str) -> Result<(), SlurmError> {
        let which = format!("ReservationName={name}");
        self.run("scontrol", &["delete", &which]).map(drop)
    }

    /// The jobs that have not ended, the most important first.
    pub fn queued_jobs(&self, licence: &str) -> Result<Vec<QueuedJob>, SlurmError> {
        let states = "--states=PENDING,RUNNING,CONFIGURING,SUSPENDED,STOPPED,COMPLETING";
        let answer = self.squeue(&[states, "--sort=-p,i", JOB_FORMAT])?;
        let rows = answer.lines().filter_map(|row| parse_job(row, licence));
        Ok(rows.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_s_row_gives_its_watts_and_those_that_were_noted() {
        let row = "7+1^8^PENDING^BeginTime^N/A^1-00:00:00^a|b^ours ^ watts=600";
        let job = parse_job(row, "watts").unwrap();
        assert_eq!(job.name, Some(JobName::HetPart(JobId(7), 1)));
        assert_eq!((job.watts, job.noted_watts), (Watts(0), Some(Watts(600))));
        assert_eq!(job.time_limit.as_secs(), 86_400);

        let row = "9_[2-5]^9^PENDING^Licenses^N/A^UNLIMITED^watts:300^(null)";
        let job = parse_job(row, "watts").unwrap();
        assert_eq!((job.name, job.stage), (None, Stage::Waiting));
        assert_eq!((job.watts, job.time_limit), (Watts(300), YEAR));
    }
}
