//! Which accounts may speak for the cluster.

use std::sync::OnceLock;
use std::time::Duration;

use host::config::Config;
use host::system::uid_of;

use crate::commands::Slurm;
use crate::conf::settings::setting;
use crate::files::SlurmFiles;

/// Root, SlurmUser and some named users. Root is known without reading anything.
#[derive(Debug)]
pub struct Trusted {
    slurm: Slurm,
    names: Vec<String>,
    uids: OnceLock<Vec<u32>>,
}

impl Trusted {
    fn new(config: &Config, names: Vec<String>) -> Trusted {
        Trusted {
            slurm: Slurm::new(&config.slurm, Duration::ZERO),
            names,
            uids: OnceLock::new(),
        }
    }

    /// Whose replies count as gpupowerd's.
    pub fn servers(config: &Config) -> Trusted {
        Trusted::new(config, config.server.user.iter().cloned().collect())
    }

    /// Who may change things.
    pub fn admins(config: &Config) -> Trusted {
        let names = config.server.user.iter().chain(&config.server.admins);
        Trusted::new(config, names.cloned().collect())
    }

    pub fn includes(&self, uid: u32) -> bool {
        uid == 0 || self.uids().contains(&uid)
    }

    /// Reads slurm.conf and the accounts now, so that `includes` never blocks.
    pub fn look_up_now(&self) {
        self.uids();
    }

    fn uids(&self) -> &[u32] {
        self.uids.get_or_init(|| {
            let files = SlurmFiles::load(&self.slurm.conf_path(), None).unwrap_or_default();
            let slurm_user = setting(&files.slurm_conf, "SlurmUser").map(|pair| pair.value);
            let names = self.names.iter().map(String::as_str).chain(slurm_user);
            names.filter_map(uid_of).collect()
        })
    }
}
