//! The API's OpenAPI document, made from the list of calls and their types.

use std::sync::LazyLock;

use api::calls::{Access, Call, ErrorReply, Visitor};
use api::signature;
use axum::http::header;
use axum::response::IntoResponse;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use crate::blocking::blocking;

pub const PATH: &str = "/v1/openapi.json";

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
const ERRORS: [(&str, &str, &str); 8] = [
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
        "421",
        "OtherCluster",
        "The hook or agent belongs to another Slurm cluster than the server.",
    ),
    (
        "429",
        "TooOften",
        "The caller has made too many requests. Try again shortly.",
    ),
    (
        "500",
        "Unconfirmed",
        "The server is stopping or has failed. A change may have been made.",
    ),
    (
        "503",
        "Unavailable",
        "The server cannot use its database. Nothing was changed.",
    ),
];

pub async fn serve() -> impl IntoResponse {
    static TEXT: LazyLock<String> = LazyLock::new(|| format!("{:#}\n", document()));
    let text = blocking(|| TEXT.as_str()).await;
    ([(header::CONTENT_TYPE, "application/json")], text)
}

fn document() -> Value {
    let mut settings =
        SchemaSettings::draft2020_12().with_transform(RecursiveTransform(plain_enum));
    settings.definitions_path = "/components/schemas".into();
    let mut calls = Calls {
        paths: plain_paths(),
        schemas: settings.into_generator(),
    };
    api::calls::visit_all(&mut calls);
    let error = calls.schemas.subschema_for::<ErrorReply>().to_value();
    let errors = ERRORS.map(|(_, name, meaning)| (name.to_owned(), response(meaning, &error)));

    json!({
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
            "schemas": calls.schemas.take_definitions(true),
            "responses": Map::from_iter(errors),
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
    })
}

/// schemars writes an enum with commented variants as a `oneOf` of constants. Client generators
/// make an enum only of an `enum`, so this turns it into one and keeps the comments.
fn plain_enum(schema: &mut Schema) {
    let Some(Value::Array(variants)) = schema.get("oneOf") else {
        return;
    };
    let mut words = Vec::new();
    let of_enum = schema.get("description").and_then(Value::as_str);
    let mut description = Vec::from_iter(of_enum.map(str::to_owned));
    for variant in variants {
        match (&variant["const"], &variant["enum"]) {
            (word @ Value::String(_), _) => words.push(word.clone()),
            (_, Value::Array(more)) => words.extend_from_slice(more),
            _ => return,
        }
        if let Some(meaning) = variant["description"].as_str() {
            description.push(format!("{}: {meaning}", variant["const"]));
        }
    }
    let description = description.join("\n\n");
    *schema =
        schemars::json_schema!({ "type": "string", "enum": words, "description": description });
}

struct Calls {
    paths: Value,
    schemas: SchemaGenerator,
}

impl Visitor for Calls {
    fn call<C: Call<Reply: JsonSchema> + JsonSchema>(&mut self) {
        let request = self.schemas.subschema_for::<C>().to_value();
        let reply = self.schemas.subschema_for::<C::Reply>().to_value();
        let name = C::schema_name();
        let mut post = operation(&name, C::ACCESS, request, reply);
        if let Some(about) = self.schemas.definitions()[&*name].get("description") {
            post["description"] = about.clone();
        }
        self.paths[C::PATH] = json!({ "post": post });
    }
}

fn operation(name: &str, access: Access, request: Value, reply: Value) -> Value {
    let tag = match access {
        Access::Anyone => "anyone",
        Access::Admin => "admin",
        Access::Daemon => "daemon",
    };
    let mut security = vec![json!({ "munge": [] }), json!({ "bearer": [] })];
    if access != Access::Daemon {
        security.push(json!({ "session": [], "sessionKey": [] }));
    }
    json!({
        "operationId": name,
        "summary": as_words(name),
        "tags": [tag],
        "security": security,
        "requestBody": { "required": true, "content": { "application/json": { "schema": request } } },
        "responses": responses(response("Done.", &reply)),
    })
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
    for (status, name, _) in ERRORS {
        responses[status] = json!({ "$ref": format!("#/components/responses/{name}") });
    }
    responses
}

/// The paths that are not calls.
fn plain_paths() -> Value {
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
    json!({
        "/v1/health": public_get("Health", "Whether the server is up", health),
        PATH: public_get("OpenApi", "This document", json!({ "type": "object" })),
        "/metrics": metrics,
    })
}

fn public_get(name: &str, summary: &str, schema: Value) -> Value {
    json!({ "get": {
        "operationId": name,
        "summary": summary,
        "tags": ["monitoring"],
        "security": [],
        "responses": { "200": response("Done.", &schema) },
    } })
}
