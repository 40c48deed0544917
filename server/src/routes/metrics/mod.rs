//! `/metrics`. The ledger's thread only copies figures; the text is written elsewhere.

mod hook_times;
mod series;
mod text;

use std::net::SocketAddr;

use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, Uri, header};
use axum::response::IntoResponse;
use ledger::views;
use libpower::text::quote;
use tokio::sync::Mutex;

use crate::Server;
use crate::blocking::{blocking, lock};
use crate::error::ApiError;
use text::Page;

pub use hook_times::HookTimes;

/// The ledger is read in parts, so that it serves jobs and reports in between.
const NODES_PER_PART: usize = 2048;

/// One scrape at a time, so that many cannot take the threads that check credentials.
static SCRAPING: Mutex<()> = Mutex::const_new(());

pub async fn scrape(
    State(server): State<&'static Server>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<impl IntoResponse, ApiError> {
    server.auth.may_read_metrics(peer, &headers)?;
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
        page(server, per_gpu).await
    });
    let page = work
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))?;
    Ok(([(header::CONTENT_TYPE, text::CONTENT_TYPE)], page.0))
}

async fn page(server: &'static Server, per_gpu: bool) -> Result<Page, ApiError> {
    let cluster = server.engine.read_timed(|ledger, now| {
        let view = views::metrics::cluster(ledger, now);
        (view, views::node_count(ledger))
    });
    let ((view, node_count), mut longest_pause) = cluster.await?;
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
    let page = blocking(move || {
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
    Ok(page.await)
}
