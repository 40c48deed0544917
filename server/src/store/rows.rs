//! Reads and writes the ledger's own rows.

use ledger::{Effects, Stored};
use libpower::protocol::sync::Term;
use libpower::units::Timestamp;
use serde::Serialize;
use serde_json::to_string;

use super::parameter::params;
use super::{Guard, NEWEST_GENERATION, Store, StoreError};

impl Store {
    pub fn load(&self) -> Result<Stored, StoreError> {
        let database = &self.database;
        let last_in_use = database.number("SELECT max(until_ms) FROM idle", &[])?;
        let operations = "SELECT json FROM ledger WHERE `key` LIKE 'operation %' ORDER BY `key`";
        Ok(Stored {
            newest_generation: self.get(NEWEST_GENERATION)?.unwrap_or_default(),
            is_restored: self.is_restored()?,
            term: match &self.guard {
                Guard::Lease(lease) => lease.term,
                Guard::Files(_) => Term(0),
            },
            last_in_use: Timestamp(last_in_use.unwrap_or_default() as u64),
            site: self.get("site")?.unwrap_or_default(),
            last_group_id: self.get("last_group_id")?.unwrap_or_default(),
            nodes: database.select("SELECT json FROM nodes ORDER BY name", &[])?,
            grants: database.select("SELECT json FROM grants", &[])?,
            groups: database.select("SELECT json FROM `groups` ORDER BY id", &[])?,
            operations: database.select(operations, &[])?,
        })
    }

    pub(super) fn write_rows(&self, effects: &Effects) -> Result<(), StoreError> {
        if let Some(site) = &effects.site {
            self.put("site", site)?;
        }
        if effects.last_group_id != self.last_group_id {
            self.put("last_group_id", &effects.last_group_id)?;
        }
        if let Some(generation) = &effects.newest_generation {
            self.put(NEWEST_GENERATION, generation)?;
        }
        for node in &effects.nodes {
            self.put_of_node("nodes", &node.name, node)?;
        }
        for grants in &effects.grants {
            self.put_of_node("grants", &grants.name, grants)?;
        }
        for (number, operation) in &effects.operations {
            let key = format!("operation {number:020}");
            match operation {
                Some(operation) => self.put(&key, operation)?,
                None => self.write("DELETE FROM ledger WHERE `key` = ?1", params![key])?,
            }
        }
        for (id, group) in &effects.groups {
            let (id, put) = (id.0 as i64, "REPLACE INTO `groups` VALUES (?1, ?2)");
            match group {
                Some(group) => self.write(put, params![id, to_string(group)?])?,
                None => self.write("DELETE FROM `groups` WHERE id = ?1", params![id])?,
            }
        }
        Ok(())
    }

    fn put_of_node(&self, table: &str, name: &str, row: &impl Serialize) -> Result<(), StoreError> {
        let or_update = self.database.or_update("name");
        let statement = format!("INSERT INTO {table} VALUES (?1, ?2) {or_update} json = ?2");
        self.write(&statement, params![name, to_string(row)?])
    }
}
