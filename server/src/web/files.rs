//! The page's files, which are part of the binary, and what a browser may do with them.

use axum::http::HeaderValue;
use axum::response::Response;
use axum::routing::get;

use crate::routes::call::Routes;

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = &files![
    "api.js",
    "assign.js",
    "attention.js",
    "change.js",
    "chart.js",
    "cuts.js",
    "details.js",
    "dom.js",
    "format.js",
    "gpus.js",
    "icon.svg",
    "index.html",
    "job.js",
    "jobs.js",
    "live.js",
    "main.js",
    "maintenance.js",
    "meters.js",
    "mig.js",
    "overview.js",
    "pages.css",
    "parts.js",
    "pools.js",
    "power.js",
    "profiles.js",
    "reports.js",
    "results.js",
    "theme.css",
    "topology.js",
];

/// The page loads nothing from elsewhere, runs no inline script, turns no string into markup, and
/// cannot be framed.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors \
                      'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    // With `no-referrer`, browsers would send `Origin: null`.
    ("referrer-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("cache-control", "no-store"),
];

fn content_type(name: &str) -> &'static str {
    match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    }
}

pub fn routes() -> Routes {
    FILES.iter().fold(Routes::new(), |router, &(name, text)| {
        let path = match name {
            "index.html" => "/".to_owned(),
            name => format!("/web/{name}"),
        };
        let file = get(async move || ([("content-type", content_type(name))], text));
        router.route(&path, file)
    })
}

pub async fn add_security_headers(mut response: Response) -> Response {
    let headers = response.headers_mut();
    for (name, value) in HEADERS {
        headers.insert(name, HeaderValue::from_static(value));
    }
    response
}
