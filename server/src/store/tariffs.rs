//! Keeps every tariff with its start, so that a new one rewrites no bill.

use libpower::tariff::Tariff;
use libpower::units::Timestamp;
use libpower::usage::Tariffs;

use super::database::Database;
use super::{HistoryReader, Store, StoreError, TARIFFS, get};

pub(super) fn tariffs(database: &Database) -> Result<Tariffs, StoreError> {
    Ok(get(database, TARIFFS)?.unwrap_or_default())
}

impl Store {
    /// Takes the tariff of the config that is in force from now on.
    pub fn note_tariff(&self, tariff: &Tariff, now: Timestamp) -> Result<(), StoreError> {
        let mut tariffs = tariffs(&self.database)?;
        if tariffs.note(tariff, now) {
            self.put(TARIFFS, &tariffs)?;
        }
        Ok(())
    }
}

impl HistoryReader {
    pub fn tariffs(&self) -> Result<Tariffs, StoreError> {
        tariffs(&self.connect()?)
    }
}
