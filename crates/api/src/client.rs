//! The blocking client of the hooks, the agent and the CLI.

use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use host::config::Config;
use host::secret::{self, SecretError};
use slurm::commands::Slurm;
use slurm::environment;
use slurm::trust::Trusted;
use ureq::http::Response;

use crate::calls::{Access, Call, ErrorReply};
use crate::channel::ChannelError;
use crate::hook_time::HookTime;
use crate::http::{self, TlsError};
use crate::leader::{self, NoLeader};
use crate::munge::{Munge, MungeError};
use crate::signature;

const LARGEST_REPLY: u64 = 512 << 20;
/// The longest wait for munged, however long the call may take.
const MUNGE_TIME_LIMIT: Duration = Duration::from_secs(5);
/// Hooks and agents name their Slurm cluster in this header.
pub const CLUSTER_HEADER: &str = "gpupower-cluster";
/// The status with which the server refuses another cluster's.
const MISDIRECTED: u16 = 421;
/// No position in the list of servers.
const UNKNOWN: usize = usize::MAX;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Munge(#[from] MungeError),
    #[error("server.token_file: {0}")]
    Token(#[from] SecretError),
    #[error("server.tls_ca: {0}")]
    Tls(#[from] TlsError),
    #[error(
        "a token would travel to {0} in the clear, and nothing would vouch for the replies; give \
         gpupowerd a certificate, and start server.url with https"
    )]
    TokenInClear(String),
    #[error(
        "cannot reach gpupowerd at {url}: {source}; check that it runs, and server.url in \
         gpupower.toml"
    )]
    Unreachable { url: String, source: ureq::Error },
    #[error(transparent)]
    NoLeader(#[from] NoLeader),
    #[error(transparent)]
    Channel(#[from] ChannelError),
    #[error("the reply from {url} is not gpupowerd's: {why}")]
    Untrusted { url: String, why: String },
    #[error("cannot understand gpupowerd: {0}; check that both sides run compatible releases")]
    Garbled(#[from] serde_json::Error),
    /// The server's own words.
    #[error("{0}")]
    Refused(String),
    /// The server's own words. It serves another cluster, so trying again does not help.
    #[error("{0}")]
    OtherCluster(String),
}

impl ClientError {
    fn is_outage(&self) -> bool {
        matches!(
            self,
            ClientError::Unreachable { .. }
                | ClientError::NoLeader(_)
                | ClientError::Untrusted { .. }
        )
    }

    /// Whether the server may have carried out the request all the same.
    pub fn leaves_doubt(&self) -> bool {
        match self {
            ClientError::Unreachable { source, .. } => match source {
                ureq::Error::Io(error) => matches!(
                    error.kind(),
                    ErrorKind::UnexpectedEof
                        | ErrorKind::ConnectionReset
                        | ErrorKind::ConnectionAborted
                        | ErrorKind::BrokenPipe
                        | ErrorKind::TimedOut
                ),
                ureq::Error::Timeout(_) | ureq::Error::Protocol(_) => true,
                _ => false,
            },
            ClientError::Untrusted { .. } | ClientError::Garbled(_) => true,
            _ => false,
        }
    }
}

enum Identity {
    /// With the accounts whose signature makes a reply gpupowerd's.
    Munge(Munge, Box<Trusted>),
    /// The server's certificate vouches for the replies.
    Token(String),
}

pub struct Client {
    urls: Vec<String>,
    /// The position of the server that led when it was last heard.
    leader: AtomicUsize,
    agent: ureq::Agent,
    tls_ca: Option<PathBuf>,
    identity: Identity,
    slurm: Slurm,
    cluster: OnceLock<String>,
}

impl Client {
    /// `None` where the config names no server.
    pub fn of(config: &Config) -> Option<Result<Client, ClientError>> {
        if config.server.url.is_empty() {
            return None;
        }
        Some(Client::new(config))
    }

    fn new(config: &Config) -> Result<Client, ClientError> {
        let urls = config.server.url.clone();
        let (with_tls, plain): (Vec<_>, Vec<_>) =
            urls.iter().partition(|url| url.starts_with("https:"));
        let agent = http::agent(
            with_tls.first().unwrap_or(&&urls[0]),
            config.server.tls_ca.as_deref(),
        )?;
        let identity = match (&config.server.token_file, plain.first()) {
            // On loopback too, where any user could listen while the server is down.
            (Some(_), Some(url)) => return Err(ClientError::TokenInClear(url.to_string())),
            (Some(file), None) => Identity::Token(secret::read_token(file)?),
            (None, _) => Identity::Munge(
                Munge::load(config.munge.socket.as_deref())?,
                Box::new(Trusted::servers(config)),
            ),
        };
        Ok(Client {
            urls,
            leader: AtomicUsize::new(UNKNOWN),
            agent,
            tls_ca: config.server.tls_ca.clone(),
            identity,
            slurm: Slurm::new(&config.slurm, Duration::ZERO),
            cluster: OnceLock::new(),
        })
    }

    /// The server to call. Among several, it is the last known leader, or else the one that says that it leads.
    pub fn leader(&self, timeout: Duration) -> Result<&str, NoLeader> {
        if let [only] = &self.urls[..] {
            return Ok(only);
        }
        if let Some(known) = self.urls.get(self.leader.load(Ordering::Relaxed)) {
            return Ok(known);
        }
        let found = leader::find(&self.agent, &self.urls, timeout)?;
        self.leader.store(found, Ordering::Relaxed);
        Ok(&self.urls[found])
    }

    /// Has the next call look for the leader again.
    pub fn forget_leader(&self) {
        self.leader.store(UNKNOWN, Ordering::Relaxed);
    }

    /// Slurm tells a hook. An agent reads slurm.conf, which may come later than it does.
    pub(crate) fn cluster(&self) -> Option<&str> {
        if let Some(name) = self.cluster.get() {
            return Some(name);
        }
        let name = environment::cluster().or_else(|| self.slurm.cluster_name())?;
        Some(self.cluster.get_or_init(|| name))
    }

    pub fn call<C: Call>(&self, call: &C, timeout: Duration) -> Result<C::Reply, ClientError> {
        self.call_timed(call, timeout, &[])
    }

    /// Also tells the server's metrics how long these hooks have taken.
    pub fn call_timed<C: Call>(
        &self,
        call: &C,
        timeout: Duration,
        times: &[HookTime],
    ) -> Result<C::Reply, ClientError> {
        let deadline = Instant::now() + timeout;
        let mut may_be_outdated = self.leader.load(Ordering::Relaxed) != UNKNOWN;
        loop {
            let url = self.leader(deadline.saturating_duration_since(Instant::now()))?;
            let time_left = deadline.saturating_duration_since(Instant::now());
            match self.call_at(url, call, time_left, times) {
                Err(error) if error.is_outage() => {
                    self.forget_leader();
                    // A change that may have arrived is never sent twice.
                    if !std::mem::take(&mut may_be_outdated) || error.leaves_doubt() {
                        return Err(error);
                    }
                }
                answer => return answer,
            }
        }
    }

    fn call_at<C: Call>(
        &self,
        url: &str,
        call: &C,
        timeout: Duration,
        times: &[HookTime],
    ) -> Result<C::Reply, ClientError> {
        let began = Instant::now();
        let munge_limit = timeout.min(MUNGE_TIME_LIMIT);
        let body = serde_json::to_vec(call)?;
        let (header, credential) = self.credential(C::PATH, &body, munge_limit)?;
        let address = format!("{url}{}", C::PATH);
        let time_left = timeout.saturating_sub(began.elapsed());
        let mut request =
            http::post_json(&self.agent, &address, time_left).header(header, &credential);
        if C::ACCESS == Access::Daemon
            && let Some(cluster) = self.cluster()
        {
            request = request.header(CLUSTER_HEADER, cluster);
        }
        for time in times {
            request = request.header(HookTime::HEADER, time.to_string());
        }
        let reply = http::send(request, &body, LARGEST_REPLY).map_err(|source| {
            let url = url.to_owned();
            ClientError::Unreachable { url, source }
        })?;
        self.check_reply(url, &credential, &reply, munge_limit)?;
        if reply.status() != 200 {
            return Err(refusal(&reply));
        }
        Ok(serde_json::from_slice(reply.body())?)
    }

    /// The header that vouches for a request, and its value.
    pub(crate) fn credential(
        &self,
        path: &str,
        body: &[u8],
        munge_limit: Duration,
    ) -> Result<(&'static str, String), ClientError> {
        Ok(match &self.identity {
            Identity::Munge(munge, _) => {
                let digest = signature::of_request(path, body);
                let credential = munge.within(munge_limit, move |munge| munge.encode(&digest))?;
                (signature::HEADER, credential)
            }
            Identity::Token(token) => ("authorization", format!("Bearer {token}")),
        })
    }

    pub(crate) fn tls_for(&self, url: &str) -> Result<Option<Arc<rustls::ClientConfig>>, TlsError> {
        if !url.starts_with("https:") {
            return Ok(None);
        }
        Ok(Some(Arc::new(http::rustls_config(self.tls_ca.as_deref())?)))
    }

    /// Fails unless this is the leading server's reply.
    pub(crate) fn check_reply(
        &self,
        url: &str,
        credential: &str,
        reply: &Response<Vec<u8>>,
        munge_limit: Duration,
    ) -> Result<(), ClientError> {
        if leader::is_standby(reply) {
            return Err(NoLeader::standby_at(url).into());
        }
        self.verify(credential, reply, munge_limit).map_err(|why| {
            let url = url.to_owned();
            ClientError::Untrusted { url, why }
        })
    }

    /// Anyone may listen at the server's address. This says why a reply is not the server's
    /// answer to the request that had this credential.
    fn verify(
        &self,
        request_credential: &str,
        reply: &Response<Vec<u8>>,
        munge_limit: Duration,
    ) -> Result<(), String> {
        let Identity::Munge(munge, servers) = &self.identity else {
            return Ok(());
        };
        let (status, body) = (reply.status().as_u16(), reply.body());
        let credential = reply.headers().get(signature::HEADER);
        let Some(signed) = credential.and_then(|value| value.to_str().ok()) else {
            let says =
                error_message(body).map_or(String::new(), |text| format!(", and says {text:?}"));
            return Err(format!(
                "it has status {status} and no MUNGE credential{says}"
            ));
        };
        let signed = signed.to_owned();
        let signed = munge.within(munge_limit, move |munge| munge.decode(&signed));
        let signed = signed.map_err(|error| error.to_string())?;
        if signed.payload != signature::of_reply(request_credential, status, body) {
            return Err("its credential was made for another message".into());
        }
        let uid = signed.sender.uid;
        if !servers.includes(uid) {
            servers.look_up();
        }
        if !servers.includes(uid) {
            return Err(format!(
                "uid {uid} signed it; if gpupowerd runs as that user, set server.user in gpupower.toml"
            ));
        }
        Ok(())
    }
}

/// What a reply with an error's status says.
pub(crate) fn refusal(reply: &Response<Vec<u8>>) -> ClientError {
    match error_message(reply.body()) {
        Ok(why) if reply.status() == MISDIRECTED => ClientError::OtherCluster(why),
        Ok(why) => ClientError::Refused(why),
        Err(error) => error.into(),
    }
}

fn error_message(body: &[u8]) -> serde_json::Result<String> {
    serde_json::from_slice::<ErrorReply>(body).map(|reply| reply.error)
}
