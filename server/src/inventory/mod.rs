//! The calls about single GPUs: the inventory, assignments and partitioning.

use std::sync::Arc;

use axum::Router;

use crate::Server;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
}

pub fn start(_server: &Arc<Server>) {}
