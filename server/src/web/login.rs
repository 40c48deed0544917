//! Login links, and logging in to and out of the web page.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use api::calls::web::{LoginLink, MakeLink};
use axum::body::{Body, to_bytes};
use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use host::system::user_name;
use ledger::Refusal;
use serde_json::Value;

use crate::Server;
use crate::auth::Caller;
use crate::auth::browser::{
    is_in_the_clear, refuse_cross_site, session_secret, set_cookie, whole_secret,
};
use crate::auth::tickets::{LINK_LIFE, SESSION_LIFE, new_secret};
use crate::blocking::blocking;
use crate::error::{ApiError, json_response};
use crate::routes::call::Reply;
use crate::routes::request_log;

const LARGEST_LOGIN: usize = 256;
const LOGIN_TIME_LIMIT: Duration = Duration::from_secs(10);

fn random() -> Result<String, Refusal> {
    new_secret().map_err(|error| Refusal(format!("gpupowerd gets no random numbers: {error}")))
}

pub async fn make_link(server: &Server, caller: Caller, _: MakeLink) -> Reply<MakeLink> {
    if caller.by_session {
        let why = "a session cannot renew itself; run `gpupower web`";
        return Err(ApiError::denied(why));
    }
    let secret = random()?;
    // Browsers send a fragment to no server, so no proxy logs it and no link preview uses it up.
    let path = format!("/#login={secret}");
    let links = &server.auth.login_links;
    links.add(secret, caller.uid, LINK_LIFE, Instant::now());
    Ok(LoginLink {
        path,
        user: blocking(move || user_name(caller.uid)).await,
        valid_s: LINK_LIFE.as_secs(),
    })
}

fn reply(cookie: String, body: Value) -> Response {
    let response = json_response(StatusCode::OK, body.to_string().into());
    ([(header::SET_COOKIE, cookie)], response).into_response()
}

/// The body is a link's secret, and the reply the session's key, each as a JSON string.
pub async fn log_in(
    State(server): State<&'static Server>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, ApiError> {
    refuse_cross_site(&headers)?;
    let body = tokio::time::timeout(LOGIN_TIME_LIMIT, to_bytes(body, LARGEST_LOGIN)).await;
    let body = body.ok().and_then(Result::ok).unwrap_or_default();
    let link = serde_json::from_slice::<String>(&body).unwrap_or_default();
    let Some(uid) = server.auth.login_links.take(&link, Instant::now()) else {
        let why = "this link has been used, has expired or was cut short";
        return Err(ApiError::Unauthenticated(why.to_owned()));
    };
    request_log::note_caller(uid);
    let cookie = random()?;
    let key = random()?;
    end_session(server, &headers);
    let secret = whole_secret(&cookie, &key);
    let sessions = &server.auth.sessions;
    let has_tls = server.config.server.tls_certificate.is_some();
    sessions.add(secret.clone(), uid, SESSION_LIFE, Instant::now());
    sessions.expose(&secret, is_in_the_clear(&headers, peer, has_tls));
    let user = blocking(move || user_name(uid)).await;
    tracing::info!("{user}: logged in to the web page");
    let cookie = set_cookie(&headers, &cookie, SESSION_LIFE, has_tls);
    Ok(reply(cookie, key.into()))
}

fn end_session(server: &Server, headers: &HeaderMap) {
    if let Some(secret) = session_secret(headers) {
        server.auth.sessions.take(&secret, Instant::now());
    }
}

pub async fn log_out(
    State(server): State<&'static Server>,
    headers: HeaderMap,
) -> Result<Response, ApiError> {
    refuse_cross_site(&headers)?;
    end_session(server, &headers);
    let has_tls = server.config.server.tls_certificate.is_some();
    let cookie = set_cookie(&headers, "", Duration::ZERO, has_tls);
    Ok(reply(cookie, Value::Null))
}
