//! What the controller keeps and asks for its work with DPS.

use std::path::PathBuf;

use host::system::{effective_uid, uid_of};
use slurm::commands::Slurm;
use slurm::conf::settings::setting;
use slurm::files::SlurmFiles;

use crate::{Folder, GroupNames};

#[derive(Debug, thiserror::Error)]
#[error("cannot find ClusterName in {}; set slurm.conf in gpupower.toml", .0.display())]
pub struct NamelessCluster(PathBuf);

/// What slurm.conf says of the controller hooks.
pub struct Controller {
    pub names: GroupNames,
    /// Who runs them.
    pub uid: u32,
    pub folder: Folder,
}

/// The cluster's name, if Slurm has started this process. Any other environment may be another cluster's.
pub fn cluster_of_hook() -> Option<String> {
    std::env::var_os("SLURM_SCRIPT_CONTEXT")?;
    std::env::var("SLURM_CLUSTER_NAME").ok()
}

impl Controller {
    pub fn read(slurm: &Slurm) -> Result<Controller, NamelessCluster> {
        let path = slurm.conf_path();
        let files = SlurmFiles::load(&path, None).ok();
        let value = |key| Some(setting(&files.as_ref()?.slurm_conf, key)?.value);
        let cluster = cluster_of_hook()
            .or_else(|| value("ClusterName").map(str::to_owned))
            .ok_or(NamelessCluster(path))?;
        let uid = match files {
            Some(_) => value("SlurmUser").and_then(uid_of).unwrap_or(0),
            None => effective_uid(),
        };
        Ok(Controller {
            names: GroupNames::new(&cluster),
            uid,
            folder: Folder::new(value("StateSaveLocation"), uid),
        })
    }
}
