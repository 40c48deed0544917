//! The API's routes. `api::calls` lists the calls, and `call` is what every one goes through.

pub mod accounts;
pub mod admin;
mod agents;
pub mod backup;
mod budget;
pub mod call;
mod gpus;
mod jobs;
pub mod metrics;
mod mig;
mod openapi;
mod outdated;
pub mod reading;
pub mod request_log;
pub mod runs;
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
        .route(api::leader::HEALTH_PATH, health)
        .route("/metrics", get(metrics::scrape))
        .route(openapi::PATH, get(openapi::serve))
        .route(api::channel::PATH, get(agents::connect))
        .call(sync::from_hook)
        .merge(outdated::routes())
        .merge(admin::routes())
        .merge(budget::routes())
        .merge(views::routes())
        .call(gpus::find)
        .call(gpus::show)
        .call(gpus::assign)
        .call(gpus::unassign)
        .call(jobs::start)
        .call(jobs::end)
        .call(runs::show)
        .call(runs::list)
        .call(runs::list_of_job)
        .call(runs::close)
        .call(jobs::set)
        .call(mig::plan)
        .call(mig::set)
        .call(mig::show)
        .call(usage::report)
        .call(usage::pilot)
        .call(usage::compare)
        .call(backup::start)
        .call(backup::read)
}
