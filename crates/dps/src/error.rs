//! Why DPS did not do what it was asked.

use std::io;
use std::path::PathBuf;

use api::http::TlsError;
use slurm::commands::SlurmError;

use crate::credentials::CredentialsError;
use crate::reply::DpsRefusal;

#[derive(Debug, thiserror::Error)]
pub enum DpsError {
    #[error("cannot find ClusterName in {}; set slurm.conf in gpupower.toml", .0.display())]
    NamelessCluster(PathBuf),
    #[error(transparent)]
    Credentials(#[from] CredentialsError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Slurm(#[from] SlurmError),
    #[error("cannot reach DPS at {url}: {source}; check dps.url and dps.ca in gpupower.toml")]
    Unreachable { url: String, source: ureq::Error },
    #[error("cannot run {}: {source}; check dps.dpsctl in gpupower.toml", program.display())]
    Spawn { program: PathBuf, source: io::Error },
    #[error("DPS timed out when asked to {0}; dps.timeout in gpupower.toml gives it longer")]
    Timeout(&'static str),
    #[error("DPS refused the login: {0}; check dps.credentials and the address in gpupower.toml")]
    Login(DpsRefusal),
    #[error("DPS refused to {0}: {1}")]
    Refused(&'static str, DpsRefusal),
    #[error("{0}")]
    Nodes(String),
    #[error("another gpupower process is still at work on group {0}")]
    Busy(String),
}

impl DpsError {
    pub(crate) fn refusal(&self) -> Option<&DpsRefusal> {
        match self {
            DpsError::Refused(_, refusal) => Some(refusal),
            _ => None,
        }
    }
}
