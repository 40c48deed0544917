//! Writes what reports read in the place of whole records: the labels, and the allocations' findings.

use std::collections::BTreeMap;

use libpower::allocation::NodeAllocation;
use libpower::run::{GroupId, Run};
use libpower::units::JobId;
use libpower::usage::{Findings, Label};
use serde_json::to_string;

use super::parameter::params;
use super::{Store, StoreError, UNLABELLED_BELOW, millis};

impl Store {
    pub(super) fn label_id(&self, label: &Label) -> Result<i64, StoreError> {
        let json = to_string(label)?;
        let query = "SELECT id FROM labels WHERE json = ?1";
        loop {
            if let Some(id) = self.database.number(query, params![json])? {
                return Ok(id);
            }
            self.write("INSERT INTO labels (json) VALUES (?1)", params![json])?;
        }
    }

    /// Stores an ended allocation's findings, and gives its label's id.
    pub(super) fn label_allocation(
        &self,
        run: GroupId,
        of_run: &Label,
        ended: &NodeAllocation,
    ) -> Result<i64, StoreError> {
        let label = self.label_id(&of_run.on(ended))?;
        let (time, found) = Findings::of(ended, ended.started);
        if found == Findings::default() {
            self.write(
                "DELETE FROM findings WHERE hold_id = ?1",
                params![ended.id.0],
            )?;
        } else {
            self.write(
                "REPLACE INTO findings VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)",
                params![
                    ended.id.0,
                    run.0 as i64,
                    ended.node,
                    label,
                    millis(time.from),
                    millis(time.until),
                    found.wasted_s,
                    found.observed_s,
                    found.beneath_s,
                    found.over_s,
                    found.over_j
                ],
            )?;
        }
        Ok(label)
    }

    /// Gives the run's ended allocations the labels that follow from the run's.
    pub(super) fn label_allocations(&self, run: &Run) -> Result<(), StoreError> {
        let query = format!(
            "SELECT json FROM holds {} WHERE run_id = ?1 AND ended_ms IS NOT NULL",
            self.database.by_index("holds_by_run")
        );
        let of_run = Label::of(run);
        for ended in self
            .database
            .select::<NodeAllocation>(&query, params![run.id.0 as i64])?
        {
            let label = self.label_allocation(run.id, &of_run, &ended)?;
            self.write(
                "UPDATE holds SET label = ?2 WHERE id = ?1",
                params![ended.id.0, label],
            )?;
        }
        Ok(())
    }

    /// Labels some of the runs that release 0.1.0 has stored, newest first. Returns whether there may be more.
    pub fn label_old_runs(&self, most: u32) -> Result<bool, StoreError> {
        let Some(below) = self.get::<i64>(UNLABELLED_BELOW)? else {
            return Ok(false);
        };
        let query = "SELECT json FROM runs WHERE id < ?1 ORDER BY id DESC LIMIT ?2";
        let runs: Vec<Run> = self.database.select(query, params![below, most])?;
        for run in &runs {
            let label = self.label_id(&Label::of(run))?;
            self.write(
                "UPDATE runs SET label = ?2 WHERE id = ?1",
                params![run.id.0 as i64, label],
            )?;
            self.label_allocations(run)?;
        }
        match runs.last() {
            Some(oldest) if runs.len() == most as usize => {
                self.put(UNLABELLED_BELOW, &oldest.id).map(|()| true)
            }
            _ => self
                .write(
                    "DELETE FROM ledger WHERE `key` = ?1",
                    params![UNLABELLED_BELOW],
                )
                .map(|()| false),
        }
    }

    /// Gives each of these jobs' latest run its QOS, if it lacks one.
    pub fn note_qos(&self, jobs: &BTreeMap<JobId, String>) -> Result<(), StoreError> {
        for (job, qos) in jobs {
            let query = "SELECT json FROM runs WHERE job_id = ?1 ORDER BY id DESC LIMIT 1";
            if let Some(mut run) = self.database.select::<Run>(query, params![job.0])?.pop()
                && run.job.qos.is_none()
            {
                run.job.qos = Some(qos.clone());
                self.record_run(&run)?;
            }
        }
        Ok(())
    }
}
