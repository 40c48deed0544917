//! Opens an agent's connection. `api::channel` says what is said on it.

mod connection;

use api::channel::{self, HANDSHAKE_HEADER, Handshake, PROTOCOL, ServerEnd};
use api::signature;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::call;
use super::request_log;
use crate::Server;
use crate::auth::pass::Pass;
use crate::auth::{AuthMethod, munge_credential};
use crate::error::ApiError;
use crate::listener::ConnectionSlot;
use connection::Connection;

/// After a restart all agents connect at once. Only so many wait for munged, so that the hooks hardly do.
static HANDSHAKES: Semaphore = Semaphore::const_new(8);
/// So many wait for that. Further ones are told to come back, since each costs memory and may give up meanwhile.
static QUEUE: Semaphore = Semaphore::const_new(1024);

/// An agent with a token needs no turn, so it goes on while munged hangs.
pub async fn turn_at_munged(
    headers: &HeaderMap,
) -> Result<Option<SemaphorePermit<'static>>, ApiError> {
    request_log::note_wait(channel::SILENCE_LIMIT);
    if munge_credential(headers).is_none() {
        return Ok(None);
    }
    let Ok(_place) = QUEUE.try_acquire() else {
        let why = "many other agents are connecting; try again in a moment";
        return Err(ApiError::TooOften(why.to_owned()));
    };
    Ok(HANDSHAKES.acquire().await.ok())
}

pub async fn connect(
    State(server): State<&'static Server>,
    mut request: Request,
) -> Result<Response, ApiError> {
    let _turn = turn_at_munged(request.headers()).await?;
    let (caller, method) = server.auth.identify(request.headers()).await?;
    request_log::note_caller(caller.uid);
    let pass = Pass::new(caller, &method, request.headers());
    let (end, handshake) = match shake_hands(server, &pass, &method, request.headers()) {
        Ok(accepted) => accepted,
        Err(error) => return Ok(call::refuse(&server.auth, &method, error).await),
    };

    let upgrade = hyper::upgrade::on(&mut request);
    let slot = request.extensions_mut().remove::<ConnectionSlot>();
    tokio::spawn(async move {
        let _slot = slot;
        if let Ok(stream) = upgrade.await {
            let connection = Connection::new(server, pass, TokioIo::new(stream), end);
            Box::pin(connection.serve()).await;
        }
    });

    let status = StatusCode::SWITCHING_PROTOCOLS;
    let headers = [
        (header::CONNECTION.as_str(), "upgrade"),
        (header::UPGRADE.as_str(), PROTOCOL),
        (HANDSHAKE_HEADER, &handshake),
    ];
    let response = (status, headers).into_response();
    let AuthMethod::Munge(credential, decoded) = method else {
        return Ok(response);
    };
    let digest = signature::of_reply(&credential, status.as_u16(), handshake.as_bytes());
    Ok(call::signed(&server.auth, response, digest, decoded.sender).await)
}

/// Also gives the server's half of the handshake.
fn shake_hands(
    server: &Server,
    pass: &Pass,
    method: &AuthMethod,
    headers: &HeaderMap,
) -> Result<(Box<ServerEnd>, String), ApiError> {
    let greeting = headers.get(HANDSHAKE_HEADER);
    let greeting = greeting.map_or(&[][..], |text| text.as_bytes());
    call::check_signature(method, channel::PATH, greeting)?;
    pass.check_daemon(&server.auth)?;
    if headers.get(header::UPGRADE).is_none_or(|it| it != PROTOCOL) {
        return Err(ApiError::BadRequest(format!(
            "this gpupowerd speaks only {PROTOCOL} with agents; run the same release on every machine"
        )));
    }
    let (cipher, handshake) = Handshake::answer(greeting)
        .map_err(|_| ApiError::BadRequest(format!("cannot understand {HANDSHAKE_HEADER}")))?;
    Ok((Box::new(ServerEnd::new(cipher)), handshake))
}
