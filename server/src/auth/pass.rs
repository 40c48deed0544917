//! Whether a caller may speak as a hook or an agent.

use api::client::CLUSTER_HEADER;
use axum::http::HeaderMap;

use super::{AuthMethod, Authenticator, Caller, bearer_token};
use crate::error::ApiError;

/// Who a caller has proved to be. An agent's connection keeps it, and checks it again for every report.
pub struct Pass {
    caller: Caller,
    token: Option<String>,
    cluster: Option<String>,
}

impl Pass {
    pub fn new(caller: Caller, method: &AuthMethod, headers: &HeaderMap) -> Pass {
        let token = match method {
            AuthMethod::Token => bearer_token(headers),
            AuthMethod::Munge(..) | AuthMethod::Session => None,
        };
        let cluster = headers.get(CLUSTER_HEADER).and_then(|it| it.to_str().ok());
        Pass {
            caller,
            token: token.map(str::to_owned),
            cluster: cluster.map(str::to_owned),
        }
    }

    pub fn check_daemon(&self, auth: &Authenticator) -> Result<(), ApiError> {
        let uid = match &self.token {
            Some(token) => auth.token_user(token)?,
            None => Some(self.caller.uid),
        };
        check_admin(uid.is_some_and(|uid| auth.admins.includes(uid)))?;
        if self.caller.by_session {
            return Err(ApiError::denied("only hooks and agents make this call"));
        }
        auth.cluster.refuse_another(self.cluster.as_deref())
    }
}

pub fn check_admin(is_admin: bool) -> Result<(), ApiError> {
    if !is_admin {
        let why = "only root, SlurmUser and the users in server.admins may do this";
        return Err(ApiError::denied(why));
    }
    Ok(())
}
