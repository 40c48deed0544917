//! The MIG layout to restore after a reboot.

use libpower::gpu::mig::MigRecord;

use super::document::{self, Durability, Readers};
use super::{FileError, NodeFiles, NodeLock};

const FILE: &str = "mig.json";

impl NodeFiles {
    pub fn mig_record(&self) -> Result<MigRecord, FileError> {
        Ok(document::read(&self.folder.join(FILE))?.unwrap_or_default())
    }

    pub fn save_mig_record(&self, _lock: &NodeLock, record: &MigRecord) -> Result<(), FileError> {
        let path = self.folder.join(FILE);
        document::write(&path, record, Durability::Disk, Readers::Owner)
    }
}
