//! The tree of accounts, from sacctmgr.

use libpower::accounts::AccountTree;

use crate::commands::{Slurm, SlurmError, parse_account_tree};
use crate::conf::settings::setting;
use crate::files::SlurmFiles;

impl Slurm {
    /// Whether slurm.conf shows that there is no slurmdbd, and so no accounts and no QOS.
    pub fn lacks_accounting(&self) -> bool {
        let Ok(files) = SlurmFiles::load(&self.conf_path(), None) else {
            return false;
        };
        let storage = setting(&files.slurm_conf, "AccountingStorageType");
        files.slurm_conf.include_faults.is_empty()
            && !storage.is_some_and(|pair| pair.value.contains("slurmdbd"))
    }

    /// Each account's parent in the cluster that slurm.conf names. It needs slurmdbd.
    pub fn account_tree(&self) -> Result<AccountTree, SlurmError> {
        let files = SlurmFiles::load(&self.conf_path(), None).unwrap_or_default();
        let cluster = files.slurm_conf.cluster_name;
        let cluster = cluster.map(|name| format!("cluster={name}"));
        let format = "format=Account,ParentName,User";
        let mut query = vec!["--noheader", "--parsable2", "show", "associations", format];
        query.extend(cluster.as_deref());
        Ok(parse_account_tree(&self.run("sacctmgr", &query)?))
    }
}
