//! A node's folder under `state_dir`.
//!
//! | Path | Holds |
//! |---|---|
//! | `record.json` | the node record |
//! | `found.json` | a second copy of the GPUs' settings as found, for when the record is damaged |
//! | `lock` | the writer's lock, the newest generation that the node has accepted, and how the record lags behind the GPUs |
//! | `jobs.lock` | a lock for each job, which a hook without an agent holds while it works |
//! | `agent.sock` | where hooks reach the agent |
//! | `launcher.json` | how Prolog was run, so that the plugin can run the same program for a step |
//! | `mig.json` | the MIG layout to restore after a reboot |
//! | `outbox/` | ended allocations that the server has not yet stored |
//! | `jobs/` | each job's allocations, for the plugin and for `gpupower job` without a server |
//! | `gpus.json` | what any user may know of the GPUs, where there is no server to ask |
//! | `names/` | the job id of each array task |
//! | `steps/` | the plugin's marks of steps that have started or ended, until they are in the record |
//! | `told/` | a marker for each allocation whose user has been told what it got |

pub(crate) mod document;
mod jobs;
mod locks;
mod steps;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use libpower::allocation::{AllocationId, NodeAllocation};
use libpower::converge::OriginalSettings;
use libpower::gpu::Inventory;
use libpower::gpu::mig::MigRecord;
use libpower::node::Record;
use libpower::protocol::gpus::GpuView;
use libpower::text::{is_plain_name, quote};
use serde::{Deserialize, Serialize};

use document::{Durability, FORMAT_VERSION, Readers};

pub use locks::{NodeLock, one_byte};

pub const AGENT_SOCKET: &str = "agent.sock";

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("{0} is not a node's name; it may have letters, digits, '-', '_' and '.'")]
    BadNodeName(String),
    #[error("{}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Foreign(io::Error),
    #[error("{} is damaged: {source}", path.display())]
    Damaged {
        path: PathBuf,
        source: serde_json::Error,
    },
    #[error("{} has format version {version}, and this gpupower reads up to {FORMAT_VERSION}; \
             upgrade gpupower on this node", path.display())]
    TooNew { path: PathBuf, version: u32 },
    #[error("another gpupower process held {} for too long", path.display())]
    Busy { path: PathBuf },
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> FileError {
    move |source| FileError::Io {
        path: path.to_owned(),
        source,
    }
}

fn set_aside(damaged: &Path) -> Result<(), FileError> {
    fs::rename(damaged, damaged.with_extension("damaged")).map_err(at(damaged))
}

#[derive(Serialize, Deserialize)]
pub struct PublicState {
    pub inventory: Inventory,
    pub gpus: Vec<GpuView>,
}

/// How to run gpupower-hook as Prolog was run, with whatever a site's wrapper script set for it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Launcher {
    pub program: PathBuf,
    pub config: Option<PathBuf>,
    pub environment: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct NodeFiles {
    pub node: String,
    folder: PathBuf,
}

impl NodeFiles {
    pub fn new(state_dir: &Path, node: &str) -> Result<NodeFiles, FileError> {
        if !is_plain_name(node) {
            return Err(FileError::BadNodeName(quote(node)));
        }
        // Root writes here, and runs the program that `launcher.json` names.
        let folder = state_dir.join(node);
        crate::links::refuse_foreign_folder(&folder).map_err(FileError::Foreign)?;
        Ok(NodeFiles {
            node: node.to_owned(),
            folder,
        })
    }

    /// Every node that keeps its files on this machine: one, unless it runs several slurmds.
    pub fn all(state_dir: &Path) -> Result<Vec<NodeFiles>, FileError> {
        let mut folders = document::list(state_dir)?;
        folders.retain(|folder| folder.join("lock").exists());
        let names = folders.iter().filter_map(|it| it.file_name()?.to_str());
        let files = names.filter_map(|name| NodeFiles::new(state_dir, name).ok());
        Ok(files.collect())
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The record as last saved. It is replaced whole, so reading needs no lock.
    pub fn read_record(&self) -> Result<Record, FileError> {
        Ok(document::read(&self.folder.join("record.json"))?.unwrap_or_default())
    }

    /// Reads the record. One that is damaged is set aside and rebuilt, and the damage is returned with it.
    pub fn load(&self, _lock: &NodeLock) -> Result<(Record, Option<FileError>), FileError> {
        let path = self.folder.join("record.json");
        let damage = match document::read(&path) {
            Ok(Some(record)) => {
                // A process may have died between writing the two. On a full disk, a later one mends that.
                self.update_spare(&self.spare(), &record).ok();
                return Ok((record, None));
            }
            Ok(None) => None,
            Err(damage @ FileError::Damaged { .. }) => {
                set_aside(&path)?;
                Some(damage)
            }
            Err(error) => return Err(error),
        };
        let boot_id = crate::system::uptime().boot_id;
        let record = self.spare().rebuild(boot_id, self.all_job_files()?);
        Ok((record, damage))
    }

    /// The second copy of the settings as found.
    fn spare(&self) -> OriginalSettings {
        let spare = document::read(&self.folder.join("found.json"));
        spare.ok().flatten().unwrap_or_default()
    }

    /// Brings the second copy up to date, and says how durably it was written.
    fn update_spare(
        &self,
        old: &OriginalSettings,
        record: &Record,
    ) -> Result<Durability, FileError> {
        let Some((original_settings, outlasts_reboot)) = old.update(record) else {
            return Ok(Durability::Cache);
        };
        let durability = if outlasts_reboot {
            Durability::Disk
        } else {
            Durability::Cache
        };
        let path = self.folder.join("found.json");
        document::write(&path, &original_settings, durability, Readers::Owner)?;
        Ok(durability)
    }

    /// Saves `record`, which was `before` when it was last read or saved.
    pub fn save(
        &self,
        _lock: &NodeLock,
        before: &Record,
        record: &Record,
    ) -> Result<(), FileError> {
        // The record is flushed with the spare, or a power cut could bring back one that overrules it.
        let durability = self.update_spare(&OriginalSettings::of(before), record)?;
        if record != before {
            let path = self.folder.join("record.json");
            document::write(&path, record, durability, Readers::Owner)?;
        }
        Ok(())
    }

    pub fn publish_gpus(&self, record: &Record) -> Result<(), FileError> {
        let state = PublicState {
            inventory: record.inventory.clone(),
            gpus: record.gpu_views(&self.node),
        };
        let path = self.folder.join("gpus.json");
        document::write(&path, &state, Durability::Cache, Readers::All)
    }

    pub fn public_state(&self) -> Result<Option<PublicState>, FileError> {
        document::read(&self.folder.join("gpus.json"))
    }

    pub fn mig_record(&self) -> Result<MigRecord, FileError> {
        Ok(document::read(&self.folder.join("mig.json"))?.unwrap_or_default())
    }

    pub fn save_mig_record(&self, _lock: &NodeLock, record: &MigRecord) -> Result<(), FileError> {
        let path = self.folder.join("mig.json");
        document::write(&path, record, Durability::Disk, Readers::Owner)
    }

    pub fn launcher(&self) -> Result<Option<Launcher>, FileError> {
        document::read(&self.folder.join("launcher.json"))
    }

    pub fn set_launcher(&self, launcher: &Launcher) -> Result<(), FileError> {
        let old = self.launcher().ok().flatten();
        if old.as_ref() == Some(launcher) {
            return Ok(());
        }
        let path = self.folder.join("launcher.json");
        document::write(&path, launcher, Durability::Cache, Readers::Owner)
    }

    fn outbox_path(&self, allocation: &AllocationId) -> PathBuf {
        self.folder
            .join("outbox")
            .join(format!("{}.json", allocation.0))
    }

    pub fn post(&self, allocation: &NodeAllocation) -> Result<(), FileError> {
        let path = self.outbox_path(&allocation.id);
        let posted = document::read::<NodeAllocation>(&path).ok().flatten();
        if !allocation.replaces(posted.and_then(|posted| posted.ended_by())) {
            return Ok(());
        }
        document::write(&path, allocation, Durability::Cache, Readers::Owner)
    }

    /// The oldest allocations in the outbox. A damaged one is set aside, so that it cannot block the rest.
    pub fn outbox(&self, most: usize) -> Result<Vec<NodeAllocation>, FileError> {
        let mut paths = document::list(&self.folder.join("outbox"))?;
        paths.retain(|path| document::is_document(path));
        paths.sort();
        let mut allocations = Vec::new();
        for path in paths.into_iter().take(most) {
            match document::read(&path) {
                Err(FileError::Damaged { .. }) => set_aside(&path)?,
                allocation => allocations.extend(allocation?),
            }
        }
        Ok(allocations)
    }

    pub fn remove_from_outbox(&self, allocation: &AllocationId) -> Result<(), FileError> {
        document::remove(&self.outbox_path(allocation))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use libpower::gpu::GpuSettings;
    use libpower::protocol::sync::Generation;
    use libpower::units::Milliwatts;

    use super::*;

    fn files() -> (tempfile::TempDir, NodeFiles) {
        let folder = tempfile::tempdir().unwrap();
        let files = NodeFiles::new(&folder.path().join("state"), "n1").unwrap();
        (folder, files)
    }

    #[test]
    fn a_damaged_record_keeps_the_settings_as_found() {
        let (_folder, files) = files();
        let lock = files.lock(Duration::ZERO).unwrap();
        let mut record = Record::default();
        record.found.insert(
            "a".into(),
            GpuSettings {
                limit: Some(Milliwatts(312_500)),
                ..GpuSettings::default()
            },
        );
        record.desired.budgeted = true;
        files.save(&lock, &Record::default(), &record).unwrap();
        fs::write(files.folder.join("record.json"), "{\"version\": 1, \"con").unwrap();
        let (rebuilt, damage) = files.load(&lock).unwrap();
        assert_eq!(
            (rebuilt.found, rebuilt.desired.budgeted, damage.is_some()),
            (record.found, true, true)
        );
    }

    #[test]
    fn a_spare_copy_that_is_out_of_step_is_mended() {
        let (_folder, files) = files();
        let lock = files.lock(Duration::ZERO).unwrap();
        let mut record = Record::default();
        record.desired.budgeted = true;
        files.save(&lock, &Record::default(), &record).unwrap();
        fs::remove_file(files.folder.join("found.json")).unwrap();
        files.load(&lock).unwrap();
        assert_eq!(files.spare(), OriginalSettings::of(&record));
    }

    #[test]
    fn the_newest_generation_outlasts_the_lock() {
        let (_folder, files) = files();
        for generation in [0, 700, 900] {
            let lock = files.lock(Duration::ZERO).unwrap();
            lock.note_generation(Generation(generation)).unwrap();
        }
        let lock = files.lock(Duration::ZERO).unwrap();
        assert_eq!(lock.newest_generation(), Generation(900));
    }

    #[test]
    fn a_newer_format_is_left_alone() {
        let (_folder, files) = files();
        let lock = files.lock(Duration::ZERO).unwrap();
        fs::write(
            files.folder.join("record.json"),
            "{\"version\": 99, \"content\": 5}",
        )
        .unwrap();
        assert!(matches!(
            files.load(&lock),
            Err(FileError::TooNew { version: 99, .. })
        ));
        assert!(files.folder.join("record.json").exists());
    }

    #[test]
    fn the_lock_admits_one_writer() {
        let (_folder, files) = files();
        let _held = files.lock(Duration::ZERO).unwrap();
        assert!(matches!(
            files.lock(Duration::ZERO),
            Err(FileError::Busy { .. })
        ));
    }

    #[test]
    fn a_node_s_name_cannot_leave_the_folder() {
        for name in ["", "..", "a/b", "/etc"] {
            assert!(NodeFiles::new(Path::new("/state"), name).is_err(), "{name}");
        }
    }
}
