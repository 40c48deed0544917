//! `/metrics`.

use std::sync::Arc;

use axum::Router;

use crate::Server;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
}

#[derive(Default)]
pub struct Metrics {}

impl Metrics {
    /// `hook` is `prolog`, `epilog`, `prolog_slurmctld` or `epilog_slurmctld`.
    pub fn observe_hook(&self, _hook: &'static str, _took: std::time::Duration) {}
}
