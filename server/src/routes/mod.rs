//! The API's routes. `api::calls` lists the calls, and `call` is what every one goes through.

pub mod accounts;
mod admin;
pub mod backup;
mod budget;
pub mod call;
mod gpus;
pub mod jobs;
pub mod metrics;
mod mig;
mod openapi;
mod reading;
pub mod request_log;
mod sync;
mod usage;
mod views;

use api::calls::{Call, SyncAgent, SyncNode};
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};

use call::{CallRoutes, Routes};

const HEALTH: &str = concat!(
    r#"{"ok":true,"version":""#,
    env!("CARGO_PKG_VERSION"),
    r#""}"#
);

pub fn routes() -> Routes {
    let health = get(async || ([(CONTENT_TYPE, "application/json")], HEALTH));
    Routes::new()
        .route(api::leader::HEALTH_PATH, health)
        .route("/metrics", get(metrics::scrape))
        .route(openapi::PATH, get(openapi::serve))
        .route(SyncNode::PATH, post(sync::from_hook))
        .route(SyncAgent::PATH, post(sync::from_agent))
        .merge(admin::routes())
        .merge(budget::routes())
        .merge(views::routes())
        .call(gpus::find)
        .call(gpus::show)
        .call(gpus::assign)
        .call(gpus::unassign)
        .call(jobs::start)
        .call(jobs::end)
        .call(jobs::show)
        .call(jobs::list)
        .call(jobs::set)
        .call(mig::plan)
        .call(mig::set)
        .call(mig::show)
        .call(usage::report)
        .call(backup::start)
        .call(backup::read)
}
