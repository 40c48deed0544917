//! The client of NVIDIA's Dynamic Power Software: two transports, and a job's group on top of either.

#![forbid(unsafe_code)]

mod cleanup;
mod controller;
mod credentials;
mod dpsctl;
mod folder;
mod gateway;
mod group;
mod note;
pub mod reply;
mod setup;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use api::tls::TlsError;
use host::config::{Config, DpsConfig};
use libpower::dps::DpsSettings;
use libpower::units::JobId;
use serde_json::Value;
use slurm::commands::{Slurm, SlurmError};

use dpsctl::Dpsctl;
use gateway::Gateway;
use reply::Refusal;

pub use cleanup::Sweep;
pub use controller::{Controller, NamelessCluster, cluster_of_hook};
pub use credentials::{Credentials, CredentialsError};
pub use folder::{Folder, Lock, LockSubject};
pub use group::{DpsGroup, GroupNames};
pub use note::{JobStatus, Note};
pub use setup::Plan;

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum DpsError {
    #[error(transparent)]
    Cluster(#[from] NamelessCluster),
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Slurm(#[from] SlurmError),
    #[error("cannot reach DPS at {url}: {source}; check dps.url and dps.ca in gpupower.toml")]
    Unreachable { url: String, source: ureq::Error },
    #[error("cannot run {}: {source}; check dps.dpsctl in gpupower.toml", program.display())]
    Spawn {
        program: PathBuf,
        source: std::io::Error,
    },
    #[error("DPS timed out when asked to {0}; dps.timeout in gpupower.toml gives it longer")]
    Timeout(&'static str),
    #[error("DPS refused the login: {0}; check dps.credentials and the address in gpupower.toml")]
    Login(Refusal),
    #[error("DPS refused to {0}: {1}")]
    Refused(&'static str, Refusal),
    #[error("{0}")]
    Nodes(String),
    #[error("another gpupower process is still at work on group {0}")]
    Busy(String),
}

impl DpsError {
    fn refusal(&self) -> Option<&Refusal> {
        match self {
            DpsError::Refused(_, refusal) => Some(refusal),
            _ => None,
        }
    }
}

/// All that gpupower asks of DPS.
enum Call<'a> {
    Create {
        group: &'a str,
        job: JobId,
        settings: &'a DpsSettings,
    },
    Add {
        group: &'a str,
        nodes: &'a [String],
        strict: bool,
    },
    Remove {
        group: &'a str,
        nodes: &'a [String],
    },
    /// Answered once the nodes have their settings.
    Activate {
        group: &'a str,
        strict: bool,
    },
    Delete {
        group: &'a str,
    },
    List {
        only_active: bool,
    },
}

impl Call<'_> {
    fn purpose(&self) -> &'static str {
        match self {
            Call::Create { .. } => "create the group",
            Call::Add { .. } => "add the nodes",
            Call::Remove { .. } => "remove nodes",
            Call::Activate { .. } => "activate the group",
            Call::Delete { .. } => "delete the group",
            Call::List { .. } => "list its groups",
        }
    }
}

trait Transport {
    /// DPS's reply, whose own status is yet to be checked.
    fn send(&mut self, call: &Call, deadline: Instant) -> Result<Value, DpsError>;
}

fn time_left(deadline: Instant, purpose: &'static str) -> Result<Duration, DpsError> {
    Some(deadline.saturating_duration_since(Instant::now()))
        .filter(|left| !left.is_zero())
        .ok_or(DpsError::Timeout(purpose))
}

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
        let transport: Box<dyn Transport> = match &dps.url {
            Some(url) => Box::new(Gateway::new(
                url,
                dps.ca.as_deref(),
                credentials,
                controller.folder.clone(),
            )?),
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

    fn call(&mut self, call: &Call, deadline: Instant) -> Result<Value, DpsError> {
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
            let listed = reply::groups(&self.call(&Call::List { only_active }, deadline)?);
            by_name.extend(listed.into_iter().map(|group| (group.name.clone(), group)));
        }
        Ok(by_name.into_values().collect())
    }

    fn delete(&mut self, group: &str, deadline: Instant) -> Result<(), DpsError> {
        match self.call(&Call::Delete { group }, deadline) {
            Err(DpsError::Refused(_, refusal)) if refusal.is_not_found() => Ok(()),
            result => result.map(drop),
        }
    }
}
