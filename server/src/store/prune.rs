//! Deletes old history, a few rows at a time.

use libpower::units::Timestamp;
use rusqlite::params;

use super::{Store, StoreError, millis, select_id};

/// A run is over only once the ledger has let go of it and all of its allocations.
const OLDEST_RUN: &str = "SELECT id FROM runs INDEXED BY runs_by_start
    WHERE started_ms < ?1 AND ended_ms < ?1
        AND NOT EXISTS (SELECT 1 FROM groups WHERE groups.id = runs.id)
        AND NOT EXISTS (SELECT 1 FROM holds INDEXED BY holds_by_run WHERE run_id = runs.id AND (holds.ended_ms IS NULL OR holds.ended_ms >= ?1))
    ORDER BY started_ms LIMIT 1";

/// These take a time or a run's id, and the most rows to delete.
const OLD_ROWS: [&str; 2] = [
    "DELETE FROM events WHERE id IN (SELECT id FROM events WHERE at_ms < ?1 LIMIT ?2)",
    "DELETE FROM idle WHERE until_ms IN (SELECT until_ms FROM idle WHERE until_ms < ?1 LIMIT ?2)",
];
const ROWS_OF_RUN: [&str; 3] = [
    "DELETE FROM periods WHERE (hold_id, uuid, from_ms) IN
        (SELECT hold_id, uuid, from_ms FROM holds JOIN periods ON hold_id = holds.id WHERE run_id = ?1 LIMIT ?2)",
    "DELETE FROM holds WHERE rowid IN (SELECT rowid FROM holds WHERE run_id = ?1 LIMIT ?2)",
    "DELETE FROM runs WHERE id = ?1 AND ?2 > 0",
];

impl Store {
    /// Deletes at most `most` rows of what ended before `cutoff`. Returns whether there may be more.
    pub fn prune(&self, cutoff: Timestamp, most: u32) -> Result<bool, StoreError> {
        let mut left = self.delete(&OLD_ROWS, millis(cutoff), most)?;
        while left > 0 {
            let Some(run) = select_id(&self.database, OLDEST_RUN, millis(cutoff))? else {
                return Ok(false);
            };
            left = self.delete(&ROWS_OF_RUN, run, left)?;
        }
        Ok(true)
    }

    /// A statement deletes nothing until those before it are through. Returns what is left of `most`.
    fn delete(&self, statements: &[&str], key: i64, most: u32) -> Result<u32, StoreError> {
        statements.iter().try_fold(most, |left, statement| {
            let deleted = self.write_counting(statement, params![key, left])?;
            Ok(left.saturating_sub(deleted as u32))
        })
    }
}
