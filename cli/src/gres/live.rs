//! The running cluster's files and nodes, as this user can get them.

use std::path::PathBuf;

use gres_check::live::{Subject, slurm_conf};
use host::config::Config;
use slurm::files::SlurmFiles;

use crate::outcome::Failure;
use crate::source::Source;

pub use slurm::commands::shown_settings;

pub(super) fn gather(config: &Config, files: SlurmFiles, ask_slurm: bool) -> Subject {
    let source = Source::open(Some(config.path.as_path()).filter(|path| path.exists()));
    let nodes = source.and_then(|source| source.nodes(None));
    Subject::live(
        config,
        files,
        ask_slurm,
        nodes.map_err(|failure| failure.to_string()),
    )
}

/// The cluster's files, and where its slurm.conf is.
pub fn slurm_files(config: &Config) -> Result<(PathBuf, SlurmFiles), Failure> {
    let path = slurm_conf(config);
    let files = SlurmFiles::load(&path, None).map_err(|error| {
        Failure::BadInput(format!(
            "{error}; set slurm.conf in gpupower.toml or SLURM_CONF, or check files with \
             `gpupower gres check --slurm-conf`. A configless cluster has them on the controller \
             and wherever slurmd or sackd runs"
        ))
    })?;
    Ok((path, files))
}
