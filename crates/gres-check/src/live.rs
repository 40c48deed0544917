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
use crate::rules::{self, CheckReport, Input};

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
    pub report: CheckReport,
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
            let note = "The controller's view was not checked, because scontrol cannot get it.";
            notes.push(note.to_owned());
        } else {
            let slurm = Slurm::new(&config.slurm, TIME_LIMIT);
            match shown_nodes(&slurm, sees_every_job(&files)) {
                Ok(nodes) => evidence.add_shown(nodes),
                Err(error) => notes.push(format!("The controller's view was not checked: {error}")),
            }
        }
        match nodes {
            Ok(views) => {
                for view in views {
                    // The server remembers nodes that Slurm no longer has.
                    let in_slurm =
                        evidence.shown.is_empty() || evidence.shown.contains_key(&view.node);
                    if in_slurm
                        && !view.absent
                        && let Some(inventory) = &view.inventory
                    {
                        evidence.hardware.insert(view.node, hardware(inventory));
                    }
                }
                if evidence.hardware.is_empty() {
                    let note =
                        "No node has reported its GPUs yet, so the hardware was not checked.";
                    notes.push(note.to_owned());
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
            slurm_conf: self.files.slurm_conf.root.map(|file| file.path.clone()),
        }
    }
}

fn hardware(inventory: &Inventory) -> Hardware {
    let unreadable = inventory.unreadable.first();
    Hardware {
        gpus: inventory.gpus.iter().map(Gpu::detected).collect(),
        driver: Some(inventory.driver.clone()).filter(|driver| !driver.is_empty()),
        unnamed_slices: Default::default(),
        failure: unreadable.map(|index| format!("NVML cannot open GPU {index}.")),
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
    let own = shown_settings(&shown, "SLURM_CONF").map(PathBuf::from);
    let mut places = own.chain(cached);
    places.find(|path| path.exists()).unwrap_or(usual)
}

fn sees_every_job(files: &SlurmFiles) -> bool {
    let private = setting(&files.slurm_conf, "PrivateData");
    host::system::effective_uid() == 0
        || private.is_none_or(|what| !what.value.to_lowercase().contains("job"))
}

fn ask_scontrol(slurm: &Slurm, with_jobs: bool) -> Result<Vec<ShownNode>, SlurmError> {
    let text = slurm.run("scontrol", &["--all", "--details", "show", "node"])?;
    let mut nodes = ShownNode::parse_all(&text).unwrap_or_default();
    if with_jobs && nodes.iter().any(|node| node.gpus_in_use() > 0) {
        let jobs = slurm.run("scontrol", &["--all", "--details", "show", "job"])?;
        ShownNode::count_jobs(&mut nodes, &jobs);
    }
    Ok(nodes)
}

fn shown_nodes(slurm: &Slurm, with_jobs: bool) -> Result<Vec<ShownNode>, SlurmError> {
    let first = ask_scontrol(slurm, with_jobs)?;
    let leaking = first.iter().filter(|node| node.leaked_gpus() > 0);
    let leaking: HashSet<&String> = leaking.map(|node| &node.name).collect();
    if leaking.is_empty() {
        return Ok(first);
    }
    // A job that ends between the two commands looks like a leak, but not twice.
    let mut second = ask_scontrol(slurm, with_jobs)?;
    for node in &mut second {
        if !leaking.contains(&node.name) {
            node.gpus_held_by_jobs = Some(node.gpus_in_use());
        }
    }
    Ok(second)
}
