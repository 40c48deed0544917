//! What the targets share.

use std::fmt::Display;
use std::path::PathBuf;

use libpower::hostlist::Hostlist;
use tempfile::TempDir;

/// One input as several files, parted by lines of `%%`. Those that it lacks are empty.
pub fn parts<const N: usize>(text: &str) -> [&str; N] {
    let mut parts = text.splitn(N, "\n%%\n");
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

/// Whether a text may hold a list of over some thousand hosts. That is allowed, and too slow to explore.
pub fn has_long_hostlist(text: &str) -> bool {
    let words = text.split(['\n', '=', '"', '\'', '|', ':', '(', ')']);
    let counts = words.filter_map(|word| Some(Hostlist::parse(word).ok()?.count()));
    counts.fold(0, u64::saturating_add) > 5000
}

/// Writes out an error too, since that quotes and cuts the input.
pub fn sound<T>(result: Result<T, impl Display>) -> Option<T> {
    let check = |error: String| assert!(!error.is_empty());
    result.map_err(|error| check(error.to_string())).ok()
}

/// A folder for parsers that read files.
pub struct Scratch(pub TempDir);

impl Default for Scratch {
    fn default() -> Scratch {
        Scratch(TempDir::new().expect("a temporary folder"))
    }
}

impl Scratch {
    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.with_file_name("")).expect("a writable folder");
        std::fs::write(&path, content).expect("a writable folder");
        path
    }
}
