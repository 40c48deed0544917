//! What calls cost in time, and how many were made.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::page::create_for_all;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Timing {
    pub call_us: u64,
    pub start_us: u64,
    /// For each GPU that the driver has to bring up.
    pub cold_gpu_us: u64,
}

/// A folder with one eight-byte count for each function. The node's lock guards it.
pub struct Calls(pub PathBuf);

impl Calls {
    pub fn create(&self) -> io::Result<()> {
        fs::create_dir(&self.0)?;
        fs::set_permissions(&self.0, Permissions::from_mode(0o777))
    }

    pub fn add(&self, call: &str) -> io::Result<()> {
        let path = self.0.join(call);
        if !path.exists() {
            create_for_all(&path)?;
        }
        let file = OpenOptions::new().read(true).write(true).open(path)?;
        let mut count = [0; 8];
        file.read_at(&mut count, 0)?;
        file.write_all_at(&(u64::from_le_bytes(count) + 1).to_le_bytes(), 0)
    }

    pub fn read(&self) -> io::Result<BTreeMap<String, u64>> {
        let mut counts = BTreeMap::new();
        for entry in fs::read_dir(&self.0)? {
            let entry = entry?;
            // A client that was killed in its first call leaves an empty file.
            if let Ok(count) = fs::read(entry.path())?.try_into() {
                let call = entry.file_name().to_string_lossy().into_owned();
                counts.insert(call, u64::from_le_bytes(count));
            }
        }
        Ok(counts)
    }
}
