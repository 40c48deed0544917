//! The client of NVIDIA's Dynamic Power Software (DPS).
//!
//! PrologSlurmctld makes a job's resource group with [`Dps::establish`], and leaves the outcome
//! for the nodes in a [`Note`]. EpilogSlurmctld deletes the group with [`Dps::release`], and
//! [`Dps::sweep`] deletes those that were missed. Calls go through DPS's HTTP gateway or dpsctl.

#![forbid(unsafe_code)]

mod cleanup;
mod controller;
mod credentials;
mod error;
mod folder;
mod group;
mod note;
pub mod reply;
mod setup;
mod transport;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use host::config::{Config, DpsConfig};
use serde_json::Value;
use slurm::commands::Slurm;

use transport::dpsctl::Dpsctl;
use transport::gateway::Gateway;
use transport::{DpsCall, GroupStep, Transport};

pub use cleanup::SweepResult;
pub use controller::{Controller, cluster_of_hook};
pub use credentials::{Credentials, CredentialsError};
pub use error::DpsError;
pub use folder::{Lock, LockSubject, StateFolder};
pub use group::{DpsGroup, GroupNames};
pub use note::{JobStatus, Note};
pub use setup::GroupPlan;

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(5);

/// One cluster's groups in DPS.
pub struct Dps {
    pub controller: Controller,
    transport: Box<dyn Transport>,
    slurm: Slurm,
    timeout: Duration,
}

impl Dps {
    pub fn open(config: &Config, dps: &DpsConfig) -> Result<Dps, DpsError> {
        let slurm = Slurm::new(&config.slurm, SLURM_TIME_LIMIT);
        let controller = Controller::read(&slurm)?;
        let credentials = dps.credentials.as_deref().map(Credentials::read);
        let credentials = credentials.transpose()?;
        let (ca, folder) = (dps.ca.as_deref(), controller.folder.clone());
        let transport: Box<dyn Transport> = match &dps.url {
            Some(url) => Box::new(Gateway::new(url, ca, credentials, folder)?),
            None => Box::new(Dpsctl {
                config: dps.clone(),
                credentials,
                uid: controller.uid,
            }),
        };
        Ok(Dps {
            controller,
            transport,
            slurm,
            timeout: dps.timeout.0,
        })
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    fn call(&mut self, call: &DpsCall, deadline: Instant) -> Result<Value, DpsError> {
        let reply = self.transport.send(call, deadline)?;
        reply::check(&reply).map_err(|refusal| DpsError::Refused(call.purpose(), refusal))?;
        Ok(reply)
    }

    /// Every group in DPS, whoever made it.
    pub fn groups(&mut self) -> Result<Vec<DpsGroup>, DpsError> {
        self.list(self.deadline())
    }

    /// DPS's plain list may leave out the active groups.
    fn list(&mut self, deadline: Instant) -> Result<Vec<DpsGroup>, DpsError> {
        let mut by_name = BTreeMap::new();
        for only_active in [false, true] {
            let listed = reply::groups(&self.call(&DpsCall::List { only_active }, deadline)?);
            by_name.extend(listed.into_iter().map(|group| (group.name.clone(), group)));
        }
        Ok(by_name.into_values().collect())
    }

    /// Looks among the active groups first, which usually spares the second call.
    fn find(&mut self, name: &str, deadline: Instant) -> Result<Option<DpsGroup>, DpsError> {
        for only_active in [true, false] {
            let listed = reply::groups(&self.call(&DpsCall::List { only_active }, deadline)?);
            if let Some(group) = listed.into_iter().find(|group| group.name == name) {
                return Ok(Some(group));
            }
        }
        Ok(None)
    }

    fn delete(&mut self, group: &str, deadline: Instant) -> Result<(), DpsError> {
        match self.call(&DpsCall::OnGroup(group, GroupStep::Delete), deadline) {
            Err(DpsError::Refused(_, refusal)) if refusal.is_not_found() => Ok(()),
            result => result.map(drop),
        }
    }
}
