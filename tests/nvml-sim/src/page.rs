//! A file of state. It stays open, and is read only after a change on its node, since a hook pays for every call.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::changes::Changes;

/// A file is rewritten in place by one write of at most a page, which a kill cannot cut short.
const PAGE: usize = 4096;

pub struct Page<T> {
    pub file: File,
    /// With the node's count of changes at the time.
    last_read: Option<(u64, T)>,
}

impl<T: Clone + Serialize + DeserializeOwned> Page<T> {
    pub fn open(path: &Path) -> io::Result<Page<T>> {
        let file = OpenOptions::new().read(true).write(true).open(path)?;
        Ok(Page {
            file,
            last_read: None,
        })
    }

    /// What was last read, if the node has not changed since.
    pub fn current(&self, changes: &Changes) -> Option<&T> {
        let (count, value) = self.last_read.as_ref()?;
        (*count == changes.count()).then_some(value)
    }

    /// Only the first line counts. What follows it is left over from longer versions.
    pub fn read(&mut self, changes: &Changes) -> io::Result<T> {
        if let Some(value) = self.current(changes) {
            return Ok(value.clone());
        }
        let mut page = [0; PAGE];
        let length = self.file.read_at(&mut page, 0)?;
        let value = T::deserialize(&mut serde_json::Deserializer::from_slice(&page[..length]))?;
        self.last_read = Some((changes.count(), value.clone()));
        Ok(value)
    }

    pub fn write(&self, value: &T, changes: &Changes) -> io::Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        if line.len() > PAGE {
            return Err(io::Error::other("the state outgrew one page"));
        }
        changes.announce();
        self.file.write_all_at(&line, 0)
    }
}
