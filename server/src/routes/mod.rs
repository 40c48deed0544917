//! The API's routes. `api::calls` lists the calls, and `call` is what every one goes through.

pub mod accounts;
mod admin;
pub mod backup;
pub mod call;
mod gpus;
pub mod jobs;
pub mod metrics;
mod mig;
mod openapi;
pub mod request_log;
mod sync;
mod usage;
mod views;

use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

use call::{CallRoutes, Routes};

const HEALTH: &str = concat!(
    r#"{"ok":true,"version":""#,
    env!("CARGO_PKG_VERSION"),
    r#""}"#
);

pub fn routes() -> Routes {
    let health = get(async || ([(CONTENT_TYPE, "application/json")], HEALTH));
    Routes::new()
        .route("/v1/health", health)
        .merge(admin::routes())
        .merge(gpus::routes())
        .merge(jobs::routes())
        .merge(metrics::routes())
        .merge(mig::routes())
        .merge(openapi::routes())
        .merge(sync::routes())
        .merge(views::routes())
        .call(usage::report)
        .call(backup::start)
        .call(backup::read)
}
