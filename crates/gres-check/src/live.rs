//! Gathers what the running cluster shows for the gres check. A source that does not answer
//! becomes a note, since the check is needed most when Slurm is down.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use host::config::Config;
use libpower::gpu::{Gpu, Inventory};
use libpower::protocol::gpus::NodeView;
use slurm::commands::{Slurm, SlurmError, shown_settings};
use slurm::conf::settings::setting;
use slurm::files::SlurmFiles;
use slurm::shown_node::ShownNode;
use slurm::version::SlurmVersion;

use crate::evidence::{Evidence, Hardware};
use crate::rules::{self, Input, Report};

const TIME_LIMIT: Duration = Duration::from_secs(15);

/// What a check looks at.
pub struct Subject {
    pub files: SlurmFiles,
    pub evidence: Evidence,
    /// What could not be looked at.
    pub notes: Vec<String>,
}

/// A finished check.
pub struct Checked {
    pub report: Report,
    pub notes: Vec<String>,
    pub slurm_conf: Option<PathBuf>,
}

impl Subject {
    /// `ask_slurm` is false where the controller is known to be down. `nodes` are as they reported.
    pub fn live(
        config: &Config,
        files: SlurmFiles,
        ask_slurm: bool,
        nodes: Result<Vec<NodeView>, String>,
    ) -> Subject {
        let mut evidence = Evidence::default();
        let mut notes = Vec::new();
        // scontrol reads the same files, and waits a minute for an Include that is missing.
        if !ask_slurm || !files.slurm_conf.include_faults.is_empty() {
            notes.push(
                "The controller's view was not checked, because scontrol cannot get it.".to_owned(),
            );
        } else {
            match shown_nodes(
                &Slurm::new(&config.slurm, TIME_LIMIT),
                sees_every_job(&files),
            ) {
                Ok(nodes) => evidence
                    .shown
                    .extend(nodes.into_iter().map(|node| (node.name.clone(), node))),
                Err(error) => notes.push(format!("The controller's view was not checked: {error}")),
            }
        }
        match nodes {
            Ok(views) => {
                // The server remembers nodes that Slurm no longer has.
                let is_current = |view: &NodeView| {
                    !view.absent
                        && (evidence.shown.is_empty() || evidence.shown.contains_key(&view.node))
                };
                let reported = views
                    .into_iter()
                    .filter(is_current)
                    .filter_map(|view| Some((view.node, hardware(&view.inventory?))));
                evidence.hardware = reported.collect();
                if evidence.hardware.is_empty() {
                    notes.push(
                        "No node has reported its GPUs yet, so the hardware was not checked."
                            .to_owned(),
                    );
                }
            }
            Err(error) => notes.push(format!("The nodes' hardware was not checked: {error}")),
        }
        Subject {
            files,
            evidence,
            notes,
        }
    }

    pub fn check(self, version: Option<SlurmVersion>, nodes: Option<&[String]>) -> Checked {
        let report = rules::check(&Input {
            slurm_conf: &self.files.slurm_conf,
            gres_conf: &self.files.gres_conf,
            gres_conf_path: &self.files.gres_conf_path,
            evidence: &self.evidence,
            version,
            nodes,
        });
        Checked {
            report,
            notes: self.notes,
            slurm_conf: self
                .files
                .slurm_conf
                .root
                .as_ref()
                .map(|file| file.path.clone()),
        }
    }
}

fn hardware(inventory: &Inventory) -> Hardware {
    Hardware {
        gpus: inventory.gpus.iter().map(Gpu::detected).collect(),
        driver: Some(inventory.driver.clone()).filter(|driver| !driver.is_empty()),
        slices_unknown: false,
        failure: inventory
            .unreadable
            .first()
            .map(|index| format!("NVML cannot open GPU {index}.")),
    }
}

/// Where none of the usual places has slurm.conf, a configless cluster's controller is asked for
/// its own path and for that of slurmd's cache.
pub fn slurm_conf(config: &Config) -> PathBuf {
    let slurm = Slurm::new(&config.slurm, TIME_LIMIT);
    let usual = slurm.conf_path();
    if config.slurm.conf.is_some() || std::env::var_os("SLURM_CONF").is_some() || usual.exists() {
        return usual;
    }
    let shown = slurm
        .run("scontrol", &["show", "config"])
        .unwrap_or_default();
    let cached = shown_settings(&shown, "SlurmdSpoolDir").map(|spool| {
        Path::new(&spool.replace("%n", &host::system::node_name())).join("conf-cache/slurm.conf")
    });
    let mut places = shown_settings(&shown, "SLURM_CONF")
        .map(PathBuf::from)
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
    let leaking: HashSet<&str> = first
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
