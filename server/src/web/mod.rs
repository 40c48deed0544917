//! The web page.

use std::sync::Arc;

use axum::Router;

use crate::Server;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
}

pub fn start(_server: &Arc<Server>) {}

#[derive(Default)]
pub struct Web {}

/// Nothing, if the request claims no session.
pub fn session_user(
    _server: &Server,
    _headers: &axum::http::HeaderMap,
) -> Option<Result<u32, crate::engine::Fault>> {
    None
}
