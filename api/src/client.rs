//! The blocking client of the hooks, the agent and the CLI.

use std::time::Duration;

use host::config::Config;
use host::trust::Trusted;

use crate::calls::{Call, ErrorReply};
use crate::munge::{Munge, MungeError};
use crate::signature;

const LARGEST_REPLY: u64 = 512 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Munge(#[from] MungeError),
    #[error(
        "cannot reach gpupowerd at {url}: {source}; check that it runs, and server.url in \
         gpupower.toml"
    )]
    Unreachable { url: String, source: ureq::Error },
    #[error("the reply from {url} is not gpupowerd's: {why}")]
    Untrusted { url: String, why: String },
    #[error("cannot understand gpupowerd: {0}; check that both sides run compatible releases")]
    Garbled(#[from] serde_json::Error),
    /// The server's own words.
    #[error("{0}")]
    Refused(String),
}

pub struct Client {
    url: String,
    agent: ureq::Agent,
    munge: Munge,
    servers: Trusted,
}

impl Client {
    /// `None` where the config names no server.
    pub fn of(config: &Config) -> Option<Result<Client, ClientError>> {
        let url = config.server.url.clone()?;
        let options = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .max_redirects(0);
        let agent = options
            .input_buffer_size(16 << 10)
            .output_buffer_size(16 << 10)
            .build()
            .new_agent();
        let munge = Munge::load(config.munge.socket.as_deref()).map_err(ClientError::from);
        Some(munge.map(|munge| Client {
            url,
            agent,
            munge,
            servers: Trusted::servers(config),
        }))
    }

    pub fn call<C: Call>(&self, call: &C, timeout: Duration) -> Result<C::Reply, ClientError> {
        let body = serde_json::to_vec(call)?;
        let credential = self.munge.encode(&signature::of_request(C::PATH, &body))?;
        let unreachable = |source| ClientError::Unreachable {
            url: self.url.clone(),
            source,
        };
        let request = self
            .agent
            .post(format!("{}{}", self.url, C::PATH))
            .config()
            .timeout_global(Some(timeout))
            .build();
        let request = request
            .header(signature::HEADER, &credential)
            .content_type("application/json");
        let mut response = request.send(&body[..]).map_err(unreachable)?;
        let body = response
            .body_mut()
            .with_config()
            .limit(LARGEST_REPLY)
            .read_to_vec()
            .map_err(unreachable)?;

        let status = response.status().as_u16();
        let complaint = || serde_json::from_slice::<ErrorReply>(&body).map(|reply| reply.error);
        let untrusted = |why: String| ClientError::Untrusted {
            url: self.url.clone(),
            why,
        };
        let Some(signed) = response
            .headers()
            .get(signature::HEADER)
            .and_then(|value| value.to_str().ok())
        else {
            let says = complaint()
                .map(|text| format!(", and says {text:?}"))
                .unwrap_or_default();
            return Err(untrusted(format!(
                "it has status {status} and no MUNGE credential{says}"
            )));
        };
        let signed = self
            .munge
            .decode(signed)
            .map_err(|error| untrusted(error.to_string()))?;
        if signed.payload != signature::of_reply(&credential, status, &body) {
            return Err(untrusted(
                "its credential was made for another message".into(),
            ));
        }
        if !self.servers.includes(signed.uid) {
            return Err(untrusted(format!(
                "uid {} signed it; if gpupowerd runs as that user, set server.user in \
                 gpupower.toml",
                signed.uid
            )));
        }
        if status == 200 {
            Ok(serde_json::from_slice(&body)?)
        } else {
            Err(ClientError::Refused(complaint()?))
        }
    }
}
