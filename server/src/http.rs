//! Turns a handler into a route: MUNGE on the way in and on the way out, access, and JSON.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::calls::{Access, Call, ErrorReply, SyncAgent, SyncNode};
use api::signature;
use axum::Router;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use libpower::sync::Desired;
use tokio::sync::OwnedSemaphorePermit;

use crate::Server;
use crate::engine::Fault;

/// A node's report after a long outage is the largest request.
const LARGEST_ADMIN_REQUEST: usize = 32 << 20;
const LARGEST_USER_REQUEST: usize = 2 << 20;
/// A node that dies halfway through a report must not keep its turn.
const BODY_TIME_LIMIT: Duration = Duration::from_secs(10);

/// Who made a request, as MUNGE vouches.
#[derive(Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    pub is_admin: bool,
}

/// munged, name look-ups and SQLite all block.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))
}

/// One of the places for agents' reports in progress. A hook needs none.
pub struct Turn {
    pub arrived: Instant,
    _permit: Option<OwnedSemaphorePermit>,
}

pub trait Routes {
    fn call<C: Call, F: Future<Output = Result<C::Reply, Fault>> + Send + 'static>(
        self,
        handler: fn(Arc<Server>, Caller, C) -> F,
    ) -> Self;

    /// The handler lets go of its turn once the report is stored, before any long poll.
    fn reports<F: Future<Output = Result<Desired, Fault>> + Send + 'static>(
        self,
        handler: fn(Arc<Server>, Turn, SyncNode) -> F,
    ) -> Self;
}

impl Routes for Router<Arc<Server>> {
    fn call<C: Call, F: Future<Output = Result<C::Reply, Fault>> + Send + 'static>(
        self,
        handler: fn(Arc<Server>, Caller, C) -> F,
    ) -> Self {
        self.route(
            C::PATH,
            post(move |State(server), request| serve(server, request, handler)),
        )
    }

    fn reports<F: Future<Output = Result<Desired, Fault>> + Send + 'static>(
        self,
        handler: fn(Arc<Server>, Turn, SyncNode) -> F,
    ) -> Self {
        let route = move |State(server): State<Arc<Server>>, request| async move {
            let turn = Turn {
                arrived: Instant::now(),
                _permit: Arc::clone(&server.report_turns).acquire_owned().await.ok(),
            };
            serve(server, request, move |server, _, SyncAgent { sync }| {
                handler(server, turn, sync)
            })
            .await
        };
        let of_hook = move |State(server), request| {
            let turn = Turn {
                arrived: Instant::now(),
                _permit: None,
            };
            serve(server, request, move |server, _, sync| {
                handler(server, turn, sync)
            })
        };
        self.route(SyncAgent::PATH, post(route))
            .route(SyncNode::PATH, post(of_hook))
    }
}

async fn serve<C: Call, F: Future<Output = Result<C::Reply, Fault>>>(
    server: Arc<Server>,
    request: Request,
    handler: impl FnOnce(Arc<Server>, Caller, C) -> F,
) -> Response {
    let credential = request
        .headers()
        .get(signature::HEADER)
        .and_then(|value| value.to_str().ok())
        .map(str::to_owned);
    let reply = match admit::<C>(&server, credential.clone(), request).await {
        Ok((caller, call)) => handler(Arc::clone(&server), caller, call).await,
        Err(fault) => Err(fault),
    };
    blocking(move || respond(&server, credential, reply)).await
}

async fn admit<C: Call>(
    server: &Arc<Server>,
    credential: Option<String>,
    request: Request,
) -> Result<(Caller, C), Fault> {
    let missing = || {
        Fault::Unauthenticated(format!(
            "the request has no MUNGE credential in its {} header",
            signature::HEADER
        ))
    };
    let (credential, server) = (credential.ok_or_else(missing)?, Arc::clone(server));
    // The credential comes first, so that no stranger's body is ever read.
    let decoded = blocking(move || {
        server
            .munge
            .decode(&credential)
            .map(|decoded| (server.admins.includes(decoded.uid), decoded))
    })
    .await;
    let (is_admin, decoded) = decoded.map_err(|error| Fault::Unauthenticated(error.to_string()))?;

    let largest = if is_admin {
        LARGEST_ADMIN_REQUEST
    } else {
        LARGEST_USER_REQUEST
    };
    let body = tokio::time::timeout(BODY_TIME_LIMIT, to_bytes(request.into_body(), largest)).await;
    let body = body
        .map_err(|_| Fault::BadRequest("the request's body did not arrive in time".to_owned()))?;
    let body = body.map_err(|error| {
        Fault::BadRequest(format!(
            "cannot read a request of at most {largest} bytes: {error}"
        ))
    })?;
    if decoded.payload != signature::of_request(C::PATH, &body) {
        return Err(Fault::Unauthenticated(
            "the credential was made for another message".to_owned(),
        ));
    }
    if C::ACCESS == Access::Admin && !is_admin {
        return Err(Fault::Forbidden(
            "permission denied: only root, SlurmUser and the users in server.admins may do this"
                .to_owned(),
        ));
    }
    let call = serde_json::from_slice(&body)
        .map_err(|error| Fault::BadRequest(format!("cannot understand the request: {error}")))?;
    Ok((
        Caller {
            uid: decoded.uid,
            is_admin,
        },
        call,
    ))
}

fn respond(
    server: &Server,
    credential: Option<String>,
    reply: Result<impl serde::Serialize, Fault>,
) -> Response {
    let status = match &reply {
        Ok(_) => StatusCode::OK,
        Err(Fault::BadRequest(_)) => StatusCode::BAD_REQUEST,
        Err(Fault::Unauthenticated(_)) => StatusCode::UNAUTHORIZED,
        Err(Fault::Forbidden(_)) => StatusCode::FORBIDDEN,
        Err(Fault::Refused(_)) => StatusCode::CONFLICT,
        Err(Fault::Store(_) | Fault::NotStored) => StatusCode::SERVICE_UNAVAILABLE,
    };
    let body = match reply {
        Ok(reply) => serde_json::to_vec(&reply),
        Err(fault) => serde_json::to_vec(&ErrorReply {
            error: fault.to_string(),
        }),
    };
    let Ok(body) = body else {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    };
    let vouched_for = credential.filter(|_| status != StatusCode::UNAUTHORIZED);
    let signed = vouched_for.and_then(|credential| {
        server
            .munge
            .encode(&signature::of_reply(&credential, status.as_u16(), &body))
            .map_err(crate::log)
            .ok()
    });
    let mut response = (status, [(header::CONTENT_TYPE, "application/json")], body).into_response();
    if let Some(signed) = signed.and_then(|signed| HeaderValue::try_from(signed).ok()) {
        response.headers_mut().insert(signature::HEADER, signed);
    }
    response
}
