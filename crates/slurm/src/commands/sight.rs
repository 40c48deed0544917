//! Which cluster this is, whether it keeps jobs private, and whether this account's squeue sees them all.

use host::system::{effective_uid, user_name};

use super::{Slurm, SlurmError, shown_settings};
use crate::conf::settings::setting;
use crate::files::SlurmFiles;

/// From slurm.conf, or from the running slurmctld.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterSettings {
    /// In lower case, as Slurm keeps it.
    pub name: Option<String>,
    pub has_private_jobs: bool,
}

/// As in Slurm, any value with `job` in it counts, and so does `all`.
fn hides_jobs(private_data: &str) -> bool {
    let value = private_data.to_lowercase();
    value.contains("job") || value.contains("all")
}

impl ClusterSettings {
    /// A file whose includes cannot all be read may hide jobs in one of them.
    pub fn of_files(files: &SlurmFiles) -> ClusterSettings {
        let conf = &files.slurm_conf;
        let private_data = setting(conf, "PrivateData");
        ClusterSettings {
            name: conf.cluster_name.clone(),
            has_private_jobs: !conf.include_faults.is_empty()
                || private_data.is_some_and(|pair| hides_jobs(pair.value)),
        }
    }

    fn parse(shown: &str) -> Result<ClusterSettings, SlurmError> {
        let Some(private_data) = shown_settings(shown, "PrivateData").next() else {
            let why = "`scontrol show config` has no PrivateData".to_owned();
            return Err(SlurmError::Unexpected(why));
        };
        let name = shown_settings(shown, "ClusterName").next();
        Ok(ClusterSettings {
            name: name.map(str::to_lowercase),
            has_private_jobs: hides_jobs(private_data),
        })
    }
}

impl Slurm {
    /// `None` if slurm.conf cannot be read.
    pub fn configured_settings(&self) -> Option<ClusterSettings> {
        let files = SlurmFiles::load(&self.conf_path(), None).ok()?;
        Some(ClusterSettings::of_files(&files))
    }

    pub fn running_settings(&self) -> Result<ClusterSettings, SlurmError> {
        ClusterSettings::parse(&self.run("scontrol", &["show", "config"])?)
    }

    /// The `ClusterName` in slurm.conf.
    pub fn cluster_name(&self) -> Option<String> {
        self.configured_settings()?.name
    }

    /// Fails if `PrivateData` hides jobs from this account. Root, SlurmUser and operators see them all.
    pub(super) fn check_privilege(&self) -> Result<(), SlurmError> {
        let uid = effective_uid();
        if uid == 0 {
            return Ok(());
        }
        let shown = self.run("scontrol", &["show", "config"])?;
        let own = format!("({uid})");
        if !ClusterSettings::parse(&shown)?.has_private_jobs
            || shown_settings(&shown, "SlurmUser").any(|user| user.ends_with(&own))
        {
            return Ok(());
        }
        let user = user_name(uid);
        let query = ["-nP", "show", "user", &user, "format=AdminLevel"];
        let level = self.run("sacctmgr", &query).unwrap_or_default();
        if ["Operator", "Administrator"].contains(&level.trim()) {
            return Ok(());
        }
        Err(SlurmError::PrivateJobs { user })
    }

    /// Whether sinfo, which `PrivateData=jobs` leaves alone, shows that some job has a node.
    pub(super) fn shows_busy_nodes(&self, only: Option<&str>) -> bool {
        let states = self.node_states(only).unwrap_or_default();
        states.values().any(|state| state.is_busy())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_controller_that_says_so_has_public_jobs() {
        for (value, is_private) in [("none", false), ("usage", false), ("accounts,jobs", true)] {
            let shown = format!("ClusterName   = Lab\nPrivateData   = {value}\n");
            let settings = ClusterSettings::parse(&shown).unwrap();
            assert_eq!(settings.has_private_jobs, is_private, "{value}");
            assert_eq!(settings.name.as_deref(), Some("lab"));
        }
        assert!(ClusterSettings::parse("ClusterName = lab\n").is_err());
    }
}
