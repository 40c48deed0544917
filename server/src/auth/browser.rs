//! Reads a session from a browser's request, and tells the page's requests from another site's.
//!
//! A session's secret has two halves. One is a cookie, which no script can read. The other is in
//! the page's storage and comes in a header, which no other site can send. That also covers other
//! ports of this host, to which browsers do send the cookie.

use std::time::Duration;

use api::calls::inventory::ShowMig;
use api::calls::web::{CheckGres, ListAccounts};
use api::calls::{Access, Call, SetJob};
use axum::http::{HeaderMap, header};
use std::net::SocketAddr;

use crate::error::ApiError;

const KEY_HEADER: &str = "gpupower-session";

fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    let value = headers.get(name)?;
    Some(value.to_str().unwrap_or_default())
}

/// Browsers send `Sec-Fetch-Site` only to HTTPS and loopback, but `Origin` with every POST.
fn is_cross_site(headers: &HeaderMap) -> bool {
    if let Some(site) = text(headers, "sec-fetch-site") {
        return site != "same-origin";
    }
    text(headers, header::ORIGIN).is_some_and(|origin| {
        let host = origin.split_once("://").map(|(_, host)| host);
        host.is_none() || host != text(headers, header::HOST)
    })
}

pub fn refuse_cross_site(headers: &HeaderMap) -> Result<(), ApiError> {
    if is_cross_site(headers) {
        let why = "refused a request that another site made; open the page itself";
        return Err(ApiError::Forbidden(why.to_owned()));
    }
    Ok(())
}

/// Whether a request has crossed a network without TLS. A tunnel or a proxy on this machine is the peer itself.
pub fn is_in_the_clear(headers: &HeaderMap, peer: SocketAddr, has_tls: bool) -> bool {
    let is_proxied = ["forwarded", "x-forwarded-for"]
        .iter()
        .any(|it| headers.contains_key(*it));
    let is_https = text(headers, header::ORIGIN).is_some_and(|origin| origin.starts_with("https:"));
    is_proxied && !is_https || !has_tls && !peer.ip().to_canonical().is_loopback()
}

/// Whether a session that may only look can make this call.
pub fn only_looks<C: Call>() -> bool {
    match C::ACCESS {
        Access::Anyone => C::PATH != SetJob::PATH,
        _ => [CheckGres::PATH, ListAccounts::PATH, ShowMig::PATH].contains(&C::PATH),
    }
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
        .find(|(key, _)| *key == name)
        .map(|(_, value)| value)
}

/// The value of a `Set-Cookie` header.
pub fn set_cookie(headers: &HeaderMap, value: &str, life: Duration, has_tls: bool) -> String {
    let is_https =
        has_tls || text(headers, header::ORIGIN).is_some_and(|origin| origin.starts_with("https:"));
    let secure = if is_https { "; Secure" } else { "" };
    let (name, seconds) = (cookie_name(headers), life.as_secs());
    format!("{name}={value}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}")
}

pub fn whole_secret(cookie: &str, key: &str) -> String {
    format!("{cookie}.{key}")
}

pub fn session_secret(headers: &HeaderMap) -> Option<String> {
    Some(whole_secret(cookie(headers)?, text(headers, KEY_HEADER)?))
}

/// Whether the request has either half of a session's secret.
pub fn claims_session(headers: &HeaderMap) -> bool {
    cookie(headers).is_some() || headers.contains_key(KEY_HEADER)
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
