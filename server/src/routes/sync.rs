//! Takes a node's report, and answers with its desired state.

use std::time::{Duration, Instant};

use api::calls::SyncNode;
use ledger::{Observation, views};
use libpower::protocol::sync::{DesiredState, NodeReport};
use libpower::text::{is_plain_name, quote};
use tokio::sync::oneshot;

use super::call::Reply;
use super::request_log;
use crate::Server;
use crate::auth::Caller;
use crate::error::ApiError;

pub const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// No report waits this long behind a single fit.
const BACKLOG: Duration = Duration::from_millis(400);

pub async fn from_hook(server: &Server, _: Caller, call: SyncNode) -> Reply<SyncNode> {
    let arrived = Instant::now();
    let wait = Duration::from_millis(call.wait_ms).min(LONGEST_WAIT);
    request_log::note_wait(wait);
    let (desired, news) = take_report(server, call.report, !wait.is_zero(), Duration::ZERO).await?;
    if let Some(news) = news
        && let Ok(Ok(newer)) = tokio::time::timeout_at((arrived + wait).into(), news).await
    {
        return Ok(newer);
    }
    Ok(desired)
}

pub fn check_name(node: &str) -> Result<(), ApiError> {
    if !is_plain_name(node) {
        return Err(ApiError::BadRequest(format!(
            "{} is not a node's name",
            quote(node)
        )));
    }
    Ok(())
}

/// Gives the desired state once the report is stored. If the node has that one already and `may_wait`, it also
/// gives a watch for the next. `queued` is how long the report has waited for its turn.
pub async fn take_report(
    server: &Server,
    mut report: NodeReport,
    may_wait: bool,
    queued: Duration,
) -> Result<(DesiredState, Option<oneshot::Receiver<DesiredState>>), ApiError> {
    check_name(&report.node)?;
    server.auth.cluster.drop_foreign_jobs(&mut report);
    let node = report.node.clone();
    let known = report.generation;
    let answer = server.engine.change_then(
        move |state, now| {
            state.store.check_report(&report)?;
            if queued > BACKLOG {
                state.ledger.observe(Observation::Backlog, now);
            }
            state.idle.observe(&report, now);
            let (ledger, store) = (&mut state.ledger, &state.store);
            Ok(ledger.take_report(report, now, |allocation| store.past_of(allocation))?)
        },
        move |state, ()| {
            let desired = views::desired_state(&state.ledger, &node);
            if !may_wait || desired.generation > known {
                return (desired, None);
            }
            let news = state.watch(node, desired.generation);
            (desired, Some(news))
        },
    );
    answer.await
}
