//! dcgm-exporter's job mapping folder.

use std::io;
use std::path::Path;

use libpower::node::Record;

pub fn publish(_folder: &Path, _record: &Record) -> io::Result<()> {
    Ok(())
}
