//! Writes the history. Runs and their allocations (the table `holds`) are
//! written inside every job's Prolog and Epilog.

use ledger::{HistoryEntry, HistoryLookup};
use libpower::allocation::NodeAllocation;
use libpower::job::Job;
use libpower::run::{GroupId, Run};
use libpower::usage::{IdleStretch, Label, Portion};
use serde_json::to_string;

use super::parameter::params;
use super::{Store, StoreError, millis};

impl Store {
    pub fn past_of(&self, allocation: &NodeAllocation) -> Result<HistoryLookup, StoreError> {
        let query = "SELECT holds.json, runs.json FROM holds JOIN runs ON runs.id = run_id WHERE holds.id = ?1";
        let mut found = self.database.rows(query, params![allocation.id.0], |row| {
            let stored: NodeAllocation = row.json(0)?;
            Ok(HistoryLookup::Stored {
                run: row.json(1)?,
                started: stored.started,
                ended_by: stored.ended_by(),
            })
        })?;
        if let Some(stored) = found.pop() {
            return Ok(stored);
        }
        let without_node = "SELECT json FROM runs WHERE job_id = ?1 AND NOT EXISTS (SELECT 1 FROM holds WHERE run_id = runs.id AND node = ?2)
            ORDER BY started_ms DESC LIMIT 16";
        let parameters = params![allocation.job.id.0, allocation.node];
        self.database
            .select(without_node, parameters)
            .map(HistoryLookup::New)
    }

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

    pub fn mark_failed(&self, job: &Job) -> Result<(), StoreError> {
        let query = "SELECT json FROM runs WHERE job_id = ?1 ORDER BY started_ms DESC LIMIT 1";
        for mut run in self.database.select::<Run>(query, params![job.id.0])? {
            if run.is_of(job) {
                run.has_failed = true;
                self.record_run(&run)?;
            }
        }
        Ok(())
    }

    pub(super) fn record_run(&self, run: &Run) -> Result<(), StoreError> {
        let id = run.id.0 as i64;
        let label = self.label_id(&Label::of(run))?;
        let old_label = self
            .database
            .number("SELECT label FROM runs WHERE id = ?1", params![id])?;
        self.write(
            &format!("INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, EXISTS (SELECT 1 FROM holds WHERE run_id = ?1), ?8)
            {} label = ?4, ended_ms = ?6, refused = ?7, json = ?8", self.database.or_update("id")),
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
        if old_label != Some(label) {
            self.label_allocations(run)?;
        }
        Ok(())
    }

    fn record_allocation(
        &self,
        run: GroupId,
        mut allocation: NodeAllocation,
    ) -> Result<(), StoreError> {
        let keep = self.database.or_update("hold_id, uuid, from_ms");
        for gpu in &mut allocation.gpus {
            for period in gpu.timeline.drain(..gpu.timeline.len().saturating_sub(1)) {
                let (from, json) = (millis(period.from), to_string(&period)?);
                let statement =
                    format!("INSERT INTO periods VALUES (?1, ?2, ?3, ?4) {keep} json = json");
                self.write(&statement, params![allocation.id.0, gpu.uuid, from, json])?;
            }
        }
        for step in std::mem::take(&mut allocation.step_uses) {
            let or_update = self.database.or_update("hold_id, step");
            let statement = format!("INSERT INTO steps VALUES (?1, ?2, ?3) {or_update} json = ?3");
            self.write(
                &statement,
                params![allocation.id.0, step.id.0, to_string(&step)?],
            )?;
        }
        let portion = Portion::of_ended(&allocation);
        let mut label = None;
        if portion.is_some() {
            let query =
                "SELECT labels.json FROM runs JOIN labels ON labels.id = label WHERE runs.id = ?1";
            if let Some(of_run) = self.database.select(query, params![run.0 as i64])?.pop() {
                label = Some(self.label_allocation(run, &of_run, &allocation)?);
            }
        }
        let time = portion.as_ref().map(|portion| portion.time);
        let whole = portion.as_ref().map(|portion| portion.whole);
        let shares = portion.filter(|portion| !portion.shares.is_empty());
        self.write(
            &format!("INSERT INTO holds VALUES (?1, ?2, ?3, ?14, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13)
            {} label = ?14, started_ms = ?4, ended_ms = ?5, gpus = ?6, metered = ?7, joules = ?8,
                partial_joules = ?9, timed = ?10, throttled_s = ?11, shares = ?12, json = ?13", self.database.or_update("id")),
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
                to_string(&allocation)?,
                label
            ],
        )?;
        let statement = "UPDATE runs SET has_holds = 1 WHERE id = ?1 AND has_holds = 0";
        self.write(statement, params![run.0 as i64])
    }

    /// A gap since the last row means that the server was down. It is stored as unmeasured time.
    pub fn record_idle(&self, stretch: &IdleStretch) -> Result<(), StoreError> {
        let from = millis(stretch.time.from);
        let until = millis(stretch.time.until);
        if let Some(last) = self
            .database
            .number("SELECT max(until_ms) FROM idle", &[])?
            && last < from
        {
            let statement = "INSERT INTO idle VALUES (?1, ?2, ?3, 0, 0)";
            self.write(statement, params![from, last, stretch.gpus])?;
        }
        // Two stretches end together only if the clock was set back.
        self.write(
            &format!(
                "INSERT INTO idle VALUES (?1, ?2, ?3, ?4, ?5)
            {} metered_s = metered_s + ?4, joules = joules + ?5",
                self.database.or_update("until_ms")
            ),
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
