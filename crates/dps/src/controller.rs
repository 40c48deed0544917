//! The cluster's name, SlurmUser and the state folder, from slurm.conf.

use host::system::{effective_uid, uid_of};
use slurm::commands::Slurm;
use slurm::conf::settings::setting;
use slurm::files::SlurmFiles;

use crate::{DpsError, GroupNames, StateFolder};

/// What slurm.conf says of the controller hooks.
pub struct Controller {
    pub names: GroupNames,
    /// Who runs them.
    pub uid: u32,
    pub folder: StateFolder,
}

/// The cluster's name, if Slurm has started this process. Any other environment may be another cluster's.
pub fn cluster_of_hook() -> Option<String> {
    std::env::var_os("SLURM_SCRIPT_CONTEXT")?;
    std::env::var("SLURM_CLUSTER_NAME").ok()
}

impl Controller {
    pub fn read(slurm: &Slurm) -> Result<Controller, DpsError> {
        let path = slurm.conf_path();
        let files = SlurmFiles::load(&path, None);
        let is_readable = files.is_ok();
        let conf = files.unwrap_or_default().slurm_conf;
        let [cluster, user, state] = ["ClusterName", "SlurmUser", "StateSaveLocation"]
            .map(|key| setting(&conf, key).map(|pair| pair.value));
        let cluster = cluster_of_hook().or(cluster.map(str::to_owned));
        let cluster = cluster.ok_or(DpsError::NamelessCluster(path))?;
        let uid = if is_readable {
            user.and_then(uid_of).unwrap_or(0)
        } else {
            effective_uid()
        };
        Ok(Controller {
            names: GroupNames::new(&cluster),
            uid,
            folder: StateFolder::new(state, uid),
        })
    }
}
