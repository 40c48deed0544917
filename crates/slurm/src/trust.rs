//! Which accounts may speak for the cluster.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use host::config::Config;
use host::system::uid_of;
use libpower::text::quote;

use crate::commands::Slurm;
use crate::conf::settings::setting;
use crate::files::SlurmFiles;

/// Root, SlurmUser and some named users. Root is known without reading anything.
#[derive(Debug)]
pub struct Trusted(Mutex<Accounts>);

#[derive(Clone, Debug)]
struct Accounts {
    slurm: Slurm,
    /// Each with the key that names it.
    names: Vec<(&'static str, String)>,
    slurm_user: Option<String>,
    uids: BTreeMap<String, u32>,
    troubles: Vec<String>,
    /// Counts replacements, so that a slow look-up cannot bring back an older list.
    edition: u64,
}

impl Trusted {
    /// Whose replies count as gpupowerd's.
    pub fn servers(config: &Config) -> Trusted {
        Trusted(Mutex::new(Accounts::new(config, &[])))
    }

    /// Who may change things.
    pub fn admins(config: &Config) -> Trusted {
        Trusted(Mutex::new(Accounts::new(config, &config.server.admins)))
    }

    /// Takes the admins of a new config. Those that it drops are out at once. It blocks on the directory.
    pub fn replace_admins(&self, config: &Config) {
        let mut accounts = self.lock();
        *accounts = Accounts {
            slurm_user: accounts.slurm_user.take(),
            uids: std::mem::take(&mut accounts.uids),
            edition: accounts.edition + 1,
            ..Accounts::new(config, &config.server.admins)
        };
        accounts.forget_unnamed();
        drop(accounts);
        self.look_up();
    }

    /// As of the last look-up. It never blocks.
    pub fn includes(&self, uid: u32) -> bool {
        uid == 0 || self.lock().uids.values().any(|known| *known == uid)
    }

    /// What the last look-up could not find, each with its remedy.
    pub fn troubles(&self) -> Vec<String> {
        self.lock().troubles.clone()
    }

    /// Reads slurm.conf and the accounts again. It blocks on the directory.
    pub fn look_up(&self) {
        let mut found = self.lock().clone();
        found.look_up(uid_of);
        let mut accounts = self.lock();
        if accounts.edition == found.edition {
            *accounts = found;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Accounts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Accounts {
    fn new(config: &Config, admins: &[String]) -> Accounts {
        let user = config
            .server
            .user
            .iter()
            .map(|it| ("server.user", it.clone()));
        let admins = admins.iter().map(|it| ("server.admins", it.clone()));
        Accounts {
            slurm: Slurm::new(&config.slurm, Duration::ZERO),
            names: user.chain(admins).collect(),
            slurm_user: None,
            uids: BTreeMap::new(),
            troubles: Vec::new(),
            edition: 0,
        }
    }

    fn all_names(&self) -> Vec<(&'static str, String)> {
        let slurm_user = self.slurm_user.clone().map(|name| ("SlurmUser", name));
        self.names.iter().cloned().chain(slurm_user).collect()
    }

    fn forget_unnamed(&mut self) {
        let names = self.all_names();
        self.uids
            .retain(|known, _| names.iter().any(|(_, name)| name == known));
    }

    /// What was found once is kept while slurm.conf or the directory is away.
    fn look_up(&mut self, uid_of: fn(&str) -> Option<u32>) {
        self.troubles.clear();
        match SlurmFiles::load(&self.slurm.conf_path(), None) {
            Ok(files) => {
                if let Some(user) = setting(&files.slurm_conf, "SlurmUser") {
                    self.slurm_user = Some(user.value.to_owned());
                } else if files.slurm_conf.include_faults.is_empty() {
                    self.slurm_user = None;
                }
            }
            Err(error) if self.slurm_user.is_none() => self.troubles.push(format!(
                "SlurmUser is not known, so the controller's hooks are refused: {error}; set \
                 slurm.conf in gpupower.toml to the file's path"
            )),
            Err(_) => {}
        }
        self.forget_unnamed();
        for (key, name) in self.all_names() {
            if let Some(uid) = uid_of(&name) {
                self.uids.insert(name, uid);
            } else if !self.uids.contains_key(&name) {
                self.troubles.push(format!(
                    "{key} names {}, but the server's machine knows no such user, so it is no \
                     admin yet; correct the name, or check the user directory with `getent passwd`",
                    quote(&name)
                ));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_found_late_and_outlasts_the_directory_but_not_the_config() {
        let mut config = Config::parse("", "gpupower.toml".as_ref()).unwrap();
        config.server.admins = vec!["carol".to_owned()];
        let trusted = Trusted::admins(&config);
        trusted.lock().look_up(|_| None);
        assert!(!trusted.includes(7001) && trusted.troubles().concat().contains("carol"));
        trusted.lock().look_up(|_| Some(7001));
        trusted.lock().look_up(|_| None);
        assert!(trusted.includes(7001) && !trusted.troubles().concat().contains("carol"));

        config.server.admins = vec!["7002".to_owned()];
        trusted.replace_admins(&config);
        assert!(trusted.includes(7002) && !trusted.includes(7001));
    }
}
