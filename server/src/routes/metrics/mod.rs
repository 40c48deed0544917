//! `/metrics`. The ledger's thread only copies figures; the text is written elsewhere.

mod hook_times;
mod series;
mod text;

use std::net::SocketAddr;
use std::time::Duration;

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

/// The ledger is read in parts, so that it serves jobs and reports in between.
const NODES_PER_PART: usize = 2048;

/// One scrape at a time, so that many cannot fill the ledger's queue.
static SCRAPING: Mutex<()> = Mutex::const_new(());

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
        let (page, pause) = page(server, per_gpu, hides_jobs).await?;
        // Anyone on this machine may scrape, and must leave the ledger time for the hooks.
        tokio::time::sleep(pause).await;
        Ok::<_, ApiError>(page)
    });
    let page = work
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))?;
    Ok(([(header::CONTENT_TYPE, text::CONTENT_TYPE)], page.0))
}

/// Also gives the longest time for which it kept the ledger from other work.
async fn page(
    server: &'static Server,
    per_gpu: bool,
    hides_jobs: bool,
) -> Result<(Page, Duration), ApiError> {
    let cluster = server.engine.read_timed(|ledger, now| {
        let view = views::metrics::cluster(ledger, now);
        (view, views::node_count(ledger))
    });
    let ((mut view, node_count), mut longest_pause) = cluster.await?;
    let mut nodes = Vec::new();
    if per_gpu {
        for first in (0..node_count).step_by(NODES_PER_PART) {
            let part = server.engine.read_timed(move |ledger, now| {
                views::metrics::nodes(ledger, first, NODES_PER_PART, now)
            });
            let (part, pause) = part.await?;
            nodes.extend(part);
            longest_pause = longest_pause.max(pause);
        }
    }
    view.faults.extend(server.auth.faults());
    let page = blocking(move || {
        if hides_jobs {
            view.profiled_jobs.clear();
            for gpu in nodes.iter_mut().flat_map(|node| &mut node.gpus) {
                gpu.profiles = ProfileSet::default();
            }
        }
        let mut page = Page::default();
        series::cluster(&mut page, &view);
        lock(&server.hook_times).write(&mut page);
        let help = "The longest time for which this scrape kept the ledger from other work.";
        let seconds = longest_pause.as_secs_f64();
        page.gauge("gpupower_scrape_ledger_pause_seconds", help, seconds);
        if per_gpu {
            series::gpus(&mut page, &nodes);
        }
        page
    });
    Ok((page.await, longest_pause))
}
