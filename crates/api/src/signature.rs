//! Binds a MUNGE credential to one message, by carrying the message's digest as its payload.

use sha2::{Digest, Sha256};

/// Carries the credential, in requests and in replies.
pub const HEADER: &str = "gpupower-credential";

fn digest(parts: &[&[u8]]) -> [u8; 32] {
    let mut hash = Sha256::new();
    for part in parts {
        hash.update((part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    hash.finalize().into()
}

pub fn of_request(path: &str, body: &[u8]) -> [u8; 32] {
    digest(&[b"gpupower request", path.as_bytes(), body])
}

/// The request's credential is unique, so no reply can be passed off as the answer to another request.
pub fn of_reply(request_credential: &str, status: u16, body: &[u8]) -> [u8; 32] {
    let (request, status) = (request_credential.as_bytes(), status.to_be_bytes());
    digest(&[b"gpupower reply", request, &status, body])
}
