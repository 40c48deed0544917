//! The API's OpenAPI document, made from the list of calls and their types.

mod place;
mod probe;
mod schema;
mod tagged;

use std::sync::{Arc, LazyLock};

use api::calls::{Access, Call, ErrorReply, Visitor};
use api::signature;
use axum::Router;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::{Map, Value, json};

use crate::Server;
use crate::http::blocking;
use place::{Described, Undescribable};
use schema::Schemas;

const PATH: &str = "/v1/openapi.json";

const ABOUT: &str = "Every call is a POST of one JSON object. Within /v1, calls and keys may be \
                     added, and those that exist keep their meaning. Keys that end in _w are \
                     watts, in _j joules, and in _ms milliseconds; a point in time counts them \
                     from 1970.";

const MUNGE: &str = "A MUNGE credential whose payload is the SHA-256 of the text `gpupower \
                     request`, the path and the body, each behind its length as 8 bytes, \
                     big-endian. It counts once. The reply carries one in the same header, made \
                     alike of `gpupower reply`, the request's credential, the status as 2 bytes \
                     and the body.";

/// Each status other than 200, with the name and meaning of its response.
const FAULTS: [(&str, &str, &str); 6] = [
    (
        "400",
        "BadRequest",
        "The request is too large, or cannot be understood.",
    ),
    (
        "401",
        "Unauthenticated",
        "The request has no valid credential.",
    ),
    ("403", "Forbidden", "The caller may not do this."),
    (
        "409",
        "Refused",
        "The request is understood and refused. Nothing was changed.",
    ),
    (
        "429",
        "TooOften",
        "The caller has made too many requests. Try again shortly.",
    ),
    (
        "503",
        "Unavailable",
        "The server cannot use its database. Nothing was changed.",
    ),
];

pub fn routes() -> Router<Arc<Server>> {
    Router::new().route(PATH, get(serve))
}

async fn serve() -> Response {
    static TEXT: LazyLock<Described<String>> = LazyLock::new(|| Ok(format!("{:#}\n", document()?)));
    match blocking(|| &*TEXT).await {
        Ok(text) => ([(header::CONTENT_TYPE, "application/json")], text.as_str()).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

fn document() -> Described<Value> {
    let mut calls = Calls::default();
    api::calls::visit_all(&mut calls);
    if let Some(error) = calls.error {
        return Err(error);
    }
    let error = calls.schemas.of::<ErrorReply>()?;
    let faults = FAULTS.map(|(_, name, meaning)| (name.to_owned(), response(meaning, &error)));
    calls.paths.extend(plain_paths());
    Ok(json!({
        "openapi": "3.1.0",
        "info": {
            "title": "gpupower",
            "version": env!("CARGO_PKG_VERSION"),
            "description": ABOUT,
            "license": { "name": env!("CARGO_PKG_LICENSE"), "identifier": env!("CARGO_PKG_LICENSE") },
        },
        "tags": [
            { "name": "anyone", "description": "For any user. Users see and change only their own jobs." },
            { "name": "admin", "description": "For root, SlurmUser and the users in server.admins." },
            { "name": "daemon", "description": "For gpupower's own hooks and agents." },
            { "name": "monitoring" },
        ],
        "paths": calls.paths,
        "components": {
            "schemas": calls.schemas.by_name,
            "responses": Map::from_iter(faults),
            "securitySchemes": {
                "munge": { "type": "apiKey", "in": "header", "name": signature::HEADER, "description": MUNGE },
                "bearer": { "type": "http", "scheme": "bearer", "description": "One of server.tokens." },
                "session": {
                    "type": "apiKey",
                    "in": "cookie",
                    "name": "gpupower-6840",
                    "description": "The web page's session, which a link from `gpupower web` starts. The name ends in the server's port.",
                },
                "sessionKey": {
                    "type": "apiKey",
                    "in": "header",
                    "name": "gpupower-session",
                    "description": "The session's other half, which another site's page cannot send.",
                },
            },
        },
    }))
}

#[derive(Default)]
struct Calls {
    paths: Map<String, Value>,
    schemas: Schemas,
    error: Option<Undescribable>,
}

impl Visitor for Calls {
    fn call<C: Call>(&mut self) {
        match (self.schemas.of::<C>(), self.schemas.of::<C::Reply>()) {
            (Ok(request), Ok(reply)) => {
                let name = std::any::type_name::<C>().rsplit("::").next();
                let post = operation(name.unwrap_or(C::PATH), C::ABOUT, C::ACCESS, request, reply);
                self.paths
                    .insert(C::PATH.to_owned(), json!({ "post": post }));
            }
            (Err(error), _) | (_, Err(error)) => self.error = Some(error),
        }
    }
}

fn operation(name: &str, about: &str, access: Access, request: Value, reply: Value) -> Value {
    let tag = match access {
        Access::Anyone => "anyone",
        Access::Admin => "admin",
        Access::Daemon => "daemon",
    };
    let mut security = vec![json!({ "munge": [] }), json!({ "bearer": [] })];
    if access != Access::Daemon {
        security.push(json!({ "session": [], "sessionKey": [] }));
    }
    let mut operation = json!({
        "operationId": name,
        "summary": as_words(name),
        "tags": [tag],
        "security": security,
        "requestBody": { "required": true, "content": { "application/json": { "schema": request } } },
        "responses": responses(response("Done.", &reply)),
    });
    if !about.is_empty() {
        operation["description"] = about.trim().into();
    }
    operation
}

/// `ListJobs` gives `List jobs`.
fn as_words(name: &str) -> String {
    let mut words = String::new();
    for letter in name.chars() {
        if letter.is_uppercase() && !words.is_empty() {
            words.extend([' ', letter.to_ascii_lowercase()]);
        } else {
            words.push(letter);
        }
    }
    words.replace("gpu", "GPU")
}

fn response(meaning: &str, schema: &Value) -> Value {
    json!({ "description": meaning, "content": { "application/json": { "schema": schema } } })
}

fn responses(success: Value) -> Value {
    let mut responses = json!({ "200": success });
    for (status, name, _) in FAULTS {
        responses[status] = json!({ "$ref": format!("#/components/responses/{name}") });
    }
    responses
}

/// The paths that are no calls.
fn plain_paths() -> [(String, Value); 3] {
    let open = |name: &str, summary: &str, schema: Value| {
        json!({ "get": {
            "operationId": name,
            "summary": summary,
            "tags": ["monitoring"],
            "security": [],
            "responses": { "200": response("Done.", &schema) },
        } })
    };
    let health = json!({
        "type": "object",
        "properties": { "ok": { "type": "boolean" }, "version": { "type": "string" } },
        "required": ["ok", "version"],
    });
    let metrics = json!({ "get": {
        "operationId": "Metrics",
        "summary": "Metrics for Prometheus",
        "description": "Open to loopback. Elsewhere it needs a token with no user, or an admin's.",
        "tags": ["monitoring"],
        "security": [{}, { "bearer": [] }],
        "parameters": [{ "name": "per_gpu", "in": "query", "schema": { "type": "boolean", "default": true } }],
        "responses": responses(json!({
            "description": "Prometheus's text format.",
            "content": { "text/plain": { "schema": { "type": "string" } } },
        })),
    } });
    [
        (
            "/v1/health",
            open("Health", "Whether the server is up", health),
        ),
        (
            PATH,
            open("OpenApi", "This document", json!({ "type": "object" })),
        ),
        ("/metrics", metrics),
    ]
    .map(|(path, item)| (path.to_owned(), item))
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_call_s_types_can_be_described() {
        if let Err(error) = super::document() {
            panic!("{error}");
        }
    }
}
