//! Feeds a report from the history.

use std::collections::HashMap;

use libpower::run::GroupId;
use libpower::usage::{
    Findings, IdleStretch, Interval, Payer, SharedGpu, Tariffs, Usage, WholeGpus,
};

use super::database::{Database, Row};
use super::history::labels;
use super::parameter::params;
use super::tariffs::tariffs;
use super::{HistoryReader, StoreError, UNLABELLED_BELOW, get, millis};

/// The history at one moment.
pub struct HistorySnapshot {
    pub(super) database: Database,
}

/// The first five columns of a query for ended allocations.
pub(super) struct Held<'a> {
    pub time: Interval,
    /// No label has the id 0, which stands for an allocation whose run is not stored yet.
    pub label: i64,
    pub run: GroupId,
    pub node: &'a str,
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

impl HistorySnapshot {
    pub fn take_now(&self) -> Result<(), StoreError> {
        self.database.freeze()
    }

    pub fn tariffs(&self) -> Result<Tariffs, StoreError> {
        tariffs(&self.database)
    }

    /// Whether some runs of release 0.1.0 still lack their findings, and their newer names such as the partition.
    pub fn has_old_labels(&self) -> Result<bool, StoreError> {
        Ok(get::<i64>(&self.database, UNLABELLED_BELOW)?.is_some())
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

    pub(super) fn scan_held(
        &self,
        query: &str,
        time: Interval,
        mut take: impl FnMut(Held, &Row) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        self.scan(query, time, |row| {
            let held = Held {
                time: interval(row)?,
                label: row.get::<Option<i64>>(2)?.unwrap_or(0),
                run: GroupId(row.get::<i64>(3)? as u64),
                node: row.text(4)?,
            };
            take(held, row)
        })
    }

    pub(super) fn scan_whole_gpus(
        &self,
        window: Interval,
        mut take: impl FnMut(Held, &WholeGpus),
    ) -> Result<(), StoreError> {
        let query = format!(
            "SELECT started_ms, ended_ms, label, run_id, node, gpus, metered, joules, partial_joules, timed, throttled_s
             FROM holds {} WHERE ended_ms >= ?1 AND started_ms < ?2",
            self.database.by_index("holds_by_end")
        );
        self.scan_held(&query, window, |held, row| {
            let gpus = WholeGpus {
                count: row.get(5)?,
                measured: row.get(6)?,
                joules: row.get(7)?,
                partial_joules: row.get(8)?,
                timed: row.get(9)?,
                throttled_s: row.get(10)?,
            };
            take(held, &gpus);
            Ok(())
        })
    }

    pub(super) fn scan_findings(
        &self,
        window: Interval,
        mut take: impl FnMut(Held, &Findings),
    ) -> Result<(), StoreError> {
        let query = "SELECT started_ms, ended_ms, label, run_id, node, wasted_s, observed_s, beneath_s, over_s, over_j
                     FROM findings WHERE ended_ms >= ?1 AND started_ms < ?2";
        self.scan_held(query, window, |held, row| {
            let findings = Findings {
                wasted_s: row.get(5)?,
                observed_s: row.get(6)?,
                beneath_s: row.get(7)?,
                over_s: row.get(8)?,
                over_j: row.get(9)?,
            };
            take(held, &findings);
            Ok(())
        })
    }

    /// The end of a query for the allocations that have shared GPUs.
    pub(super) fn shares_in_window(&self) -> String {
        let by_index = self.database.by_index("holds_with_shares");
        format!(
            "FROM holds {by_index} WHERE shares IS NOT NULL AND ended_ms >= ?1 AND started_ms < ?2"
        )
    }

    /// Adds all that has ended.
    pub fn add_to(&self, usage: &mut Usage) -> Result<(), StoreError> {
        let labels = labels(&self.database)?;
        let payers = HashMap::<i64, Payer>::from_iter(
            labels.iter().map(|(id, label)| (*id, usage.payer(label))),
        );
        let payer = |held: &Held| payers.get(&held.label).copied().unwrap_or(Payer::HIDDEN);
        let window = usage.query().window;
        self.scan_whole_gpus(window, |held, gpus| {
            usage.add_whole(payer(&held), held.run, held.node, held.time, gpus);
        })?;
        let query = format!(
            "SELECT started_ms, ended_ms, label, id, '' FROM runs {}
             WHERE ended_ms >= ?1 AND started_ms < ?2 AND refused = 0 AND has_holds = 0",
            self.database.by_index("runs_without_gpus")
        );
        self.scan_held(&query, window, |held, _| {
            usage.add_run_without_gpus(payer(&held), held.run, held.time);
            Ok(())
        })?;
        if usage.query().with_waste {
            self.scan_findings(window, |held, findings| {
                usage.add_waste(payer(&held), held.node, held.time, findings.wasted_s);
            })?;
        }

        // To split a share that crosses the window's edge, the shares that overlap it are needed too.
        let shares = self.shares_in_window();
        let mut extent = usage.shared_extent();
        let query = format!("SELECT min(started_ms), max(ended_ms) {shares} HAVING count(*) > 0");
        self.scan(&query, window, |row| {
            extent = extent.joined(interval(row)?);
            Ok(())
        })?;
        // The index has no run, and none is needed.
        let query = format!("SELECT started_ms, ended_ms, label, 0, node, shares {shares}");
        self.scan_held(&query, extent, |held, row| {
            let shares: Vec<SharedGpu> = row.json(5)?;
            usage.add_shares(payer(&held), held.node, held.time, &shares);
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
