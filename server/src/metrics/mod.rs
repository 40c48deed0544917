//! `/metrics`. The ledger's thread only copies figures; the text is written elsewhere.

mod hook_times;
mod series;
mod text;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, State};
use axum::http::{HeaderMap, Uri, header};
use axum::response::IntoResponse;
use axum::routing::get;
use ledger::Ledger;
use libpower::text::quote;
use libpower::units::Timestamp;

use crate::Server;
use crate::engine::Fault;
use crate::http::blocking;
use crate::listener::Peer;
use hook_times::HookTimes;
use text::Page;

/// Jobs and reports get their turns between two parts.
const NODES_PER_PART: usize = 2048;

pub fn routes() -> Router<Arc<Server>> {
    Router::new().route("/metrics", get(scrape))
}

#[derive(Default)]
pub struct Metrics {
    hook_times: Mutex<HookTimes>,
    /// One scrape at a time, so that many cannot take the threads that check credentials.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Metrics {
    /// `hook` is `prolog`, `epilog`, `prolog_slurmctld` or `epilog_slurmctld`.
    pub fn observe_hook(&self, hook: &'static str, took: Duration) {
        self.hook_times().observe(hook, took);
    }

    fn hook_times(&self) -> MutexGuard<'_, HookTimes> {
        (self.hook_times.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

async fn scrape(
    State(server): State<Arc<Server>>,
    ConnectInfo(peer): ConnectInfo<Peer>,
    uri: Uri,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Fault> {
    crate::access::may_read_metrics(&server, peer, &headers)?;
    let per_gpu = match uri.query().unwrap_or_default() {
        "" | "per_gpu=true" => true,
        "per_gpu=false" => false,
        other => {
            return Err(Fault::BadRequest(format!(
                "unknown parameter {}; /metrics takes only per_gpu=false",
                quote(other)
            )));
        }
    };
    let turn = Arc::clone(&server.metrics.turn).lock_owned().await;
    // A task of its own keeps the turn until the work is done, even if the client hangs up.
    let work = tokio::spawn(async move {
        let _turn = turn;
        page(server, per_gpu).await
    });
    let page = (work.await).unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error)))?;
    Ok(([(header::CONTENT_TYPE, text::CONTENT_TYPE)], page.0))
}

/// Reads the ledger, and raises `longest` to the time for which that held its thread.
async fn copy<T: Send + 'static>(
    server: &Server,
    longest: &mut Duration,
    read: impl FnOnce(&Ledger, Timestamp) -> T + Send + 'static,
) -> Result<T, Fault> {
    let (copy, took) = server.engine.read_timed(read).await?;
    *longest = took.max(*longest);
    Ok(copy)
}

async fn page(server: Arc<Server>, per_gpu: bool) -> Result<Page, Fault> {
    let mut longest = Duration::ZERO;
    let whole = |ledger: &Ledger, now| (ledger.metrics(now), ledger.node_count());
    let (view, node_count) = copy(&server, &mut longest, whole).await?;
    let mut nodes = Vec::new();
    for first in (0..node_count).step_by(NODES_PER_PART).filter(|_| per_gpu) {
        let part = move |ledger: &Ledger, now| ledger.node_metrics(first, NODES_PER_PART, now);
        nodes.extend(copy(&server, &mut longest, part).await?);
    }
    let write = move || {
        let mut page = Page::default();
        series::cluster(&mut page, &view);
        server.metrics.hook_times().write(&mut page);
        page.gauge(
            "gpupower_scrape_ledger_pause_seconds",
            "The longest time for which this scrape kept the ledger from other work.",
            longest.as_secs_f64(),
        );
        if per_gpu {
            series::gpus(&mut page, &nodes);
        }
        page
    };
    Ok(blocking(write).await)
}
