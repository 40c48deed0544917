//! Who is calling: by a MUNGE credential, a bearer token or a web session.

use std::collections::HashMap;
use std::sync::Arc;

use api::munge::{Decoded, Munge, MungeError};
use api::signature;
use axum::http::{HeaderMap, header};
use host::config::Config;
use host::secret::{self, SecretError};
use host::system::uid_of;
use libpower::text::quote;
use sha2::{Digest, Sha256};
use slurm::trust::Trusted;

use crate::engine::Fault;
use crate::http::{Caller, blocking};
use crate::listener::Peer;
use crate::{Server, web};

#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error("{0}, or give the server tokens in server.tokens")]
    Munge(#[from] MungeError),
    #[error("server.tokens: {0}")]
    Token(#[from] SecretError),
    #[error("server.tokens: there is no user {}; name an account of this machine", quote(.0))]
    NoSuchUser(String),
    #[error("server.tokens: {} holds the same token as an earlier file; give each its own", .0.display())]
    SharedToken(std::path::PathBuf),
}

pub struct Gate {
    /// A site with tokens need not have MUNGE.
    munge: Result<Munge, String>,
    admins: Trusted,
    /// Whom each token acts as, by its digest, so that the time of a look-up tells nothing of a token.
    tokens: HashMap<[u8; 32], Option<u32>>,
}

/// How a caller was recognized.
pub enum Proof {
    /// With the digest of the message that the credential was made for.
    Munge(Vec<u8>),
    Token,
    Session,
}

impl Gate {
    pub fn new(config: &Config) -> Result<Gate, AccessError> {
        let mut tokens = HashMap::new();
        for token in &config.server.tokens {
            let user = token
                .user
                .as_ref()
                .map(|user| uid_of(user).ok_or_else(|| AccessError::NoSuchUser(user.clone())));
            let digest = Sha256::digest(secret::read_token(&token.file)?);
            if tokens.insert(digest.into(), user.transpose()?).is_some() {
                return Err(AccessError::SharedToken(token.file.clone()));
            }
        }
        let munge = match Munge::load(config.munge.socket.as_deref()) {
            Err(error) if tokens.is_empty() => return Err(error.into()),
            munge => munge.map_err(|error| error.to_string()),
        };
        let admins = Trusted::admins(config);
        admins.look_up_now();
        Ok(Gate {
            munge,
            admins,
            tokens,
        })
    }

    pub fn encode(&self, digest: &[u8; 32]) -> Result<String, String> {
        let munge = self.munge.as_ref()?;
        munge.encode(digest).map_err(|error| error.to_string())
    }

    fn decode(&self, credential: &str) -> Result<Decoded, String> {
        let munge = self.munge.as_ref()?;
        munge.decode(credential).map_err(|error| error.to_string())
    }

    /// Whom the request's bearer token acts as. Nothing, if it has none.
    fn bearer(&self, headers: &HeaderMap) -> Option<Result<Option<u32>, Fault>> {
        let (scheme, token) = headers
            .get(header::AUTHORIZATION)?
            .to_str()
            .ok()?
            .split_once(' ')?;
        let digest: [u8; 32] = Sha256::digest(token.trim()).into();
        let unknown = || {
            Fault::Unauthenticated("the bearer token is none of those in server.tokens".to_owned())
        };
        scheme
            .eq_ignore_ascii_case("bearer")
            .then(|| self.tokens.get(&digest).copied().ok_or_else(unknown))
    }
}

pub fn credential(headers: &HeaderMap) -> Option<String> {
    Some(headers.get(signature::HEADER)?.to_str().ok()?.to_owned())
}

pub async fn identify(server: &Arc<Server>, headers: &HeaderMap) -> Result<(Caller, Proof), Fault> {
    let (uid, proof) = if let Some(credential) = credential(headers) {
        let server = Arc::clone(server);
        let decoded = blocking(move || server.gate.decode(&credential))
            .await
            .map_err(Fault::Unauthenticated)?;
        (decoded.uid, Proof::Munge(decoded.payload))
    } else if let Some(user) = server.gate.bearer(headers) {
        let only_metrics = || {
            Fault::Forbidden("permission denied: this token has no user in server.tokens, so it reads only /metrics".to_owned())
        };
        (user?.ok_or_else(only_metrics)?, Proof::Token)
    } else if let Some(uid) = web::session_user(server, headers) {
        (uid?, Proof::Session)
    } else {
        return Err(Fault::Unauthenticated(format!(
            "the request has no MUNGE credential in its {} header, no bearer token, and no session from `gpupower web`",
            signature::HEADER
        )));
    };
    let is_admin = server.gate.admins.includes(uid);
    let by_session = matches!(proof, Proof::Session);
    Ok((
        Caller {
            uid,
            is_admin,
            by_session,
        },
        proof,
    ))
}

/// Metrics name every user's jobs, so an ordinary user's token does not read them.
pub fn may_read_metrics(server: &Server, peer: Peer, headers: &HeaderMap) -> Result<(), Fault> {
    if peer.is_loopback() {
        return Ok(());
    }
    let missing = || {
        Fault::Unauthenticated(
            "from another machine, /metrics needs one of the bearer tokens in server.tokens"
                .to_owned(),
        )
    };
    match server.gate.bearer(headers).ok_or_else(missing)?? {
        Some(uid) if !server.gate.admins.includes(uid) => Err(Fault::Forbidden(
            "permission denied: /metrics needs a token with no user, or an admin's".to_owned(),
        )),
        _ => Ok(()),
    }
}
