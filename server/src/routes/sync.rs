//! Takes a node's report, and answers with its desired state.

use std::time::{Duration, Instant};

use api::calls::{SyncAgent, SyncNode};
use axum::extract::{Request, State};
use axum::response::Response;
use ledger::views;
use libpower::protocol::sync::DesiredState;
use libpower::text::{is_plain_name, quote};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::call::serve;
use super::request_log;
use crate::Server;
use crate::auth::munge_credential;
use crate::error::ApiError;

const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// Limits the agents' reports in progress, so that a burst waits unread and holds up no hook.
static AGENT_REPORTS: Semaphore = Semaphore::const_new(32);
/// Agents with tokens have their own, so that they go on while munged hangs.
static TOKEN_AGENT_REPORTS: Semaphore = Semaphore::const_new(32);

pub async fn from_hook(State(server): State<&'static Server>, request: Request) -> Response {
    let arrived = Instant::now();
    serve(server, request, |server, _, call| {
        sync(server, call, arrived, None)
    })
    .await
}

pub async fn from_agent(State(server): State<&'static Server>, request: Request) -> Response {
    let arrived = Instant::now();
    let reports = match munge_credential(request.headers()) {
        Some(_) => &AGENT_REPORTS,
        None => &TOKEN_AGENT_REPORTS,
    };
    let permit = reports.acquire().await.ok();
    serve(server, request, |server, _, call: SyncAgent| {
        sync(server, call.sync, arrived, permit)
    })
    .await
}

async fn sync(
    server: &Server,
    SyncNode {
        mut report,
        wait_ms,
    }: SyncNode,
    arrived: Instant,
    permit: Option<SemaphorePermit<'static>>,
) -> Result<DesiredState, ApiError> {
    if !is_plain_name(&report.node) {
        let why = format!("{} is not a node's name", quote(&report.node));
        return Err(ApiError::BadRequest(why));
    }
    server.auth.cluster.drop_foreign_jobs(&mut report);
    let wait = Duration::from_millis(wait_ms).min(LONGEST_WAIT);
    request_log::note_wait(wait);
    let node = report.node.clone();
    let known = report.generation;
    let answer = server.engine.change_then(
        move |state, now| {
            state.store.check_report(&report)?;
            state.idle.observe(&report, now);
            let (ledger, store) = (&mut state.ledger, &state.store);
            Ok(ledger.take_report(report, now, |allocation| store.past_of(allocation))?)
        },
        move |state, ()| {
            let desired = views::desired_state(&state.ledger, &node);
            if wait.is_zero() || desired.generation > known {
                return (desired, None);
            }
            let newer = state.watch(node, desired.generation);
            (desired, Some(newer))
        },
    );
    let (desired, newer) = answer.await?;
    // The report is stored, so another agent may go on while this one waits.
    drop(permit);
    let time_left = wait.saturating_sub(arrived.elapsed());
    if let Some(newer) = newer
        && let Ok(Ok(newer)) = tokio::time::timeout(time_left, newer).await
    {
        return Ok(newer);
    }
    Ok(desired)
}
