//! Feeds a report from the history.

use std::collections::HashMap;

use libpower::run::GroupId;
use libpower::usage::{IdleStretch, Interval, Payer, SharedGpu, Usage, WholeGpus};

use super::database::{Database, Row};
use super::history::labels;
use super::parameter::params;
use super::{HistoryReader, StoreError, millis};

/// The history at one moment.
pub struct HistorySnapshot {
    database: Database,
}

impl HistoryReader {
    /// Connecting may take a while, so that is apart from [`HistorySnapshot::take_now`].
    pub fn snapshot(&self) -> Result<HistorySnapshot, StoreError> {
        let database = self.location.open_to_read()?;
        Ok(HistorySnapshot { database })
    }
}

/// A row's first two columns.
fn interval(row: &Row) -> Result<Interval, StoreError> {
    Ok(Interval {
        from: row.time(0)?,
        until: row.time(1)?,
    })
}

/// Who pays for the label in a row's third column.
fn payer(row: &Row, payers: &HashMap<i64, Payer>) -> Result<Payer, StoreError> {
    let label: Option<i64> = row.get(2)?;
    let payer = label.and_then(|label| payers.get(&label).copied());
    Ok(payer.unwrap_or(Payer::Hidden))
}

/// A row's fourth column.
fn run_id(row: &Row) -> Result<GroupId, StoreError> {
    row.get(3).map(|id: i64| GroupId(id as u64))
}

impl HistorySnapshot {
    pub fn take_now(&self) -> Result<(), StoreError> {
        self.database.freeze()
    }

    fn scan(
        &self,
        query: &str,
        time: Interval,
        take: impl FnMut(&Row) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        self.database
            .scan(query, params![millis(time.from), millis(time.until)], take)
    }

    /// Adds all that has ended.
    pub fn add_to(&self, usage: &mut Usage) -> Result<(), StoreError> {
        let payers: HashMap<i64, Payer> = labels(&self.database)?
            .iter()
            .map(|(id, label)| (*id, usage.payer(label)))
            .collect();
        let window = usage.window();

        let query = format!("SELECT started_ms, ended_ms, label, run_id, node, gpus, metered, joules, partial_joules, timed, throttled_s
            FROM holds {} WHERE ended_ms >= ?1 AND started_ms < ?2", self.database.by_index("holds_by_end"));
        self.scan(&query, window, |row| {
            let gpus = WholeGpus {
                count: row.get(5)?,
                measured: row.get(6)?,
                joules: row.get(7)?,
                partial_joules: row.get(8)?,
                timed: row.get(9)?,
                throttled_s: row.get(10)?,
            };
            let payer = payer(row, &payers)?;
            usage.add_whole(payer, run_id(row)?, row.text(4)?, interval(row)?, &gpus);
            Ok(())
        })?;

        let query = format!(
            "SELECT started_ms, ended_ms, label, id FROM runs {}
            WHERE ended_ms >= ?1 AND started_ms < ?2 AND refused = 0 AND has_holds = 0",
            self.database.by_index("runs_without_gpus")
        );
        self.scan(&query, window, |row| {
            usage.add_run_without_gpus(payer(row, &payers)?, run_id(row)?, interval(row)?);
            Ok(())
        })?;

        // To split a share that crosses the window's edge, the shares that overlap it are needed too.
        let shares = format!(
            "FROM holds {} WHERE shares IS NOT NULL AND ended_ms >= ?1 AND started_ms < ?2",
            self.database.by_index("holds_with_shares")
        );
        let mut extent = usage.shared_extent();
        let query = format!("SELECT min(started_ms), max(ended_ms) {shares} HAVING count(*) > 0");
        self.scan(&query, window, |row| {
            extent = extent.joined(interval(row)?);
            Ok(())
        })?;
        let query = format!("SELECT started_ms, ended_ms, label, node, shares {shares}");
        self.scan(&query, extent, |row| {
            let shares: Vec<SharedGpu> = row.json(4)?;
            usage.add_shares(payer(row, &payers)?, row.text(3)?, interval(row)?, &shares);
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
