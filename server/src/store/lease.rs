//! Which of the servers on one MariaDB database leads.
//!
//! The table `lease` has one row, with the leader's term and a count of its commits. Every commit raises that
//! count, on the condition that the term is still its own. So a server that has been replaced stores nothing, and
//! therefore grants nothing. That holds whenever a standby takes over, so its timing decides only how long an
//! outage lasts. It needs no clock but its own.

use std::time::{Duration, Instant};

use libpower::protocol::sync::Term;

use super::StoreError;
use super::database::Database;
use super::parameter::params;

/// A leader commits at least this often.
const RENEWAL: Duration = Duration::from_secs(1);
/// A standby takes over once it has seen no commit for this long.
const EXPIRY: Duration = Duration::from_secs(8);
/// MariaDB frees a named lock when its connection ends, which tells at once that a leader has stopped.
const LOCK: &str = "concat('gpupower ', md5(database()), ' ', ?1)";

pub struct Lease {
    pub term: Term,
    renewed: Instant,
}

impl Lease {
    pub fn is_due(&self) -> bool {
        self.renewed.elapsed() >= RENEWAL
    }

    /// Commits the open transaction, if this server still leads.
    pub fn commit(&mut self, database: &Database) -> Result<(), StoreError> {
        let began = Instant::now();
        self.renew(database)?;
        let committed = database.commit();
        committed.map_err(|error| StoreError::InDoubt(error.into()))?;
        self.renewed = began;
        Ok(())
    }

    /// No standby can take over from here until the transaction ends.
    pub fn renew(&self, database: &Database) -> Result<(), StoreError> {
        let statement = "UPDATE lease SET commits = commits + 1 WHERE term = ?1";
        if database.write(statement, params![self.term.0])? != 1 {
            return Err(StoreError::Deposed);
        }
        Ok(())
    }
}

/// What a standby has seen of the lease.
#[derive(Default)]
pub struct Watch(Option<((u32, i64), Instant)>);

impl Watch {
    /// Takes the lease if nobody has it. The new term is above `newest` too.
    pub fn try_to_lead(
        &mut self,
        database: &Database,
        newest: Term,
    ) -> Result<Option<Lease>, StoreError> {
        let query = "SELECT term, commits FROM lease";
        let Some(seen) = database
            .rows(query, &[], |row| Ok((row.get(0)?, row.get(1)?)))?
            .pop()
        else {
            return Ok(None);
        };
        let since = match self.0 {
            Some((last, since)) if last == seen => since,
            _ => self.0.insert((seen, Instant::now())).1,
        };
        let (old, commits) = seen;
        if since.elapsed() < EXPIRY && !ask(database, &format!("IS_FREE_LOCK({LOCK})"), old)? {
            return Ok(None);
        }
        let new = old.max(newest.0) + 1;
        if !ask(database, &format!("GET_LOCK({LOCK}, 0)"), new)? {
            return Ok(None);
        }
        let renewed = Instant::now();
        let statement = "UPDATE lease SET term = ?1 WHERE term = ?2 AND commits = ?3";
        if database.execute(statement, params![new, old, commits])? == 1 {
            return Ok(Some(Lease {
                term: Term(new),
                renewed,
            }));
        }
        ask(database, &format!("RELEASE_LOCK({LOCK})"), new)?;
        Ok(None)
    }
}

fn ask(database: &Database, question: &str, term: u32) -> Result<bool, StoreError> {
    Ok(database.number(&format!("SELECT {question}"), params![term])? == Some(1))
}
