//! Logging in and out, and telling the page's own requests from any other site's.
//!
//! A session's secret has two halves. One is a cookie, which no script can read. The other is in
//! the page's storage and comes in a header, which no other site can send. That also covers other
//! ports of this host, to which browsers do send the cookie.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::calls::web::{LoginLink, MakeLink};
use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use host::system::user_name;
use ledger::Refusal;
use serde_json::Value;

use super::sessions::{LINK_LIFE, SESSION_LIFE, new_secret};
use crate::Server;
use crate::engine::Fault;
use crate::http::{Caller, blocking};

const KEY_HEADER: &str = "gpupower-session";
const LARGEST_LOGIN: usize = 256;
const LOGIN_TIME_LIMIT: Duration = Duration::from_secs(10);

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    let value = headers.get(name)?;
    Some(value.to_str().unwrap_or_default())
}

/// Browsers send `Sec-Fetch-Site` only to HTTPS and loopback, but `Origin` with every POST.
fn is_cross_site(headers: &HeaderMap) -> bool {
    match (
        text(headers, "sec-fetch-site"),
        text(headers, header::ORIGIN),
    ) {
        (Some(site), _) => site != "same-origin",
        (None, Some(origin)) => origin
            .split_once("://")
            .is_none_or(|(_, host)| Some(host) != text(headers, header::HOST)),
        (None, None) => false,
    }
}

fn refuse_cross_site(headers: &HeaderMap) -> Result<(), Fault> {
    if is_cross_site(headers) {
        let why = "refused a request that another site made; open the page itself";
        return Err(Fault::Forbidden(why.to_owned()));
    }
    Ok(())
}

/// Named after the port, so that tunnels to two clusters do not overwrite each other's.
fn cookie_name(headers: &HeaderMap) -> String {
    let port = text(headers, header::HOST).and_then(|host| host.rsplit_once(':'));
    match port.and_then(|(_, port)| port.parse::<u16>().ok()) {
        Some(port) => format!("gpupower-{port}"),
        None => "gpupower".to_owned(),
    }
}

fn cookie(headers: &HeaderMap) -> Option<&str> {
    let name = cookie_name(headers);
    // Another service's cookie on this host need not be ASCII.
    let lines = headers.get_all(header::COOKIE).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
        .filter_map(|pair| str::from_utf8(pair).ok()?.trim().split_once('='))
        .find_map(|(key, value)| (key == name).then_some(value))
}

fn set_cookie(server: &Server, headers: &HeaderMap, value: &str, life: Duration) -> String {
    let is_https = server.config.server.tls_certificate.is_some()
        || text(headers, header::ORIGIN).is_some_and(|origin| origin.starts_with("https:"));
    format!(
        "{}={value}; Path=/; Max-Age={}; HttpOnly; SameSite=Strict{}",
        cookie_name(headers),
        life.as_secs(),
        if is_https { "; Secure" } else { "" }
    )
}

fn whole_secret(cookie: &str, key: &str) -> String {
    format!("{cookie}.{key}")
}

fn secret_of(headers: &HeaderMap) -> Option<String> {
    Some(whole_secret(cookie(headers)?, text(headers, KEY_HEADER)?))
}

/// The user of a request's session. `None` if it shows no part of one.
pub fn session_user(server: &Server, headers: &HeaderMap) -> Option<Result<u32, Fault>> {
    cookie(headers).or(text(headers, KEY_HEADER))?;
    let sessions = &server.web.sessions;
    let uid = secret_of(headers).and_then(|secret| sessions.user(&secret, Instant::now()));
    let ended = || {
        Fault::Unauthenticated("the session has ended; `gpupower web` prints a new link".to_owned())
    };
    Some(refuse_cross_site(headers).and_then(|()| uid.ok_or_else(ended)))
}

fn random() -> Result<String, Refusal> {
    new_secret().map_err(|error| Refusal(format!("gpupowerd gets no random numbers: {error}")))
}

pub async fn make_link(
    server: Arc<Server>,
    caller: Caller,
    _: MakeLink,
) -> Result<LoginLink, Fault> {
    if caller.by_session {
        let why = "permission denied: a session cannot renew itself; run `gpupower web`";
        return Err(Fault::Forbidden(why.to_owned()));
    }
    let secret = random()?;
    // Browsers send a fragment to no server, so no proxy logs it and no link preview uses it up.
    let path = format!("/#login={secret}");
    let links = &server.web.links;
    links.add(secret, caller.uid, LINK_LIFE, Instant::now());
    Ok(LoginLink {
        path,
        user: blocking(move || user_name(caller.uid)).await,
        valid_s: LINK_LIFE.as_secs(),
    })
}

fn reply(cookie: String, body: Value) -> Response {
    let kind = (header::CONTENT_TYPE, "application/json".to_owned());
    ([(header::SET_COOKIE, cookie), kind], body.to_string()).into_response()
}

/// The body is a link's secret, and the reply the session's key, each as a JSON string.
pub async fn log_in(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Fault> {
    refuse_cross_site(&headers)?;
    let body = tokio::time::timeout(LOGIN_TIME_LIMIT, to_bytes(body, LARGEST_LOGIN)).await;
    let body = body.ok().and_then(Result::ok).unwrap_or_default();
    let link = serde_json::from_slice::<String>(&body).unwrap_or_default();
    let uid = server
        .web
        .links
        .take(&link, Instant::now())
        .ok_or_else(|| {
            Fault::Unauthenticated(
                "this link has been used, has expired or was cut short".to_owned(),
            )
        })?;
    let (cookie, key) = (random()?, random()?);
    end_session(&server, &headers);
    let (sessions, secret) = (&server.web.sessions, whole_secret(&cookie, &key));
    sessions.add(secret, uid, SESSION_LIFE, Instant::now());
    let user = blocking(move || user_name(uid)).await;
    crate::log(format_args!("{user}: logged in to the web page"));
    Ok(reply(
        set_cookie(&server, &headers, &cookie, SESSION_LIFE),
        key.into(),
    ))
}

fn end_session(server: &Server, headers: &HeaderMap) {
    if let Some(secret) = secret_of(headers) {
        server.web.sessions.take(&secret, Instant::now());
    }
}

pub async fn log_out(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
) -> Result<Response, Fault> {
    refuse_cross_site(&headers)?;
    end_session(&server, &headers);
    Ok(reply(
        set_cookie(&server, &headers, "", Duration::ZERO),
        Value::Null,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(lines: &[(&'static str, &str)]) -> HeaderMap {
        let lines = [("host", "ctl:6840")].iter().chain(lines);
        let value = |text: &str| header::HeaderValue::from_bytes(text.as_bytes()).unwrap();
        lines
            .map(|(name, text)| (name.parse().unwrap(), value(text)))
            .collect()
    }

    #[test]
    fn only_the_page_s_own_origin_is_not_cross_site() {
        for origin in [
            "http://ctl:8000",
            "http://ctl",
            "http://other:6840",
            "null",
            "é",
        ] {
            assert!(is_cross_site(&headers(&[("origin", origin)])), "{origin}");
        }
        for site in ["same-site", "cross-site", "none"] {
            assert!(is_cross_site(&headers(&[("sec-fetch-site", site)])));
        }
        assert!(!is_cross_site(&headers(&[("origin", "http://ctl:6840")])));
        let proxied = [
            ("origin", "https://portal"),
            ("sec-fetch-site", "same-origin"),
        ];
        assert!(!is_cross_site(&headers(&proxied)));
    }

    #[test]
    fn the_cookie_is_found_among_others() {
        let line = "gpupower-7000=other; name=é; gpupower-6840=ours";
        assert_eq!(cookie(&headers(&[("cookie", line)])), Some("ours"));
    }
}
