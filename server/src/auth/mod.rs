//! Who is calling: by a MUNGE credential, a bearer token or a web session.

pub mod browser;
mod cluster;
pub mod pass;
mod rates;
pub mod tickets;
pub mod turns;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use api::munge::{Decoded, Munge, MungeError, Sender};
use api::signature;
use axum::http::{HeaderMap, HeaderValue, header};
use host::config::Config;
use host::secret::{self, SecretError};
use host::system::uid_of;
use libpower::protocol::status::NodeTrouble;
use libpower::text::quote;
use sha2::{Digest, Sha256};
use slurm::trust::Trusted;
use tokio::sync::Semaphore;

use crate::blocking::{blocking_limited, lock};
use crate::error::ApiError;
use cluster::Cluster;
use rates::RateLimiter;
use tickets::Tickets;
use turns::Turns;

/// munged has two threads by default. If it hangs, no more than these of the server's wait for it.
static MUNGE_CALLS: Semaphore = Semaphore::const_new(6);
/// Long enough for the replies to every agent of a large site at once.
const MUNGE_TIME_LIMIT: Duration = Duration::from_secs(8);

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
    /// False for a session whose secret has crossed a network unencrypted.
    pub may_change: bool,
}

impl Caller {
    /// The only user whose jobs the caller may see and change. An admin has no such bound.
    pub fn visible_uid(self) -> Option<u32> {
        if self.is_admin { None } else { Some(self.uid) }
    }
}

/// How a caller was recognized.
pub enum AuthMethod {
    /// With the credential, whose payload is the digest of the message that it was made for.
    Munge(String, Decoded),
    Token,
    Session,
}

/// The user of each token. The key is its digest, so that a look-up's time reveals no token.
pub struct Tokens(HashMap<[u8; 32], Option<u32>>);

impl Tokens {
    pub fn read(config: &Config) -> Result<Tokens, AuthSetupError> {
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
        Ok(Tokens(tokens))
    }
}

pub struct Authenticator {
    /// A site with tokens need not have MUNGE.
    munge: Result<Munge, String>,
    pub admins: Trusted,
    pub cluster: Cluster,
    tokens: Mutex<Tokens>,
    pub login_links: Tickets,
    pub sessions: Tickets,
    pub rates: RateLimiter,
    pub turns: Turns,
}

impl Authenticator {
    pub fn new(config: &Config) -> Result<Authenticator, AuthSetupError> {
        let tokens = Tokens::read(config)?;
        let munge = match Munge::load(config.munge.socket.as_deref()) {
            Err(error) if tokens.0.is_empty() => return Err(error.into()),
            munge => munge.map_err(|error| error.to_string()),
        };
        let admins = Trusted::admins(config);
        admins.look_up();
        Ok(Authenticator {
            munge,
            admins,
            cluster: Cluster::default(),
            tokens: Mutex::new(tokens),
            login_links: Tickets::default(),
            sessions: Tickets::default(),
            rates: RateLimiter::default(),
            turns: Turns::default(),
        })
    }

    /// The caller's uid, if Slurm hides other users' jobs from them.
    pub fn confined_uid(&self, caller: Caller) -> Option<u32> {
        if self.cluster.has_private_jobs() {
            caller.visible_uid()
        } else {
            None
        }
    }

    /// The server's own faults that the ledger does not know of.
    pub fn faults(&self) -> Vec<NodeTrouble> {
        let messages = self
            .cluster
            .blindness()
            .into_iter()
            .chain(self.admins.troubles());
        let faults = messages.map(|message| NodeTrouble {
            nodes: "gpupowerd".to_owned(),
            message,
        });
        faults.collect()
    }

    async fn ask_munged<T: Send + 'static>(
        &'static self,
        call: impl FnOnce(&Munge) -> Result<T, MungeError> + Send + 'static,
    ) -> Result<T, String> {
        let munge = self.munge.as_ref()?;
        let answer = blocking_limited(&MUNGE_CALLS, move || call(munge));
        match tokio::time::timeout(MUNGE_TIME_LIMIT, answer).await {
            Ok(answer) => answer.map_err(|error| error.to_string()),
            Err(_) => Err(MungeError::hung(MUNGE_TIME_LIMIT).to_string()),
        }
    }

    /// Makes the MUNGE credential of a reply to this sender.
    pub async fn sign(&'static self, digest: [u8; 32], to: Sender) -> Result<HeaderValue, String> {
        let credential = self.ask_munged(move |munge| munge.encode_reply(&digest, to));
        HeaderValue::try_from(credential.await?).map_err(|error| error.to_string())
    }

    pub async fn identify(
        &'static self,
        headers: &HeaderMap,
    ) -> Result<(Caller, AuthMethod), ApiError> {
        let (uid, method) = if let Some(credential) = munge_credential(headers) {
            let text = credential.clone();
            let decoded = self.ask_munged(move |munge| munge.decode(&text));
            let decoded = decoded.await.map_err(ApiError::Unauthenticated)?;
            (decoded.sender.uid, AuthMethod::Munge(credential, decoded))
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
            may_change: true,
        };
        Ok((caller, method))
    }

    /// Anyone on the server's machine reads the metrics, and anyone who passes [`Self::may_read_all_metrics`].
    pub fn may_read_metrics(&self, peer: SocketAddr, headers: &HeaderMap) -> Result<(), ApiError> {
        if peer.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        self.may_read_all_metrics(headers)
    }

    /// Metrics name every user's jobs, so an ordinary user's token does not read them.
    pub fn may_read_all_metrics(&self, headers: &HeaderMap) -> Result<(), ApiError> {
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

    pub fn replace_tokens(&self, tokens: Tokens) {
        *lock(&self.tokens) = tokens;
    }

    fn token_user(&self, token: &str) -> Result<Option<u32>, ApiError> {
        let digest: [u8; 32] = Sha256::digest(token).into();
        let user = lock(&self.tokens).0.get(&digest).copied();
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
