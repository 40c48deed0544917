//! A copy of the last config that could be read, so that a typo strands no job and blocks no emergency command.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Config, ConfigError, DEFAULT_PATH, DEFAULT_STATE_DIR};
use crate::input::{self, Limit};
use crate::node_files::FileError;
use crate::node_files::document::{self, Durability, Readers};

const FILE: &str = "last-good-config.json";

/// The file as it was read. It is left out of debugging output, which shows what the file means.
#[derive(Clone)]
pub(super) struct ConfigText(pub String);

impl std::fmt::Debug for ConfigText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
struct SavedConfig {
    of: PathBuf,
    /// The path as it was given, which may be a link. Once the file is deleted, only this can be compared.
    #[serde(default)]
    named: PathBuf,
    text: String,
}

impl Config {
    /// Puts the copy into `state_dir`, unless it is there. It is as secret as the file itself.
    pub fn keep_as_last_good(&self) -> Result<(), FileError> {
        let (Ok(of), Ok(metadata)) = (self.path.canonicalize(), self.path.metadata()) else {
            return Ok(());
        };
        let copy = SavedConfig {
            of,
            named: std::path::absolute(&self.path).unwrap_or_default(),
            text: self.text.0.clone(),
        };
        let readers = match metadata.mode() & libc::S_IROTH {
            0 => Readers::Owner,
            _ => Readers::All,
        };
        // A deleted file names no `state_dir`, and the defaults would take its place without a word.
        if self.path == Path::new(DEFAULT_PATH) && self.state_dir != Path::new(DEFAULT_STATE_DIR) {
            write_copy(Path::new(DEFAULT_STATE_DIR), &copy, readers).ok();
        }
        write_copy(&self.state_dir, &copy, readers)
    }

    /// The copy of a config that has this error. Without one, the error stands.
    pub fn last_good(error: ConfigError) -> Result<Config, ConfigError> {
        let (ConfigError::Invalid { path, .. }
        | ConfigError::Unreadable { path, .. }
        | ConfigError::Deleted { path }) = &error
        else {
            return Err(error);
        };
        let broken = input::read(path, Limit::CONFIG).unwrap_or_default();
        let folders = possible_state_dirs(&input::decode(&broken), path);
        let Some(config) = folders.iter().find_map(|folder| read_copy(folder, path)) else {
            return Err(error);
        };
        Ok(Config {
            error: Some(error.to_string()),
            ..config.with_own_token()
        })
    }
}

fn write_copy(folder: &Path, copy: &SavedConfig, readers: Readers) -> Result<(), FileError> {
    let path = folder.join(FILE);
    if document::read(&path).is_ok_and(|old: Option<SavedConfig>| old.as_ref() == Some(copy)) {
        return Ok(());
    }
    crate::links::refuse_foreign(&path).map_err(FileError::Foreign)?;
    document::write(&path, copy, Durability::Disk, readers)
}

/// Whether a file that is missing now has been read before.
pub(super) fn has_copy(of: &Path) -> bool {
    read_copy(Path::new(DEFAULT_STATE_DIR), of).is_some()
}

/// The typo may be in `state_dir`'s own line, so any value above the first table is tried.
fn possible_state_dirs(broken: &str, path: &Path) -> Vec<PathBuf> {
    let lines = broken.lines().map(str::trim);
    let values = lines
        .take_while(|line| !(line.starts_with('[') && line.contains(']')))
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split(['"', '\'']).nth(1).or(line.split('=').nth(1)));
    values
        .map(|value| path.with_file_name("").join(value.trim()))
        .chain([DEFAULT_STATE_DIR.into()])
        .collect()
}

fn read_copy(folder: &Path, of: &Path) -> Option<Config> {
    let path = folder.join(FILE);
    // A config names the libraries and programs that root runs.
    let owner = path.symlink_metadata().ok()?.uid();
    if ![0, crate::system::effective_uid()].contains(&owner) {
        return None;
    }
    let copy: SavedConfig = document::read(&path).ok()??;
    let is_its_copy = match of.canonicalize() {
        Ok(real) => copy.of == real,
        Err(_) => [copy.of, copy.named].contains(&std::path::absolute(of).ok()?),
    };
    if !is_its_copy {
        return None;
    }
    Config::parse(&copy.text, of).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_copy_is_found_wherever_the_typo_is() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("gpupower.toml");
        let sound = "state_dir = \"state\"\n[server]\nurl = \"http://ctl:1\"\n";
        let load = || Config::load_ignoring_environment(Some(&path)).or_else(Config::last_good);
        std::fs::write(&path, sound).unwrap();
        load().unwrap().keep_as_last_good().unwrap();
        for (right, wrong) in [
            ("url", "ulr"),
            ("[server]", "[server"),
            ("state_dir", "stat_dir"),
            ("\"state\"", "\"state"),
            ("\"state\"", "state"),
        ] {
            std::fs::write(&path, sound.replace(right, wrong)).unwrap();
            let config = load().unwrap();
            assert_eq!(config.server.url, ["http://ctl:1"]);
            assert!(config.error.unwrap().contains("line"), "{wrong}");
        }

        let other = folder.path().join("other.toml");
        std::fs::rename(&path, &other).unwrap();
        let error = Config::load_ignoring_environment(Some(&other)).unwrap_err();
        assert!(Config::last_good(error).is_err());
    }
}
