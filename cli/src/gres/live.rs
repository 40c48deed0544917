//! Gathers what the running cluster shows. A source that does not answer becomes a note, since
//! the check is needed most when Slurm is down.

use std::path::{Path, PathBuf};
use std::time::Duration;

use host::config::Config;
use host::slurm::{Slurm, SlurmError};
use host::slurm_files::SlurmFiles;
use libpower::gres::config::setting;
use libpower::gres::evidence::{Evidence, ShownNode};

use super::Subject;
use crate::outcome::Failure;

const TIME_LIMIT: Duration = Duration::from_secs(15);

pub(super) fn gather(config: &Config) -> Result<Subject, Failure> {
    let slurm = Slurm::new(&config.slurm, TIME_LIMIT);
    let files = SlurmFiles::load(&slurm_conf(config, &slurm), None).map_err(|error| {
        Failure::BadInput(format!(
            "{error}; set slurm.conf in gpupower.toml or SLURM_CONF, or check files with --slurm-conf. A configless cluster has them on the controller and on each node that runs slurmd"
        ))
    })?;
    let mut evidence = Evidence::default();
    let mut notes = Vec::new();
    // scontrol reads the same files, and waits a minute for an Include that is missing.
    if !files.slurm_conf.include_faults.is_empty() {
        notes.push(
            "The controller was not asked, because scontrol cannot read slurm.conf.".to_owned(),
        );
    } else {
        match shown_nodes(&slurm, sees_every_job(&files)) {
            Ok(nodes) => evidence
                .shown
                .extend(nodes.into_iter().map(|node| (node.name.clone(), node))),
            Err(error) => notes.push(format!("The controller's view was not checked: {error}")),
        }
    }
    Ok(Subject {
        files,
        evidence,
        notes,
    })
}

/// Where slurm.conf is, also on a configless cluster whose slurmd could not link its cache in /run.
pub fn slurm_conf(config: &Config, slurm: &Slurm) -> PathBuf {
    let usual = slurm.conf_path();
    if config.slurm.conf.is_some() || usual.exists() {
        return usual;
    }
    let shown = slurm
        .run("scontrol", &["show", "config"])
        .unwrap_or_default();
    let setting = |key: &str| {
        let mut settings = shown.lines().filter_map(|line| line.split_once('='));
        settings
            .find(|(name, _)| name.trim() == key)
            .map(|(_, value)| value.trim().replace("%n", &host::system::node_name()))
    };
    let cached =
        setting("SlurmdSpoolDir").map(|spool| Path::new(&spool).join("conf-cache/slurm.conf"));
    let mut places = setting("SLURM_CONF")
        .map(PathBuf::from)
        .into_iter()
        .chain(cached);
    places.find(|path| path.exists()).unwrap_or(usual)
}

fn sees_every_job(files: &SlurmFiles) -> bool {
    let private = setting(&files.slurm_conf, "PrivateData");
    host::system::effective_uid() == 0
        || private.is_none_or(|what| !what.value.to_lowercase().contains("job"))
}

fn shown_nodes(slurm: &Slurm, with_jobs: bool) -> Result<Vec<ShownNode>, SlurmError> {
    let look = || {
        let text = slurm.run("scontrol", &["--all", "--details", "show", "node"])?;
        let mut nodes = ShownNode::parse_all(&text).unwrap_or_default();
        if with_jobs && nodes.iter().any(|node| node.gpus_in_use() > 0) {
            let jobs = slurm.run("scontrol", &["--all", "--details", "show", "job"])?;
            ShownNode::count_jobs(&mut nodes, &jobs);
        }
        Ok(nodes)
    };
    let first: Vec<ShownNode> = look()?;
    if first.iter().all(|node| node.leaked_gpus() == 0) {
        return Ok(first);
    }
    // A job that ends between the two questions looks like a leak, but not twice.
    let mut second = look()?;
    let leaking: std::collections::HashSet<&str> = first
        .iter()
        .filter(|node| node.leaked_gpus() > 0)
        .map(|node| node.name.as_str())
        .collect();
    for node in second
        .iter_mut()
        .filter(|node| !leaking.contains(node.name.as_str()))
    {
        node.gpus_held_by_jobs = Some(node.gpus_in_use());
    }
    Ok(second)
}
