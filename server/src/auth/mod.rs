//! Who is calling: by a MUNGE credential, a bearer token or a web session.

pub mod browser;
mod rates;
pub mod tickets;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;

use api::munge::{Munge, MungeError};
use api::signature;
use axum::http::{HeaderMap, HeaderValue, header};
use host::config::Config;
use host::secret::{self, SecretError};
use host::system::uid_of;
use libpower::text::quote;
use sha2::{Digest, Sha256};
use slurm::trust::Trusted;

use crate::blocking::blocking;
use crate::error::ApiError;
use rates::RateLimiter;
use tickets::Tickets;

#[derive(Debug, thiserror::Error)]
pub enum AuthSetupError {
    #[error("{0}, or give the server tokens in server.tokens")]
    Munge(#[from] MungeError),
    #[error("server.tokens: {0}")]
    Token(#[from] SecretError),
    #[error("server.tokens: there is no user {}; name an account of this machine", quote(.0))]
    NoSuchUser(String),
    #[error("server.tokens: {} holds the same token as an earlier file; give each its own", .0.display())]
    SharedToken(std::path::PathBuf),
}

/// Who made a request.
#[derive(Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    pub is_admin: bool,
    pub by_session: bool,
}

impl Caller {
    /// The only user whose jobs the caller may see and change. An admin has no such bound.
    pub fn visible_uid(self) -> Option<u32> {
        if self.is_admin { None } else { Some(self.uid) }
    }
}

/// How a caller was recognized.
pub enum AuthMethod {
    /// With the digest of the message that the credential was made for.
    Munge(Vec<u8>),
    Token,
    Session,
}

pub struct Authenticator {
    /// A site with tokens need not have MUNGE.
    munge: Result<Munge, String>,
    admins: Trusted,
    /// The user of each token. The key is its digest, so that a look-up's time reveals no token.
    tokens: HashMap<[u8; 32], Option<u32>>,
    pub login_links: Tickets,
    pub sessions: Tickets,
    pub rates: RateLimiter,
}

impl Authenticator {
    pub fn new(config: &Config) -> Result<Authenticator, AuthSetupError> {
        let mut tokens = HashMap::new();
        for token in &config.server.tokens {
            let digest = Sha256::digest(secret::read_token(&token.file)?);
            let uid = match &token.user {
                Some(user) => {
                    Some(uid_of(user).ok_or_else(|| AuthSetupError::NoSuchUser(user.clone()))?)
                }
                None => None,
            };
            if tokens.insert(digest.into(), uid).is_some() {
                return Err(AuthSetupError::SharedToken(token.file.clone()));
            }
        }
        let munge = match Munge::load(config.munge.socket.as_deref()) {
            Err(error) if tokens.is_empty() => return Err(error.into()),
            munge => munge.map_err(|error| error.to_string()),
        };
        let admins = Trusted::admins(config);
        admins.look_up_now();
        Ok(Authenticator {
            munge,
            admins,
            tokens,
            login_links: Tickets::default(),
            sessions: Tickets::default(),
            rates: RateLimiter::default(),
        })
    }

    /// Makes a reply's MUNGE credential. It blocks on munged.
    pub fn sign(&self, digest: &[u8; 32]) -> Result<HeaderValue, String> {
        let munge = self.munge.as_ref()?;
        let credential = munge.encode(digest).map_err(|error| error.to_string())?;
        HeaderValue::try_from(credential).map_err(|error| error.to_string())
    }

    pub async fn identify(
        &'static self,
        headers: &HeaderMap,
    ) -> Result<(Caller, AuthMethod), ApiError> {
        let (uid, method) = if let Some(credential) = munge_credential(headers) {
            let decoded = blocking(move || {
                let munge = self.munge.as_ref()?;
                munge.decode(&credential).map_err(|error| error.to_string())
            });
            let decoded = decoded.await.map_err(ApiError::Unauthenticated)?;
            (decoded.uid, AuthMethod::Munge(decoded.payload))
        } else if let Some(token) = bearer_token(headers) {
            let Some(uid) = self.token_user(token)? else {
                let why = "this token has no user in server.tokens, so it reads only /metrics";
                return Err(ApiError::denied(why));
            };
            (uid, AuthMethod::Token)
        } else if browser::claims_session(headers) {
            (self.session_user(headers)?, AuthMethod::Session)
        } else {
            return Err(ApiError::Unauthenticated(format!(
                "the request has no MUNGE credential in its {} header, no bearer token, and no \
                 session from `gpupower web`",
                signature::HEADER
            )));
        };
        let caller = Caller {
            uid,
            is_admin: self.admins.includes(uid),
            by_session: matches!(method, AuthMethod::Session),
        };
        Ok((caller, method))
    }

    /// Metrics name every user's jobs, so an ordinary user's token does not read them.
    pub fn may_read_metrics(&self, peer: SocketAddr, headers: &HeaderMap) -> Result<(), ApiError> {
        if peer.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        let Some(token) = bearer_token(headers) else {
            let why =
                "from another machine, /metrics needs one of the bearer tokens in server.tokens";
            return Err(ApiError::Unauthenticated(why.to_owned()));
        };
        match self.token_user(token)? {
            Some(uid) if !self.admins.includes(uid) => Err(ApiError::denied(
                "/metrics needs a token with no user, or an admin's",
            )),
            _ => Ok(()),
        }
    }

    fn token_user(&self, token: &str) -> Result<Option<u32>, ApiError> {
        let digest: [u8; 32] = Sha256::digest(token).into();
        let user = self.tokens.get(&digest).copied();
        let why = "the bearer token is none of those in server.tokens";
        user.ok_or_else(|| ApiError::Unauthenticated(why.to_owned()))
    }

    fn session_user(&self, headers: &HeaderMap) -> Result<u32, ApiError> {
        browser::refuse_cross_site(headers)?;
        let secret = browser::session_secret(headers);
        let user = secret.and_then(|secret| self.sessions.user(&secret, Instant::now()));
        let why = "the session has ended; `gpupower web` prints a new link";
        user.ok_or_else(|| ApiError::Unauthenticated(why.to_owned()))
    }
}

pub fn munge_credential(headers: &HeaderMap) -> Option<String> {
    Some(headers.get(signature::HEADER)?.to_str().ok()?.to_owned())
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let value = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    match value.split_once(' ')? {
        (scheme, token) if scheme.eq_ignore_ascii_case("bearer") => Some(token.trim()),
        _ => None,
    }
}
