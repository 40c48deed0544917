//! The charts' samples. They are telemetry, so they have a database of their own, which holds up
//! no job, is in no backup, and starts afresh if it is damaged.

use std::path::Path;
use std::time::Duration;

use api::calls::web::{DrawPoint, PowerPoint};
use ledger::views::web::{JobDraw, PowerSample};
use libpower::units::{JobId, Timestamp};
use libpower::usage::Interval;
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, params};

use super::files::private_file;
use super::millis;

fn time_at(row: &rusqlite::Row, column: usize) -> rusqlite::Result<Timestamp> {
    Ok(Timestamp(row.get::<_, i64>(column)? as u64))
}

fn power_point(row: &rusqlite::Row) -> rusqlite::Result<PowerPoint> {
    Ok(PowerPoint {
        from_ms: time_at(row, 0)?,
        until_ms: time_at(row, 1)?,
        limit_w: row.get(2)?,
        charge_w: row.get(3)?,
        draw_w: row.get(4)?,
        assigned: row.get(5)?,
        utilization: row.get(6)?,
        peak_draw_w: row.get(7)?,
    })
}

/// The name has the format's version, so that no release opens a format that it does not know.
const DATABASE: &str = "charts-1.db";
/// How long samples are kept, at most.
pub const KEPT: Duration = Duration::from_secs(7 * 24 * 3600);
/// This is about 100 MB. An older job's chart has the means of its timeline instead.
const MOST_JOB_ROWS: i64 = 2_000_000;

/// In `power`, the domain '' stands for all GPUs, and a sample holds until `until_ms`.
const SCHEMA: &str = "
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS power (
        domain TEXT NOT NULL,
        from_ms INTEGER NOT NULL,
        until_ms INTEGER NOT NULL,
        limit_w REAL,
        charge_w REAL,
        draw_w REAL,
        assigned REAL,
        utilization REAL,
        PRIMARY KEY (domain, from_ms)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS job_draw (
        job_id INTEGER NOT NULL,
        uid INTEGER NOT NULL,
        from_ms INTEGER NOT NULL,
        until_ms INTEGER NOT NULL,
        draw_w REAL NOT NULL
    );
    CREATE INDEX IF NOT EXISTS job_draw_by_job ON job_draw (job_id);
";

#[derive(Debug, thiserror::Error)]
pub enum ChartError {
    #[error("cannot make {DATABASE} in state_dir, so the web page's charts have a gap: {0}")]
    Io(#[from] std::io::Error),
    #[error("{DATABASE} in state_dir failed, so the web page's charts have a gap: {0}")]
    Sql(#[from] rusqlite::Error),
}

impl ChartError {
    pub fn discard_damaged(&self, state_dir: &Path) {
        if let ChartError::Sql(error) = self
            && let Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) =
                error.sqlite_error_code()
        {
            for suffix in ["", "-wal", "-shm"] {
                std::fs::remove_file(state_dir.join(format!("{DATABASE}{suffix}"))).ok();
            }
        }
    }
}

pub struct ChartStore(Connection);

impl ChartStore {
    pub fn create(state_dir: &Path) -> Result<ChartStore, ChartError> {
        let path = state_dir.join(DATABASE);
        host::links::refuse_foreign(&path)?;
        // Closing a file would drop SQLite's locks on it, so one that exists is not opened here.
        if !path.exists() {
            private_file().create_new(true).open(&path)?;
        }
        let database = Connection::open(path)?;
        database.execute_batch(SCHEMA)?;
        Ok(ChartStore(database))
    }

    /// Leaves the samples as one whole file, also where an earlier server left a log.
    pub fn close(state_dir: &Path, open: Option<ChartStore>) -> Result<(), ChartError> {
        let store = match open {
            Some(store) => store,
            None if state_dir.join(DATABASE).exists() => ChartStore::create(state_dir)?,
            None => return Ok(()),
        };
        Ok(store.0.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }

    /// Finds nothing before the first sample.
    pub fn read<T: Default>(
        state_dir: &Path,
        query: impl FnOnce(&ChartStore) -> rusqlite::Result<T>,
    ) -> Result<T, ChartError> {
        let path = state_dir.join(DATABASE);
        if !path.exists() {
            return Ok(T::default());
        }
        let database = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        if !database.table_exists(None, "job_draw")? {
            return Ok(T::default());
        }
        Ok(query(&ChartStore(database))?)
    }

    pub fn add(
        &mut self,
        sample: &PowerSample,
        lasting: Duration,
        draws: &[(JobDraw, DrawPoint)],
    ) -> rusqlite::Result<()> {
        let transaction = self.0.transaction()?;
        for series in &sample.series {
            let query = "INSERT OR REPLACE INTO power VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)";
            transaction.prepare_cached(query)?.execute(params![
                series.domain.as_deref().unwrap_or_default(),
                millis(sample.at),
                millis(sample.at + lasting),
                series.limit_w,
                series.charge_w,
                series.draw_w,
                sample.assigned,
                sample.utilization
            ])?;
        }
        for (job, point) in draws {
            let query = "INSERT INTO job_draw VALUES (?1, ?2, ?3, ?4, ?5)";
            transaction.prepare_cached(query)?.execute(params![
                job.job_id.0,
                job.uid,
                millis(point.from_ms),
                millis(point.until_ms),
                point.draw_w
            ])?;
        }
        let query = "DELETE FROM job_draw WHERE rowid <= (SELECT max(rowid) FROM job_draw) - ?1";
        transaction.execute(query, [MOST_JOB_ROWS])?;
        transaction.commit()
    }

    pub fn prune(&self, cutoff: Timestamp) -> rusqlite::Result<()> {
        for table in ["power", "job_draw"] {
            let statement = format!("DELETE FROM {table} WHERE until_ms < ?1");
            self.0.execute(&statement, [millis(cutoff)])?;
        }
        Ok(())
    }

    /// About `points` means, spread over the part of the window that has samples.
    pub fn power(
        &self,
        domain: Option<&str>,
        window: Interval,
        points: u32,
    ) -> rusqlite::Result<Vec<PowerPoint>> {
        let domain = domain.unwrap_or_default();
        let from = millis(window.from);
        let first = "SELECT min(from_ms) FROM power WHERE domain = ?1 AND from_ms >= ?2";
        let first: Option<i64> = self.0.query_row(first, (domain, from), |row| row.get(0))?;
        let span = millis(window.until) - first.unwrap_or(from);
        // Whole seconds, so that the steps stay put from one refresh to the next.
        let step = (span / i64::from(points) / 1000).max(1) * 1000;
        let mut statement = self.0.prepare(
            "SELECT min(from_ms), max(until_ms), min(limit_w), avg(charge_w), avg(draw_w), avg(assigned), avg(utilization), max(draw_w)
            FROM power WHERE domain = ?1 AND from_ms >= ?2 GROUP BY from_ms / ?3 ORDER BY 1",
        )?;
        statement
            .query_map(params![domain, from, step], power_point)?
            .collect()
    }

    pub fn latest_power(&self, domain: Option<&str>) -> rusqlite::Result<Option<PowerPoint>> {
        let query =
            "SELECT from_ms, until_ms, limit_w, charge_w, draw_w, assigned, utilization, draw_w
                     FROM power WHERE domain = ?1 ORDER BY from_ms DESC LIMIT 1";
        self.0
            .query_row(query, [domain.unwrap_or_default()], power_point)
            .optional()
    }

    pub fn job_draw(
        &self,
        job: JobId,
        since: Timestamp,
        owner: Option<u32>,
    ) -> rusqlite::Result<Vec<DrawPoint>> {
        let mut statement = self.0.prepare(
            "SELECT from_ms, until_ms, draw_w FROM job_draw
            WHERE job_id = ?1 AND from_ms >= ?2 AND uid = coalesce(?3, uid) ORDER BY from_ms",
        )?;
        let points = statement.query_map(params![job.0, millis(since), owner], |row| {
            Ok(DrawPoint {
                from_ms: time_at(row, 0)?,
                until_ms: time_at(row, 1)?,
                draw_w: row.get(2)?,
            })
        })?;
        points.collect()
    }
}

#[cfg(test)]
mod tests {
    use ledger::views::web::PowerSeries;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn sample(second: u64, draw_w: f64) -> PowerSample {
        PowerSample {
            at: Timestamp(second * 1000),
            series: vec![PowerSeries {
                draw_w: Some(draw_w),
                ..PowerSeries::default()
            }],
            assigned: None,
            utilization: None,
            jobs: Vec::new(),
        }
    }

    fn draws(state_dir: &Path) -> Vec<f64> {
        let window = Interval {
            from: Timestamp(0),
            until: Timestamp(41_000),
        };
        let points = ChartStore::read(state_dir, |it| it.power(None, window, 4));
        points.unwrap().iter().filter_map(|it| it.draw_w).collect()
    }

    #[test]
    fn samples_are_averaged_by_step_and_pruned() {
        let folder = tempfile::tempdir().unwrap();
        assert!(draws(folder.path()).is_empty());
        let mut samples = ChartStore::create(folder.path()).unwrap();
        for (second, draw_w) in [(1, 100.0), (2, 300.0), (31, 700.0)] {
            samples.add(&sample(second, draw_w), SECOND, &[]).unwrap();
        }
        assert_eq!(draws(folder.path()), [200.0, 700.0]);
        samples.prune(Timestamp(30_000)).unwrap();
        assert_eq!(draws(folder.path()), [700.0]);
    }

    #[test]
    fn a_damaged_database_starts_afresh() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(DATABASE), [b'x'; 8192]).unwrap();
        let error = ChartStore::create(folder.path()).err().unwrap();
        error.discard_damaged(folder.path());
        let mut samples = ChartStore::create(folder.path()).unwrap();
        samples.add(&sample(1, 5.0), SECOND, &[]).unwrap();
        assert_eq!(draws(folder.path()), [5.0]);
    }
}
