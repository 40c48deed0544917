//! Logs one line for each request.
//!
//! A line holds nothing that the client wrote except the method. Headers, bodies and query strings
//! can hold secrets, and so can a path that is not a route, such as a mangled login link.

use std::cell::Cell;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::extract::{ConnectInfo, MatchedPath, Request};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use crate::blocking::lock;

/// A hook gives up on the server after two seconds.
const SLOW: Duration = Duration::from_secs(1);

/// While the store fails, so does every node's report.
const FAILURE_PAUSE: Duration = Duration::from_secs(60);

static LAST_WARNED_FAILURE: Mutex<Option<Instant>> = Mutex::new(None);

tokio::task_local! {
    static CURRENT: RequestRecord;
}

/// It is logged when it is dropped, so a request whose client hangs up gets its line too.
struct RequestRecord {
    method: Method,
    route: Option<MatchedPath>,
    peer: SocketAddr,
    arrived: Instant,
    uid: Cell<Option<u32>>,
    is_long_poll: Cell<bool>,
    status: Cell<Option<StatusCode>>,
}

/// The middleware around every route.
pub async fn log_request(
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let record = RequestRecord {
        method: request.method().clone(),
        route: request.extensions().get().cloned(),
        peer,
        arrived: Instant::now(),
        uid: Cell::new(None),
        is_long_poll: Cell::new(false),
        status: Cell::new(None),
    };
    let handled = CURRENT.scope(record, async {
        let response = next.run(request).await;
        CURRENT.with(|record| record.status.set(Some(response.status())));
        response
    });
    handled.await
}

pub fn note_caller(uid: u32) {
    CURRENT.try_with(|record| record.uid.set(Some(uid))).ok();
}

/// Says that the request may wait this long on purpose. One that may wait is never logged as slow.
pub fn note_wait(wait: Duration) {
    let noted = CURRENT.try_with(|record| record.is_long_poll.set(!wait.is_zero()));
    noted.ok();
}

impl Drop for RequestRecord {
    fn drop(&mut self) {
        let duration = self.arrived.elapsed();
        let status = self.status.get();
        let has_failed = status.is_some_and(|status| status.is_server_error());
        if has_failed && is_first_failure_for_a_while() {
            tracing::warn!("failed request {}", self.describe(duration));
        } else if !has_failed && duration >= SLOW && !self.is_long_poll.get() {
            tracing::warn!("slow request {}", self.describe(duration));
        } else {
            tracing::debug!("request {}", self.describe(duration));
        }
    }
}

fn is_first_failure_for_a_while() -> bool {
    let mut last = lock(&LAST_WARNED_FAILURE);
    if last.is_some_and(|last| last.elapsed() < FAILURE_PAUSE) {
        return false;
    }
    *last = Some(Instant::now());
    true
}

impl RequestRecord {
    fn describe(&self, duration: Duration) -> String {
        let (uid, status) = (self.uid.get(), self.status.get());
        format!(
            "method={} path={} peer={} uid={} status={} duration_ms={:.1}",
            self.method,
            self.route.as_ref().map_or("unknown", MatchedPath::as_str),
            self.peer.ip().to_canonical(),
            uid.map_or("none".to_owned(), |uid| uid.to_string()),
            status.as_ref().map_or("none", StatusCode::as_str),
            duration.as_secs_f64() * 1000.0,
        )
    }
}
