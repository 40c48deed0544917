//! The HTTP gateway: `POST /nvidia.dcpower.v1.<Service>/<Method>` with protobuf's JSON.

use std::path::Path;
use std::time::Instant;

use api::tls;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{DpsCall, Transport, time_left};
use crate::reply::{self, DpsRefusal, TokenPair};
use crate::{Credentials, DpsError, LockSubject, StateFolder};

const LARGEST_REPLY: u64 = 64 << 20;
const LOG_IN: &str = "log in";

/// Kept between hooks, with the address and account that they are good for.
#[derive(Serialize, Deserialize)]
struct Tokens {
    url: String,
    username: String,
    access: String,
    refresh: Option<String>,
}

pub struct Gateway {
    url: String,
    agent: ureq::Agent,
    credentials: Option<Credentials>,
    folder: StateFolder,
    tokens: Option<Tokens>,
    /// The file as last seen, so that only another hook's tokens count as new.
    last_stored: Option<Vec<u8>>,
}

/// An omitted boolean is false on the wire but true in dpsctl, so each is always sent.
fn request(call: &DpsCall) -> (&'static str, Value) {
    match call {
        DpsCall::Create {
            group,
            job,
            settings,
        } => (
            "ResourceGroupCreate",
            json!({
                "groupName": group,
                "externalId": job,
                "policyBundle": settings.bundle,
                "priority": settings.priority,
                "workloadProfileIds": settings.workload_profile_ids,
                "prsEnabled": true,
                "dpmEnable": true,
                "sharedGpuEnable": true,
            }),
        ),
        DpsCall::Add {
            group,
            nodes,
            strict,
        } => (
            "ResourceGroupAddResources",
            json!({"groupName": group, "resourceNames": nodes, "strict": strict, "allowReprovision": true}),
        ),
        DpsCall::Remove { group, nodes } => (
            "ResourceGroupRemoveResources",
            json!({"groupName": group, "resourceNames": nodes}),
        ),
        // Without `async`, the call is synchronous.
        DpsCall::Activate { group, strict } => (
            "ActivateResourceGroup",
            json!({"groupName": group, "strict": strict, "allowReprovision": true}),
        ),
        DpsCall::Delete { group } => ("ResourceGroupDelete", json!({"groupName": group})),
        DpsCall::List { only_active } => {
            ("ResourceGroupList", json!({"listActiveOnly": only_active}))
        }
    }
}

impl Gateway {
    pub fn new(
        url: &str,
        ca: Option<&Path>,
        credentials: Option<Credentials>,
        folder: StateFolder,
    ) -> Result<Gateway, DpsError> {
        // A redirect or a proxy would take the password elsewhere.
        let mut options = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .max_redirects(0);
        if url.starts_with("https:") {
            options = options.tls_config(tls::config(ca)?);
        }
        Ok(Gateway {
            url: url.to_owned(),
            agent: options.build().new_agent(),
            credentials,
            folder,
            tokens: None,
            last_stored: None,
        })
    }

    fn post(
        &self,
        method: &str,
        body: &Value,
        token: Option<&str>,
        purpose: &'static str,
        deadline: Instant,
    ) -> Result<Value, DpsError> {
        let mut request = self
            .agent
            .post(format!("{}/nvidia.dcpower.v1.{method}", self.url))
            .config()
            .timeout_global(Some(time_left(deadline, purpose)?))
            .build()
            .content_type("application/json");
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let answer = request.send(body.to_string()).and_then(|mut response| {
            let reader = response.body_mut().with_config().limit(LARGEST_REPLY);
            Ok((reader.read_to_vec()?, response.status().as_u16()))
        });
        let (bytes, status) = answer.map_err(|source| match source {
            ureq::Error::Timeout(_) => DpsError::Timeout(purpose),
            source => DpsError::Unreachable {
                url: self.url.clone(),
                source,
            },
        })?;
        let text = String::from_utf8_lossy(&bytes);
        let refusal = match (status, reply::parse(&text)) {
            // A login's reply has no status.
            (200..300, Some(reply)) if reply::tokens(&reply).is_some() => return Ok(reply),
            (200..300, Some(reply)) => match reply::check(&reply) {
                Ok(()) => return Ok(reply),
                Err(refusal) => refusal,
            },
            (200..300, None) => DpsRefusal::saying("its reply is not JSON; check dps.url"),
            (401 | 403, _) => DpsRefusal::of_output(&text).with_code(&format!("HTTP {status}")),
            (404, Some(_)) => DpsRefusal::of_output(&text).or_code("NotFound"),
            (409, _) => DpsRefusal::of_output(&text).or_code("AlreadyExists"),
            _ => DpsRefusal::of_output(&text).or_code(&format!("HTTP {status}")),
        };
        Err(DpsError::Refused(purpose, refusal.without(self.secrets())))
    }

    fn secrets(&self) -> impl Iterator<Item = &str> {
        let tokens = self.tokens.iter();
        tokens
            .flat_map(|tokens| [&tokens.access].into_iter().chain(&tokens.refresh))
            .chain(self.credentials.iter().map(|account| &account.password))
            .map(String::as_str)
    }

    /// Takes the tokens that the last hook left, if they are new.
    fn take_stored_tokens(&mut self) -> bool {
        let bytes = self.folder.tokens();
        if bytes == self.last_stored {
            return false;
        }
        self.last_stored = bytes;
        let username = self.credentials.as_ref().map(|account| &account.username);
        if let Some(bytes) = &self.last_stored
            && let Ok(stored) = serde_json::from_slice::<Tokens>(bytes)
            && stored.url == self.url
            && Some(&stored.username) == username
        {
            self.tokens = Some(stored);
            return true;
        }
        false
    }

    fn ask_for_tokens(
        &self,
        method: &str,
        body: Value,
        deadline: Instant,
    ) -> Result<TokenPair, DpsError> {
        let reply = self.post(method, &body, None, LOG_IN, deadline)?;
        reply::tokens(&reply)
            .ok_or_else(|| DpsError::Refused(LOG_IN, DpsRefusal::saying("its reply has no token")))
    }

    /// Uses the refresh token if DPS still takes it, and otherwise the password.
    fn log_in(&self, account: &Credentials, deadline: Instant) -> Result<TokenPair, DpsError> {
        if let Some(token) = self.tokens.as_ref().and_then(|old| old.refresh.clone()) {
            let body = json!({"refreshToken": token});
            if let Ok((access, refresh)) =
                self.ask_for_tokens("AuthService/RefreshToken", body, deadline)
            {
                return Ok((access, refresh.or(Some(token))));
            }
        }
        let Credentials { username, password } = account;
        let body = json!({"passwordCredential": {"username": username, "password": password}});
        match self.ask_for_tokens("AuthService/Token", body, deadline) {
            Err(DpsError::Refused(_, refusal)) if !refusal.is_outage() => {
                Err(DpsError::Login(refusal))
            }
            result => result,
        }
    }

    /// Gets new tokens and stores them. Gives false if another hook has just done so.
    fn renew_tokens(&mut self, deadline: Instant) -> Result<bool, DpsError> {
        // A refresh token may be good for one use only.
        let _lock = self.folder.lock(LockSubject::Login, deadline);
        if self.take_stored_tokens() {
            return Ok(false);
        }
        let Some(account) = &self.credentials else {
            return Ok(true);
        };
        let (access, refresh) = self.log_in(account, deadline)?;
        let tokens = Tokens {
            url: self.url.clone(),
            username: account.username.clone(),
            access,
            refresh,
        };
        // If they cannot be kept, the next hook logs in again.
        let bytes = serde_json::to_vec(&tokens).unwrap_or_default();
        self.folder.keep_tokens(&bytes).ok();
        self.last_stored = self.folder.tokens();
        self.tokens = Some(tokens);
        Ok(true)
    }
}

impl Transport for Gateway {
    fn send(&mut self, call: &DpsCall, deadline: Instant) -> Result<Value, DpsError> {
        let (method, body) = request(call);
        let method = format!("ResourceGroupManagementService/{method}");
        let mut is_renewed = self.credentials.is_none();
        if !is_renewed && self.tokens.is_none() && !self.take_stored_tokens() {
            self.renew_tokens(deadline)?;
        }
        loop {
            let token = self.tokens.as_ref().map(|tokens| &*tokens.access);
            match self.post(&method, &body, token, call.purpose(), deadline) {
                // A token's lifetime is not known, so its end is learnt from DPS.
                Err(DpsError::Refused(_, refusal)) if refusal.needs_login() => {
                    if is_renewed {
                        return Err(DpsError::Login(refusal));
                    }
                    is_renewed = self.renew_tokens(deadline)?;
                }
                result => return result,
            }
        }
    }
}
