//! Deletes old history, a few rows at a time.

use libpower::units::Timestamp;
use rusqlite::types::Value;

use super::parameter::{listed, params};
use super::{Store, StoreError, millis};

/// A table, the columns of its key, and where to find rows by a time or by a run's id.
type Rows = (&'static str, &'static [&'static str], &'static str);

const OLD_ROWS: [Rows; 3] = [
    ("peaks", &["from_ms", "domain"], "peaks WHERE from_ms < ?1"),
    ("events", &["id"], "events WHERE at_ms < ?1"),
    ("idle", &["until_ms"], "idle WHERE until_ms < ?1"),
];
const ROWS_OF_RUN: [Rows; 5] = [
    (
        "steps",
        &["hold_id", "step"],
        "holds JOIN steps ON hold_id = holds.id WHERE run_id = ?1",
    ),
    (
        "findings",
        &["hold_id"],
        "holds JOIN findings ON hold_id = holds.id WHERE holds.run_id = ?1",
    ),
    (
        "periods",
        &["hold_id", "uuid", "from_ms"],
        "holds JOIN periods ON hold_id = holds.id WHERE run_id = ?1",
    ),
    ("holds", &["id"], "holds WHERE run_id = ?1"),
    ("runs", &["id"], "runs WHERE id = ?1"),
];

impl Store {
    /// Deletes at most `most` rows of what ended before `cutoff`. Returns whether there may be more.
    pub fn prune(&self, cutoff: Timestamp, most: u32) -> Result<bool, StoreError> {
        // A run is over only once the ledger has let go of it and all of its allocations.
        let oldest_run = format!(
            "SELECT id FROM runs {} WHERE started_ms < ?1 AND ended_ms < ?1
                AND NOT EXISTS (SELECT 1 FROM `groups` WHERE `groups`.id = runs.id)
                AND NOT EXISTS (SELECT 1 FROM holds {} WHERE run_id = runs.id AND (holds.ended_ms IS NULL OR holds.ended_ms >= ?1))
            ORDER BY started_ms LIMIT 1",
            self.database.by_index("runs_by_start"),
            self.database.by_index("holds_by_run")
        );
        let mut left = self.delete(&OLD_ROWS, millis(cutoff), most)?;
        while left > 0 {
            let Some(run) = self.database.number(&oldest_run, params![millis(cutoff)])? else {
                return Ok(false);
            };
            left = self.delete(&ROWS_OF_RUN, run, left)?;
        }
        Ok(true)
    }

    /// No row of a table goes until those before it are through. Returns what is left of `left`.
    fn delete(&self, tables: &[Rows], by: i64, mut left: u32) -> Result<u32, StoreError> {
        for (table, key, source) in tables {
            let query = format!("SELECT {} FROM {source} LIMIT ?2", key.join(", "));
            let found: Vec<Vec<Value>> = self.database.rows(&query, params![by, left], |row| {
                (0..key.len()).map(|column| row.get(column)).collect()
            })?;
            let is_row = Vec::from_iter(
                key.iter()
                    .zip(1..)
                    .map(|(name, at)| format!("{name} = ?{at}")),
            );
            let statement = format!("DELETE FROM {table} WHERE {}", is_row.join(" AND "));
            for values in found {
                self.write(&statement, &listed(&values))?;
                left -= 1;
            }
        }
        Ok(left)
    }
}
