//! The HTTP gateway: `POST /nvidia.dcpower.v1.<Service>/<Method>` with protobuf's JSON.

use std::path::Path;
use std::time::Instant;

use api::http;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{DpsCall, GroupStep, Transport, time_left};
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
    let (group, step) = match *call {
        DpsCall::List { only_active } => {
            return ("ResourceGroupList", json!({"listActiveOnly": only_active}));
        }
        DpsCall::OnGroup(group, step) => (group, step),
    };
    match step {
        GroupStep::Create(job, settings) => (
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
        GroupStep::Add { nodes, strict } => (
            "ResourceGroupAddResources",
            json!({"groupName": group, "resourceNames": nodes, "strict": strict, "allowReprovision": true}),
        ),
        GroupStep::Remove { nodes } => (
            "ResourceGroupRemoveResources",
            json!({"groupName": group, "resourceNames": nodes}),
        ),
        // Without `async`, the call is synchronous.
        GroupStep::Activate { strict } => (
            "ActivateResourceGroup",
            json!({"groupName": group, "strict": strict, "allowReprovision": true}),
        ),
        GroupStep::Delete => ("ResourceGroupDelete", json!({"groupName": group})),
    }
}

impl Gateway {
    pub fn new(
        url: &str,
        ca: Option<&Path>,
        credentials: Option<Credentials>,
        folder: StateFolder,
    ) -> Result<Gateway, DpsError> {
        Ok(Gateway {
            url: url.to_owned(),
            agent: http::agent(url, ca)?,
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
        let url = format!("{}/nvidia.dcpower.v1.{method}", self.url);
        let mut request = http::post_json(&self.agent, &url, time_left(deadline, purpose)?);
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let answer = http::send(request, body.to_string().as_bytes(), LARGEST_REPLY);
        let answer = answer.map_err(|source| match source {
            ureq::Error::Timeout(_) => DpsError::Timeout(purpose),
            source => DpsError::Unreachable {
                url: self.url.clone(),
                source,
            },
        })?;
        let status = answer.status().as_u16();
        let text = String::from_utf8_lossy(answer.body());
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
            let renewed = self.ask_for_tokens("AuthService/RefreshToken", body, deadline);
            if let Ok((access, refresh)) = renewed {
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
