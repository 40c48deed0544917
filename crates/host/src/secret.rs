//! Files that hold a password or a token.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::input;

const LARGEST: u64 = 64 << 10;
const GROUP_AND_OTHERS: u32 = 0o077;

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("cannot read {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("{file} is open to others than its owner; run `chmod 600 {file}`", file = .0.display())]
    Exposed(PathBuf),
    #[error("{} holds no token; write one word of 32 or more letters and digits, as `openssl rand \
             -hex 32` prints", .0.display())]
    NoToken(PathBuf),
}

/// The text of a file that only its owner may use, without a byte-order mark or space around it.
pub fn read(path: &Path) -> Result<String, SecretError> {
    let unreadable = |source| SecretError::Unreadable {
        path: path.to_owned(),
        source,
    };
    let file = File::open(path).map_err(unreadable)?;
    if file.metadata().map_err(unreadable)?.permissions().mode() & GROUP_AND_OTHERS != 0 {
        return Err(SecretError::Exposed(path.to_owned()));
    }
    let mut bytes = Vec::new();
    let read = file.take(LARGEST).read_to_end(&mut bytes);
    let text = read.and_then(|_| input::utf8(bytes)).map_err(unreadable)?;
    Ok(text.trim().to_owned())
}

/// A bearer token that is too long to guess.
pub fn read_token(path: &Path) -> Result<String, SecretError> {
    let token = read(path)?;
    if token.len() < 32 || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(SecretError::NoToken(path.to_owned()));
    }
    Ok(token)
}
