//! Feeds a report from the history.

use std::collections::HashMap;

use libpower::run::GroupId;
use libpower::usage::{IdleStretch, Interval, Payer, SharedGpu, Usage, WholeGpus};
use rusqlite::{Connection, Row};

use super::history::labels;
use super::{HistoryReader, StoreError, millis, time_at};

/// The history at one moment.
pub struct HistorySnapshot {
    database: Connection,
}

impl HistoryReader {
    pub fn snapshot(&self) -> Result<HistorySnapshot, StoreError> {
        let database = self.connect()?;
        database.query_row("SELECT count(*) FROM ledger", [], |_| Ok(()))?;
        Ok(HistorySnapshot { database })
    }
}

/// A row's first two columns.
fn interval(row: &Row) -> rusqlite::Result<Interval> {
    Ok(Interval {
        from: time_at(row, 0)?,
        until: time_at(row, 1)?,
    })
}

/// Who pays for the label in a row's third column.
fn payer(row: &Row, payers: &HashMap<i64, Payer>) -> rusqlite::Result<Payer> {
    let label: Option<i64> = row.get(2)?;
    let payer = label.and_then(|label| payers.get(&label).copied());
    Ok(payer.unwrap_or(Payer::Hidden))
}

/// A row's fourth column.
fn run_id(row: &Row) -> rusqlite::Result<GroupId> {
    row.get(3).map(|id: i64| GroupId(id as u64))
}

fn text<'a>(row: &'a Row, column: usize) -> rusqlite::Result<&'a str> {
    Ok(row.get_ref(column)?.as_str()?)
}

impl HistorySnapshot {
    fn scan(
        &self,
        query: &str,
        time: Interval,
        mut take: impl FnMut(&Row) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let mut statement = self.database.prepare(query)?;
        let mut rows = statement.query([millis(time.from), millis(time.until)])?;
        while let Some(row) = rows.next()? {
            take(row)?;
        }
        Ok(())
    }

    /// Adds all that has ended.
    pub fn add_to(&self, usage: &mut Usage) -> Result<(), StoreError> {
        let payers: HashMap<i64, Payer> = labels(&self.database)?
            .iter()
            .map(|(id, label)| (*id, usage.payer(label)))
            .collect();
        let window = usage.window();

        let query = "SELECT started_ms, ended_ms, label, run_id, node, gpus, metered, joules, partial_joules, timed, throttled_s
            FROM holds INDEXED BY holds_by_end WHERE ended_ms >= ?1 AND started_ms < ?2";
        self.scan(query, window, |row| {
            let gpus = WholeGpus {
                count: row.get(5)?,
                measured: row.get(6)?,
                joules: row.get(7)?,
                partial_joules: row.get(8)?,
                timed: row.get(9)?,
                throttled_s: row.get(10)?,
            };
            let payer = payer(row, &payers)?;
            usage.add_whole(payer, run_id(row)?, text(row, 4)?, interval(row)?, &gpus);
            Ok(())
        })?;

        let query = "SELECT started_ms, ended_ms, label, id FROM runs INDEXED BY runs_without_gpus
            WHERE ended_ms >= ?1 AND started_ms < ?2 AND refused = 0 AND has_holds = 0";
        self.scan(query, window, |row| {
            usage.add_run_without_gpus(payer(row, &payers)?, run_id(row)?, interval(row)?);
            Ok(())
        })?;

        // To split a share that crosses the window's edge, the shares that overlap it are needed too.
        let shares = "FROM holds INDEXED BY holds_with_shares WHERE shares IS NOT NULL AND ended_ms >= ?1 AND started_ms < ?2";
        let mut extent = usage.shared_extent();
        let query =
            format!("SELECT coalesce(min(started_ms), ?1), coalesce(max(ended_ms), ?2) {shares}");
        self.scan(&query, window, |row| {
            extent = extent.joined(interval(row)?);
            Ok(())
        })?;
        let query = format!("SELECT started_ms, ended_ms, label, node, shares {shares}");
        self.scan(&query, extent, |row| {
            let shares: Vec<SharedGpu> = serde_json::from_str(text(row, 4)?)?;
            usage.add_shares(payer(row, &payers)?, text(row, 3)?, interval(row)?, &shares);
            Ok(())
        })?;

        let query = "SELECT from_ms, until_ms, gpus, metered_s, joules FROM idle WHERE until_ms >= ?1 AND from_ms < ?2";
        self.scan(query, window, |row| {
            usage.add_idle(&IdleStretch {
                time: interval(row)?,
                gpus: row.get(2)?,
                measured_s: row.get(3)?,
                joules: row.get(4)?,
            });
            Ok(())
        })
    }
}
