//! Writes the history. Runs and their allocations (the table `holds`) are
//! written inside every job's Prolog and Epilog.

use ledger::HistoryEntry;
use libpower::allocation::NodeAllocation;
use libpower::run::{GroupId, Run};
use libpower::usage::{IdleStretch, Label, Portion};
use rusqlite::params;
use serde_json::to_string;

use super::{Store, StoreError, millis, select_id};

impl Store {
    /// A run and its allocations may come in either order, and any number of times.
    pub fn record(&self, entry: HistoryEntry) -> Result<(), StoreError> {
        match entry {
            HistoryEntry::Run(run) => self.record_run(&run),
            HistoryEntry::Allocation(run, allocation) => self.record_allocation(run, allocation),
            HistoryEntry::Event(event) => self.write(
                "INSERT INTO events (at_ms, who, what) VALUES (?1, ?2, ?3)",
                params![millis(event.at_ms), event.who, event.what],
            ),
        }
    }

    fn label_id(&self, label: &Label) -> Result<i64, StoreError> {
        let json = to_string(label)?;
        let query = "SELECT id FROM labels WHERE json = ?1";
        if let Some(id) = select_id(&self.database, query, &json)? {
            return Ok(id);
        }
        self.write("INSERT INTO labels (json) VALUES (?1)", [json])?;
        Ok(self.database.last_insert_rowid())
    }

    fn record_run(&self, run: &Run) -> Result<(), StoreError> {
        let id = run.id.0 as i64;
        let label = self.label_id(&Label::of(run))?;
        self.write(
            "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, EXISTS (SELECT 1 FROM holds WHERE run_id = ?1), ?8)
            ON CONFLICT (id) DO UPDATE SET label = ?4, ended_ms = ?6, refused = ?7, json = ?8",
            params![
                id,
                run.job.id.0,
                run.alias.map(String::from),
                label,
                millis(run.started),
                run.ended.map(|ended| millis(ended.max(run.started))),
                run.refusal.is_some(),
                to_string(run)?
            ],
        )?;
        let statement = "UPDATE holds SET label = ?2 WHERE run_id = ?1 AND label IS NOT ?2";
        self.write(statement, [id, label])
    }

    fn record_allocation(
        &self,
        run: GroupId,
        mut allocation: NodeAllocation,
    ) -> Result<(), StoreError> {
        for gpu in &mut allocation.gpus {
            for period in gpu.timeline.drain(..gpu.timeline.len().saturating_sub(1)) {
                let (from, json) = (millis(period.from), to_string(&period)?);
                let statement = "INSERT OR IGNORE INTO periods VALUES (?1, ?2, ?3, ?4)";
                self.write(statement, params![allocation.id.0, gpu.uuid, from, json])?;
            }
        }
        let portion = Portion::of_ended(&allocation);
        let time = portion.as_ref().map(|portion| portion.time);
        let whole = portion.as_ref().map(|portion| portion.whole);
        let shares = portion.filter(|portion| !portion.shares.is_empty());
        self.write(
            "INSERT INTO holds VALUES (?1, ?2, ?3, (SELECT label FROM runs WHERE id = ?2), ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13)
            ON CONFLICT (id) DO UPDATE SET started_ms = ?4, ended_ms = ?5, gpus = ?6, metered = ?7, joules = ?8,
                partial_joules = ?9, timed = ?10, throttled_s = ?11, shares = ?12, json = ?13",
            params![
                allocation.id.0,
                run.0 as i64,
                allocation.node,
                time.map(|time| millis(time.from)),
                time.map(|time| millis(time.until)),
                whole.and_then(|whole| whole.count),
                whole.map(|whole| whole.measured),
                whole.map(|whole| whole.joules),
                whole.map(|whole| whole.partial_joules),
                whole.map(|whole| whole.timed),
                whole.map(|whole| whole.throttled_s),
                shares.map(|portion| to_string(&portion.shares)).transpose()?,
                to_string(&allocation)?
            ],
        )?;
        let statement = "UPDATE runs SET has_holds = 1 WHERE id = ?1 AND has_holds = 0";
        self.write(statement, [run.0 as i64])
    }

    /// A gap since the last row means that the server was down. It is stored as unmeasured time.
    pub fn record_idle(&self, stretch: &IdleStretch) -> Result<(), StoreError> {
        let from = millis(stretch.time.from);
        let until = millis(stretch.time.until);
        self.write(
            "INSERT INTO idle SELECT ?1, until_ms, ?2, 0, 0 FROM idle
            WHERE until_ms = (SELECT max(until_ms) FROM idle) AND until_ms < ?1",
            params![from, stretch.gpus],
        )?;
        // Two stretches end together only if the clock was set back.
        self.write(
            "INSERT INTO idle VALUES (?1, ?2, ?3, ?4, ?5)
            ON CONFLICT (until_ms) DO UPDATE SET metered_s = metered_s + ?4, joules = joules + ?5",
            params![
                until,
                from,
                stretch.gpus,
                stretch.measured_s,
                stretch.joules
            ],
        )
    }
}
