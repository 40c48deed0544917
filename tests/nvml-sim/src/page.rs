//! A file of state. It stays open, and is parsed only when it has changed, since a hook pays for every call.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A file is rewritten in place by one write of at most a page, which a kill cannot cut short.
const PAGE: usize = 4096;

pub struct Page<T> {
    pub file: File,
    last_read: Option<(Vec<u8>, T)>,
}

impl<T: Clone + Serialize + DeserializeOwned> Page<T> {
    pub fn open(path: &Path) -> io::Result<Page<T>> {
        let file = OpenOptions::new().read(true).write(true).open(path)?;
        Ok(Page {
            file,
            last_read: None,
        })
    }

    /// Only the first line counts. What follows it is left over from longer versions.
    pub fn read(&mut self) -> io::Result<T> {
        let mut page = [0; PAGE];
        let length = self.file.read_at(&mut page, 0)?;
        let bytes = &page[..length];
        if let Some((_, value)) = self.last_read.as_ref().filter(|(last, _)| last == bytes) {
            return Ok(value.clone());
        }
        let value = T::deserialize(&mut serde_json::Deserializer::from_slice(bytes))?;
        self.last_read = Some((bytes.to_vec(), value.clone()));
        Ok(value)
    }

    pub fn write(&self, value: &T) -> io::Result<()> {
        let mut line = serde_json::to_vec(value)?;
        line.push(b'\n');
        if line.len() > PAGE {
            return Err(io::Error::other("the state outgrew one page"));
        }
        self.file.write_all_at(&line, 0)
    }
}
