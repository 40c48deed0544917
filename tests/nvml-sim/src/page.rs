//! A file of state, read and written under its node's lock.

use std::fs::{File, OpenOptions, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// A file is rewritten in place by one write of at most a page, which a kill cannot cut short.
const PAGE: usize = 4096;

/// Only the first line counts. What follows it is left over from longer versions.
pub fn read<T: DeserializeOwned>(path: &Path) -> io::Result<T> {
    let mut page = [0; PAGE];
    let length = File::open(path)?.read_at(&mut page, 0)?;
    let mut text = serde_json::Deserializer::from_slice(&page[..length]);
    Ok(T::deserialize(&mut text)?)
}

pub fn write(path: &Path, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    if line.len() > PAGE {
        return Err(io::Error::other("the state outgrew one page"));
    }
    let file = OpenOptions::new().write(true).open(path)?;
    file.write_all_at(&line, 0)
}

/// Any user may be a client, and even one that only reads may have to unload.
pub fn create_for_all(path: &Path) -> io::Result<()> {
    let file = OpenOptions::new().append(true).create(true).open(path)?;
    file.set_permissions(Permissions::from_mode(0o666))
}
