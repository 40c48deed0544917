//! Opens a MariaDB database, which means waiting until this server leads.

use std::time::Duration;

use libpower::protocol::sync::Generation;
use mysql::Opts;

use super::database::Database;
use super::files::length_of;
use super::lease::Watch;
use super::location::{Location, connect};
use super::loss::Origin;
use super::{DATABASE, Guard, NEWEST_GENERATION, ORIGIN, Store, StoreError, get, schema};

/// A leader that waits this long for its database is about to be replaced.
const TIME_LIMIT: Duration = Duration::from_secs(7);

/// A server that does not lead yet.
pub struct Candidate<'a> {
    location: &'a Location,
    options: &'a Opts,
    database: Option<Database>,
    watch: Watch,
}

impl<'a> Candidate<'a> {
    /// Absent for SQLite, where there is nothing to wait for.
    pub fn of(location: &'a Location) -> Option<Candidate<'a>> {
        Some(Candidate {
            location,
            options: location.mariadb.as_ref()?,
            database: None,
            watch: Watch::default(),
        })
    }

    /// Gives the store, unless another server leads. After an error, the next call connects again.
    pub fn try_to_lead(&mut self) -> Result<Option<Store>, StoreError> {
        let Some(mut store) = self.take_over(TIME_LIMIT)? else {
            return Ok(None);
        };
        let is_new = store.get::<Origin>(ORIGIN)?.is_none() && !store.database.has_rows("nodes")?;
        let path = self.location.state_dir.join(DATABASE);
        if is_new && length_of(&path)? > 0 {
            return Err(StoreError::NotMoved(path));
        }
        store.check_origin(is_new)?;
        Ok(Some(store))
    }

    /// The same without any check of what is in it.
    pub(super) fn take_over(&mut self, time_limit: Duration) -> Result<Option<Store>, StoreError> {
        let database = match self.database.take() {
            Some(database) => database,
            None => connect(self.options, time_limit)?,
        };
        schema::prepare_mariadb(&database)?;
        let newest: Generation = get(&database, NEWEST_GENERATION)?.unwrap_or_default();
        let Some(lease) = self.watch.try_to_lead(&database, newest.term())? else {
            self.database = Some(database);
            return Ok(None);
        };
        Ok(Some(Store::new(database, Guard::Lease(lease))))
    }

    /// What the leader has stored for a standby.
    pub fn queue_table(&self) -> Result<Option<String>, StoreError> {
        let Some(database) = &self.database else {
            return Ok(None);
        };
        Ok(get(database, super::QUEUE_TABLE)?.flatten())
    }
}
