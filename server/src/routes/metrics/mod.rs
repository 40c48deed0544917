//! `/metrics`.

mod hook_times;
mod series;
mod text;

use std::net::SocketAddr;

use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, Uri, header};
use axum::response::IntoResponse;
use ledger::views;
use libpower::profile::ProfileSet;
use libpower::text::quote;
use tokio::sync::Mutex;

use crate::Server;
use crate::blocking::{blocking, lock};
use crate::error::ApiError;
use text::Page;

pub use hook_times::HookTimes;

/// One scrape at a time, since each takes a core for a while on a large site.
static SCRAPING: Mutex<()> = Mutex::const_new(());

const LEADER: (&str, &str) = (
    "gpupower_leader",
    "1 on the server that leads, and 0 on a standby.",
);

pub async fn of_standby() -> impl IntoResponse {
    let mut page = Page::default();
    page.gauge(LEADER.0, LEADER.1, 0);
    ([(header::CONTENT_TYPE, text::CONTENT_TYPE)], page.0)
}

pub async fn scrape(
    State(server): State<&'static Server>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<impl IntoResponse, ApiError> {
    server.auth.may_read_metrics(peer, &headers)?;
    let hides_jobs = server.auth.cluster.has_private_jobs()
        && server.auth.may_read_all_metrics(&headers).is_err();
    let per_gpu = match uri.query().unwrap_or_default() {
        "" | "per_gpu=true" => true,
        "per_gpu=false" => false,
        other => {
            let other = quote(other);
            let why = format!("unknown parameter {other}; /metrics takes only per_gpu=false");
            return Err(ApiError::BadRequest(why));
        }
    };
    let guard = SCRAPING.lock().await;
    // A task of its own keeps the lock until the work is done, even if the client hangs up.
    let work = tokio::spawn(async move {
        let _guard = guard;
        page(server, per_gpu, hides_jobs).await
    });
    let page = work
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))?;
    Ok(([(header::CONTENT_TYPE, text::CONTENT_TYPE)], page.0))
}

async fn page(server: &'static Server, per_gpu: bool, hides_jobs: bool) -> Result<Page, ApiError> {
    let (ledger, now, pause) = server.engine.snapshot().await?;
    let page = blocking(move || {
        let mut view = views::metrics::cluster(&ledger, now);
        view.faults.extend(server.auth.faults());
        let mut nodes = Vec::new();
        if per_gpu {
            nodes = views::metrics::nodes(&ledger, now);
        }
        drop(ledger);
        if hides_jobs {
            view.profiled_jobs.clear();
            view.idle_jobs.clear();
            for gpu in nodes.iter_mut().flat_map(|node| &mut node.gpus) {
                gpu.profiles = ProfileSet::default();
            }
        }
        let mut page = Page::default();
        page.gauge(LEADER.0, LEADER.1, 1);
        series::cluster(&mut page, &view);
        lock(&server.hook_times).write(&mut page);
        let help = "The time for which this scrape kept the ledger from other work.";
        let seconds = pause.as_secs_f64();
        page.gauge("gpupower_scrape_ledger_pause_seconds", help, seconds);
        if per_gpu {
            series::gpus(&mut page, &nodes);
        }
        page
    });
    Ok(page.await)
}
