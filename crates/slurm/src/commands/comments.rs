//! Adds to a job's AdminComment. Slurm can only replace the whole field, so it is read first.

use libpower::job::JobName;
use libpower::units::JobId;

use super::{Slurm, SlurmError};
use crate::version::SlurmVersion;

/// No comment has it, unlike `|` and line breaks.
const SEPARATOR: char = '\u{1f}';
const ENERGY_KEYS: [&str; 4] = [
    "gpu_energy_j",
    "gpu_energy_at_least_j",
    "gpu_energy_at_most_j",
    "gpu_energy_all_runs_j",
];
const NOT_OVER: [&str; 5] = ["PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "REQUEUED"];

#[derive(Debug, PartialEq)]
pub enum Noted {
    Done,
    /// slurmdbd has yet to store the job's end, which would overwrite the note.
    TooEarly,
    /// sacctmgr would have changed the text that is there, so the note is in SystemComment.
    InSystemComment,
    Impossible,
}

fn with_word(comment: &str, word: &str) -> String {
    let gap = if comment.is_empty() { "" } else { " " };
    format!("{comment}{gap}{word}")
}

/// The comment with these figures at its end, in the place of any earlier ones.
fn with_energy(comment: &str, figures: &str) -> String {
    let mut own = comment;
    loop {
        let (before, last) = own.rsplit_once(' ').unwrap_or(("", own));
        if last
            .split_once('=')
            .is_none_or(|(key, _)| !ENERGY_KEYS.contains(&key))
        {
            return with_word(own, figures);
        }
        own = before;
    }
}

/// sacctmgr turns quotes into backticks, leaves backslashes to SQL, and before 23.02 turns all to lower case.
fn survives_sacctmgr(text: &str, version: SlurmVersion) -> bool {
    !text.contains(['"', '\'', '\\'])
        && (version.at_least(23, 2) || !text.contains(|c: char| c.is_ascii_uppercase()))
}

impl Slurm {
    /// For a job that is still running. The text must be gpupower's own.
    pub fn add_admin_comment(
        &self,
        id: JobId,
        name: JobName,
        text: &str,
    ) -> Result<(), SlurmError> {
        let answer = self.job_rows(
            id,
            &format!("--Format=JobID:{SEPARATOR},admin_comment:{SEPARATOR}"),
        )?;
        let fields = Vec::from_iter(answer.split(SEPARATOR));
        let mut rows = fields.chunks_exact(2);
        let Some(row) = rows.find(|row| row[0].trim() == id.to_string()) else {
            return Err(SlurmError::Unexpected(answer));
        };
        let comment = if ["(null)", "N/A"].contains(&row[1]) {
            ""
        } else {
            row[1]
        };
        self.update_job(name, &format!("AdminComment={}", with_word(comment, text)))
    }

    /// Adds `figures`, whose words all have one of `ENERGY_KEYS`, to the accounting record of a job that has ended.
    pub fn note_energy(&self, job: JobName, uid: u32, figures: &str) -> Result<Noted, SlurmError> {
        let (jobs, delimiter) = (format!("--jobs={job}"), format!("--delimiter={SEPARATOR}"));
        let format = "--format=UID,AdminComment,SystemComment,State";
        let query = [
            "--allocations",
            "--allusers",
            "--noheader",
            "--parsable2",
            &delimiter,
            format,
            &jobs,
        ];
        let answer = self.run("sacct", &query)?;
        // A job that has shrunk has one record more for each earlier size.
        let resized = format!("{SEPARATOR}RESIZING\n");
        let answer = answer.rsplit(&resized).next().unwrap_or_default();
        let fields = Vec::from_iter(answer.strip_suffix('\n').unwrap_or(answer).split(SEPARATOR));
        let (admin_comment, system_comment) = match fields[..] {
            [_] => return Ok(Noted::TooEarly),
            [.., state] if NOT_OVER.contains(&state) => return Ok(Noted::TooEarly),
            [owner, admin, system, _] if owner == uid.to_string() => (admin, system),
            // slurmdbd can store a job's end before its start, and the record has no owner until then.
            [_, _, _, _] => return Ok(Noted::TooEarly),
            // The name stands for other jobs too.
            _ => return Ok(Noted::Impossible),
        };
        let version = self.run("sacctmgr", &["--version"])?;
        let version = version
            .parse()
            .map_err(|_| SlurmError::Unexpected(version))?;
        let (field, comment, noted) = if survives_sacctmgr(admin_comment, version) {
            ("AdminComment", admin_comment, Noted::Done)
        } else if survives_sacctmgr(system_comment, version) {
            ("SystemComment", system_comment, Noted::InSystemComment)
        } else {
            return Ok(Noted::Impossible);
        };
        let which = format!("JobID={job}");
        let setting = format!("{field}=\"{}\"", with_energy(comment, figures));
        self.run(
            "sacctmgr",
            &[
                "--immediate",
                "modify",
                "job",
                "where",
                &which,
                "set",
                &setting,
            ],
        )?;
        Ok(noted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn earlier_figures_are_replaced_and_all_else_stays() {
        let new = "gpu_energy_j=9";
        assert_eq!(with_energy("", new), new);
        assert_eq!(with_energy("a  b\nc", new), "a  b\nc gpu_energy_j=9");
        assert_eq!(
            with_energy("x gpu_energy_j=1 gpu_energy_all_runs_j=2", new),
            "x gpu_energy_j=9"
        );
        assert_eq!(with_energy("gpu_energy_at_least_j=1", new), new);
        assert_eq!(
            with_energy("a gpu_energy_budget=5", new),
            "a gpu_energy_budget=5 gpu_energy_j=9"
        );
    }

    #[test]
    fn capitals_survive_from_23_02_and_quotes_never() {
        let [old, new] = [(22, 5), (23, 2)].map(|(year, month)| SlurmVersion::new(year, month, 0));
        assert!(survives_sacctmgr("ticket=7 | x", old));
        assert!(!survives_sacctmgr("JS1:Ab", old) && survives_sacctmgr("JS1:Ab", new));
        assert!(!survives_sacctmgr(r#"{"a":1}"#, new));
    }
}
