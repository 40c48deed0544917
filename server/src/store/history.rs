//! Reads the history on connections of its own, so that a long query holds up no job.

use std::path::{Path, PathBuf};

use libpower::hold::{Hold, Period};
use libpower::job::JobName;
use libpower::ledger::Event;
use libpower::run::{Run, RunFilter};
use libpower::units::Timestamp;
use rusqlite::{Connection, OpenFlags, params};

use super::{DATABASE, StoreError, select};

const MOST_ROWS: u32 = 100_000;

pub struct History {
    path: PathBuf,
}

fn holds_of(database: &Connection, run: &Run) -> Result<Vec<Hold>, StoreError> {
    select(
        database,
        "SELECT json FROM holds WHERE run_id = ?1",
        [run.id.0 as i64],
    )
}

impl History {
    pub fn new(state_dir: &Path) -> History {
        History {
            path: state_dir.join(DATABASE),
        }
    }

    /// A connection that sees one moment of the database.
    fn connect(&self) -> Result<Connection, StoreError> {
        let database = Connection::open_with_flags(&self.path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        database.execute_batch("BEGIN")?;
        Ok(database)
    }

    /// A job's latest run, with its whole timeline.
    pub fn latest_run(&self, job: JobName) -> Result<Option<(Run, Vec<Hold>)>, StoreError> {
        let database = self.connect()?;
        let latest = |condition: &str| {
            format!(
                "SELECT json FROM runs WHERE {condition} ORDER BY started_ms DESC, id DESC LIMIT 1"
            )
        };
        let mut runs: Vec<Run> = match job {
            JobName::Plain(id) => select(&database, &latest("job_id = ?1"), [id.0])?,
            alias => select(&database, &latest("alias = ?1"), [alias.to_string()])?,
        };
        let Some(run) = runs.pop() else {
            return Ok(None);
        };
        let mut holds = holds_of(&database, &run)?;
        for hold in &mut holds {
            for gpu in &mut hold.gpus {
                let query =
                    "SELECT json FROM periods WHERE hold_id = ?1 AND uuid = ?2 ORDER BY from_ms";
                let mut earlier: Vec<Period> = select(&database, query, [&hold.id.0, &gpu.uuid])?;
                earlier
                    .retain(|period| gpu.latest().is_none_or(|latest| period.from < latest.from));
                gpu.timeline.splice(..0, earlier);
            }
        }
        Ok(Some((run, holds)))
    }

    /// The newest runs that pass the filter. Their timelines have only the latest period.
    pub fn runs(
        &self,
        filter: &RunFilter,
        owner: Option<u32>,
        limit: u32,
    ) -> Result<Vec<(Run, Vec<Hold>)>, StoreError> {
        let database = self.connect()?;
        let mut statement = database.prepare(
            "SELECT json FROM runs WHERE ?1 IS NULL OR uid = ?1 ORDER BY started_ms DESC, id DESC",
        )?;
        let mut found = Vec::new();
        for json in statement.query_map([owner], |row| row.get::<_, String>(0))? {
            if found.len() >= limit.min(MOST_ROWS) as usize {
                break;
            }
            let run: Run = serde_json::from_str(&json?)?;
            if filter.accepts(&run) {
                let holds = holds_of(&database, &run)?;
                found.push((run, holds));
            }
        }
        Ok(found)
    }

    pub fn events(&self, since: Option<Timestamp>, limit: u32) -> Result<Vec<Event>, StoreError> {
        let query = "SELECT json_object('at_ms', at_ms, 'who', who, 'what', what) FROM events WHERE at_ms >= ?1 ORDER BY id DESC LIMIT ?2";
        let mut events = select(
            &self.connect()?,
            query,
            params![since.unwrap_or_default().0 as i64, limit.min(MOST_ROWS)],
        )?;
        events.reverse();
        Ok(events)
    }
}
