//! Reads a file that someone names, up to a size that docs/limits.md states, and turns its bytes
//! into text.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MIB: u64 = 1 << 20;

/// The most that one kind of file may hold.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    mebibytes: u64,
    kind: &'static str,
}

impl Limit {
    pub const CONFIG: Limit = Limit::new(1, "gpupower.toml");
    pub const TOPOLOGY: Limit = Limit::new(64, "a topology or its device specs");
    pub const SLURM_FILE: Limit = Limit::new(64, "Slurm's files and output");
    pub const FIT_CASE: Limit = Limit::new(512, "a case to fit");
    pub const TRACE: Limit = Limit::new(1024, "a job history");

    const fn new(mebibytes: u64, kind: &'static str) -> Limit {
        Limit { mebibytes, kind }
    }

    fn admit(self, bytes: u64) -> io::Result<()> {
        let Limit { mebibytes, kind } = self;
        if bytes <= mebibytes * MIB {
            return Ok(());
        }
        let message = format!("it is larger than {mebibytes} MiB, the limit for {kind}");
        Err(io::Error::new(io::ErrorKind::FileTooLarge, message))
    }

    /// A pipe or a device tells no size beforehand, and `expected` is then 0.
    fn read(self, source: impl Read, expected: u64) -> io::Result<Vec<u8>> {
        self.admit(expected)?;
        let mut bytes = Vec::with_capacity(expected as usize);
        (source.take(self.mebibytes * MIB + 1)).read_to_end(&mut bytes)?;
        self.admit(bytes.len() as u64)?;
        Ok(bytes)
    }
}

pub fn read(path: &Path, limit: Limit) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    limit.read(&file, file.metadata()?.len())
}

/// For a command's argument, where `-` is standard input. It also gives the name to use in messages.
pub fn read_argument(path: &Path, limit: Limit) -> (String, io::Result<Vec<u8>>) {
    if path == Path::new("-") {
        ("standard input".to_owned(), limit.read(io::stdin(), 0))
    } else {
        (path.display().to_string(), read(path, limit))
    }
}

/// The line that holds the byte at `offset`, counted from 1.
pub fn line_at(bytes: &[u8], offset: usize) -> usize {
    let before = bytes.iter().take(offset);
    before.filter(|byte| **byte == b'\n').count() + 1
}

/// A file's text, without its byte-order mark.
///
/// A file with UTF-16's mark is read as UTF-16. Bytes that are not valid become U+FFFD.
pub fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Some editors add a mark each time that they save.
    text.trim_start_matches('\u{feff}').to_owned()
}

/// Like [`decode`], for a format that must be UTF-8. The error names the first line that is not.
pub fn utf8(bytes: Vec<u8>) -> io::Result<String> {
    if let Some(line) = line_not_utf8(&bytes) {
        let message = format!("line {line} is not UTF-8; save the file as UTF-8");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(decode(&bytes))
}

pub(crate) fn line_not_utf8(bytes: &[u8]) -> Option<usize> {
    let error = str::from_utf8(bytes).err()?;
    Some(line_at(bytes, error.valid_up_to()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mark_is_dropped_and_only_utf8_is_strict() {
        assert_eq!(utf8("\u{feff}\u{feff}a".into()).unwrap(), "a");
        for (bytes, text, line) in [
            (&b"\xff\xfea\0"[..], "a", "line 1 "),
            (b"a\n\xe9", "a\n\u{fffd}", "line 2 "),
        ] {
            assert_eq!(decode(bytes), text);
            let error = utf8(bytes.into()).unwrap_err();
            assert!(error.to_string().starts_with(line));
        }
    }
}
