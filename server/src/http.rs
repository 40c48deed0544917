//! Turns a handler into a route: who calls, what they may do, JSON, and the reply's signature.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::calls::{Access, Call, ErrorReply, SyncAgent, SyncNode};
use api::hook_time::HookTime;
use api::signature;
use axum::Router;
use axum::body::to_bytes;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use libpower::protocol::sync::DesiredState;
use tokio::sync::OwnedSemaphorePermit;

use crate::Server;
use crate::access::{self, Proof};
use crate::engine::Fault;

/// A node's report after a long outage is the largest request.
const LARGEST_ADMIN_REQUEST: usize = 32 << 20;
const LARGEST_USER_REQUEST: usize = 2 << 20;
/// A node that dies halfway through a report must not keep its turn.
const BODY_TIME_LIMIT: Duration = Duration::from_secs(10);

/// Who made a request.
#[derive(Clone, Copy)]
pub struct Caller {
    pub uid: u32,
    pub is_admin: bool,
    pub by_session: bool,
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
    fn reports<F: Future<Output = Result<DesiredState, Fault>> + Send + 'static>(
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

    fn reports<F: Future<Output = Result<DesiredState, Fault>> + Send + 'static>(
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
    let credential = access::credential(request.headers());
    let reply = match admit::<C>(&server, request).await {
        Ok((caller, call)) => handler(Arc::clone(&server), caller, call).await,
        Err(fault) => Err(fault),
    };
    blocking(move || respond(&server, credential, reply)).await
}

async fn admit<C: Call>(server: &Arc<Server>, request: Request) -> Result<(Caller, C), Fault> {
    let (head, body) = request.into_parts();
    // The caller comes first, so that no stranger's body is ever read.
    let (caller, proof) = access::identify(server, &head.headers).await?;
    if !caller.is_admin {
        server.rates.spend(caller.uid, Instant::now())?;
    }
    let largest = if caller.is_admin {
        LARGEST_ADMIN_REQUEST
    } else {
        LARGEST_USER_REQUEST
    };
    let body = tokio::time::timeout(BODY_TIME_LIMIT, to_bytes(body, largest))
        .await
        .map_err(|_| Fault::BadRequest("the request's body did not arrive in time".to_owned()))?
        .map_err(|error| {
            Fault::BadRequest(format!(
                "cannot read a request of at most {largest} bytes: {error}"
            ))
        })?;
    if matches!(&proof, Proof::Munge(digest) if *digest != signature::of_request(C::PATH, &body)) {
        return Err(Fault::Unauthenticated(
            "the credential was made for another message".to_owned(),
        ));
    }
    let denied = |why| Err(Fault::Forbidden(format!("permission denied: {why}")));
    match (C::ACCESS, proof) {
        (Access::Admin | Access::Daemon, _) if !caller.is_admin => {
            return denied("only root, SlurmUser and the users in server.admins may do this");
        }
        (Access::Daemon, Proof::Session) => return denied("only hooks and agents make this call"),
        (Access::Daemon, _) => {
            let values = head.headers.get_all(HookTime::HEADER).into_iter();
            for time in values.filter_map(|value| HookTime::parse(value.to_str().ok()?)) {
                server.metrics.observe_hook(time.hook.name(), time.elapsed);
            }
        }
        _ => {}
    }
    let call = serde_json::from_slice(&body)
        .map_err(|error| Fault::BadRequest(format!("cannot understand the request: {error}")))?;
    Ok((caller, call))
}

fn json(status: StatusCode, body: Vec<u8>) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], body).into_response()
}

impl Fault {
    fn status(&self) -> StatusCode {
        match self {
            Fault::BadRequest(_) => StatusCode::BAD_REQUEST,
            Fault::Unauthenticated(_) => StatusCode::UNAUTHORIZED,
            Fault::Forbidden(_) => StatusCode::FORBIDDEN,
            Fault::Refused(_) => StatusCode::CONFLICT,
            Fault::TooOften(_) => StatusCode::TOO_MANY_REQUESTS,
            Fault::Store(_) | Fault::NotStored => StatusCode::SERVICE_UNAVAILABLE,
        }
    }

    fn body(&self) -> Vec<u8> {
        serde_json::to_vec(&ErrorReply {
            error: self.to_string(),
        })
        .unwrap_or_default()
    }
}

/// For routes that are no call, and so sign nothing.
impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        json(self.status(), self.body())
    }
}

/// It blocks, on munged.
fn respond(
    server: &Server,
    credential: Option<String>,
    reply: Result<impl serde::Serialize, Fault>,
) -> Response {
    let (status, body) = match reply.map(|reply| serde_json::to_vec(&reply)) {
        Ok(Ok(body)) => (StatusCode::OK, body),
        Ok(Err(_)) => return StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        Err(fault) => (fault.status(), fault.body()),
    };
    let vouched_for = credential.filter(|_| status != StatusCode::UNAUTHORIZED);
    let signed = vouched_for.and_then(|credential| {
        let digest = signature::of_reply(&credential, status.as_u16(), &body);
        server.gate.encode(&digest).map_err(crate::log).ok()
    });
    let mut response = json(status, body);
    if let Some(signed) = signed.and_then(|signed| HeaderValue::try_from(signed).ok()) {
        response.headers_mut().insert(signature::HEADER, signed);
    }
    response
}
