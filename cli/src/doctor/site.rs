//! What every check needs to know about Slurm and this machine's part in it.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Duration;

use gres_check::rules::Finding;
use host::config::Config;
use slurm::commands::{Slurm, shown_settings};
use slurm::conf::settings::{setting, settings};
use slurm::conf::syntax::Pair;
use slurm::files::SlurmFiles;
use slurm::known_nodes::configured_nodes;
use slurm::version::SlurmVersion;

use super::CheckResult;
use crate::gres;
use crate::outcome::Failure;

pub const TIME_LIMIT: Duration = Duration::from_secs(15);

pub struct Installation {
    pub config: Config,
    pub slurm: Slurm,
    pub files: SlurmFiles,
    pub slurm_conf: PathBuf,
    /// The answer to `scontrol show config`, or why there is none.
    pub running: Result<String, String>,
    /// The nodes whose `Gres=` has GPUs.
    pub gpu_nodes: Vec<String>,
    /// The first of them that this machine is.
    pub local_node: Option<String>,
    oldest_release: OnceCell<Option<SlurmVersion>>,
}

impl Installation {
    pub fn open(config: Config) -> Result<Installation, Failure> {
        let slurm = Slurm::new(&config.slurm, TIME_LIMIT);
        let (slurm_conf, files) = gres::slurm_files(&config)?;
        let running = match files.slurm_conf.include_faults.first() {
            Some(fault) => Err(format!(
                "scontrol cannot read slurm.conf: {}",
                fault.problem
            )),
            None => slurm
                .run("scontrol", &["show", "config"])
                .map_err(|error| error.to_string()),
        };
        let gpu_nodes = Vec::from_iter(configured_nodes(&files.slurm_conf).with_gpus.into_keys());
        let mut here = slurm::node_name::candidates(&config).into_iter();
        let local_node = here.find(|node| gpu_nodes.contains(node));
        Ok(Installation {
            config,
            slurm,
            files,
            slurm_conf,
            running,
            gpu_nodes,
            local_node,
            oldest_release: OnceCell::new(),
        })
    }

    pub fn setting(&self, key: &str) -> Option<Pair<'_>> {
        setting(&self.files.slurm_conf, key)
    }

    /// It is empty where the key is not set.
    pub fn value(&self, key: &str) -> &str {
        self.setting(key).map_or("", |line| line.value)
    }

    pub fn is_configless(&self) -> bool {
        self.value("SlurmctldParameters")
            .to_lowercase()
            .contains("enable_configless")
    }

    /// The running controller's, or else that of this machine's commands.
    pub fn release(&self) -> Option<SlurmVersion> {
        match self.running_values("SLURM_VERSION") {
            Some(shown) => shown.concat().parse().ok(),
            None => self.slurm.run("sinfo", &["--version"]).ok()?.parse().ok(),
        }
    }

    /// The oldest among the controller and the nodes that have registered.
    pub fn oldest_release(&self) -> Option<SlurmVersion> {
        *self.oldest_release.get_or_init(|| {
            let release = self.release()?;
            if self.running.is_err() {
                return Some(release);
            }
            let listed = self
                .slurm
                .run("sinfo", &["--all", "--noheader", "--format=%v"])
                .ok()?;
            Some(listed.lines().flat_map(str::parse).fold(release, Ord::min))
        })
    }

    /// Every line with this key. From 24.05, each hook may have several.
    pub fn all_settings(&self, key: &str) -> Vec<Pair<'_>> {
        settings(&self.files.slurm_conf)
            .filter(|pair| pair.is(key))
            .collect()
    }

    /// The running controller's values for a key, if it answered.
    pub fn running_values(&self, key: &str) -> Option<Vec<&str>> {
        Some(shown_settings(self.running.as_ref().ok()?, key).collect())
    }

    pub fn is_controller(&self) -> bool {
        let here = host::system::node_name();
        let mut controllers = self.all_settings("SlurmctldHost");
        controllers.extend(self.all_settings("ControlMachine"));
        let mut names = controllers
            .iter()
            .filter_map(|host| host.value.split(['(', '.']).next());
        names.any(|name| name == here || name == "localhost")
    }

    pub fn controller_check(&self) -> CheckResult {
        if let Err(why) = &self.running {
            let fix = "Start munged and slurmctld; if slurmctld does not start, see the gres \
                       findings and its log.";
            return CheckResult::failed(Finding::error("slurm", why, fix));
        }
        let version = self.running_values("SLURM_VERSION").unwrap_or_default();
        CheckResult::passed("slurm", format!("slurmctld {} answers", version.concat()))
    }
}
