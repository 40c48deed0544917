//! Turns a handler into a route: it checks the caller, reads the JSON, and signs the reply.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use api::calls::{Access, Call};
use api::hook_time::HookTime;
use api::munge::Sender;
use api::signature;
use axum::Router;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{ConnectInfo, Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;

use super::request_log;
use crate::Server;
use crate::auth::pass::{Pass, check_admin};
use crate::auth::{AuthMethod, Authenticator, Caller, browser};
use crate::blocking::{blocking, lock};
use crate::error::{ApiError, json_response};

/// A node's report after a long outage is the largest request.
const LARGEST_ADMIN_REQUEST: usize = 32 << 20;
const LARGEST_USER_REQUEST: usize = 2 << 20;
/// An agent that dies halfway through a report must not hold up the other agents.
const BODY_TIME_LIMIT: Duration = Duration::from_secs(10);

pub type Routes = Router<&'static Server>;

/// What the handler of a call gives.
pub type Reply<C> = Result<<C as Call>::Reply, ApiError>;

pub trait CallRoutes: Into<Routes> {
    /// Adds a route. The handler's type of call gives its path and says who may use it.
    fn call<C: Call, F: Future<Output = Reply<C>> + Send + 'static>(
        self,
        handler: impl Fn(&'static Server, Caller, C) -> F + Copy + Send + Sync + 'static,
    ) -> Routes {
        let route = post(move |State(server), request| serve(server, request, handler));
        self.into().route(C::PATH, route)
    }
}

impl CallRoutes for Routes {}

pub async fn serve<C: Call, F: Future<Output = Reply<C>>>(
    server: &'static Server,
    request: Request,
    handler: impl FnOnce(&'static Server, Caller, C) -> F,
) -> Response {
    // The caller is identified first, so that a stranger's body is never read.
    let (mut caller, method) = match server.auth.identify(request.headers()).await {
        Ok(identified) => identified,
        Err(error) => return error.into_response(),
    };
    request_log::note_caller(caller.uid);
    if caller.by_session {
        caller.may_change = !is_exposed(server, &request);
    }
    if !caller.is_admin
        && let Err(error) = server.auth.rates.spend(caller.uid, Instant::now())
    {
        return refuse(&server.auth, &method, error).await;
    }
    let answer = async {
        let reply = match read_call::<C>(server, caller, &method, request).await {
            Ok(call) => handler(server, caller, call).await,
            Err(error) => Err(error),
        };
        // The replies to hooks are small and many.
        respond(&server.auth, &method, reply, C::ACCESS != Access::Daemon).await
    };
    if caller.is_admin {
        answer.await
    } else {
        server.auth.turns.take(caller.uid, answer).await
    }
}

fn is_exposed(server: &Server, request: &Request) -> bool {
    let (headers, has_tls) = (
        request.headers(),
        server.config.server.tls_certificate.is_some(),
    );
    let peer = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let is_clear = peer.is_none_or(|peer| browser::is_in_the_clear(headers, peer.0, has_tls));
    server.auth.sessions.expose(
        &browser::session_secret(headers).unwrap_or_default(),
        is_clear,
    )
}

async fn read_call<C: Call>(
    server: &'static Server,
    caller: Caller,
    method: &AuthMethod,
    request: Request,
) -> Result<C, ApiError> {
    let (head, body) = request.into_parts();
    let body = if caller.is_admin {
        read_body(body, LARGEST_ADMIN_REQUEST).await?
    } else {
        read_body(body, LARGEST_USER_REQUEST).await?
    };
    check_signature(method, C::PATH, &body)?;
    if !caller.may_change && !browser::only_looks::<C>() {
        return Err(ApiError::denied(
            "this login has crossed a network without TLS, so it can only look; log in over \
             TLS, or through a tunnel that ends on the server's machine",
        ));
    }
    if C::ACCESS == Access::Admin {
        check_admin(caller.is_admin)?;
    } else if C::ACCESS == Access::Daemon {
        Pass::new(caller, method, &head.headers).check_daemon(&server.auth)?;
        let values = head.headers.get_all(HookTime::HEADER).into_iter();
        let times = values.filter_map(|value| HookTime::parse(value.to_str().ok()?));
        note_hook_times(server, &Vec::from_iter(times));
    }
    serde_json::from_slice(&body).map_err(|error| {
        let text = error.to_string();
        ApiError::BadRequest(match text.rsplit_once(" at line ") {
            // The page has written the JSON, and its user only the value.
            Some((why, _)) if caller.by_session && error.is_data() => why.to_owned(),
            _ => format!("cannot understand the request: {text}"),
        })
    })
}

pub fn check_signature(method: &AuthMethod, path: &str, body: &[u8]) -> Result<(), ApiError> {
    if let AuthMethod::Munge(_, decoded) = method
        && decoded.payload != signature::of_request(path, body)
    {
        let why = "the credential was made for another message";
        return Err(ApiError::Unauthenticated(why.to_owned()));
    }
    Ok(())
}

pub fn note_hook_times(server: &Server, times: &[HookTime]) {
    for time in times {
        lock(&server.hook_times).observe(time.hook.name(), time.elapsed);
    }
}

async fn read_body(body: Body, largest: usize) -> Result<Bytes, ApiError> {
    let why = match tokio::time::timeout(BODY_TIME_LIMIT, to_bytes(body, largest)).await {
        Ok(Ok(bytes)) => return Ok(bytes),
        Ok(Err(error)) => format!("cannot read a request of at most {largest} bytes: {error}"),
        Err(_) => "the request's body did not arrive in time".to_owned(),
    };
    Err(ApiError::BadRequest(why))
}

/// Signs the reply to a request that had a valid MUNGE credential.
async fn respond(
    auth: &'static Authenticator,
    method: &AuthMethod,
    reply: Result<impl serde::Serialize + Send + 'static, ApiError>,
    may_be_large: bool,
) -> Response {
    let credential = match method {
        AuthMethod::Munge(credential, _) => Some(credential.clone()),
        AuthMethod::Token | AuthMethod::Session => None,
    };
    let (response, digest) = if may_be_large {
        blocking(move || write_reply(credential, reply)).await
    } else {
        write_reply(credential, reply)
    };
    let (AuthMethod::Munge(_, decoded), Some(digest)) = (method, digest) else {
        return response;
    };
    signed(auth, response, digest, decoded.sender).await
}

/// A signed refusal.
pub async fn refuse(
    auth: &'static Authenticator,
    method: &AuthMethod,
    error: ApiError,
) -> Response {
    respond(auth, method, Err::<(), _>(error), false).await
}

pub async fn signed(
    auth: &'static Authenticator,
    response: Response,
    digest: [u8; 32],
    to: Sender,
) -> Response {
    match auth.sign(digest, to).await {
        Ok(signed) => ([(signature::HEADER, signed)], response).into_response(),
        Err(error) => {
            tracing::error!("{error}");
            response
        }
    }
}

/// Also gives the digest to sign, if the reply is to be signed.
fn write_reply(
    credential: Option<String>,
    reply: Result<impl serde::Serialize, ApiError>,
) -> (Response, Option<[u8; 32]>) {
    let (status, body) = match reply.map(|reply| serde_json::to_vec(&reply)) {
        Ok(Ok(body)) => (StatusCode::OK, body),
        Ok(Err(_)) => return (StatusCode::INTERNAL_SERVER_ERROR.into_response(), None),
        Err(error) => (error.status(), error.body()),
    };
    let digest = match credential {
        Some(credential) if status != StatusCode::UNAUTHORIZED => {
            Some(signature::of_reply(&credential, status.as_u16(), &body))
        }
        _ => None,
    };
    (json_response(status, body), digest)
}
