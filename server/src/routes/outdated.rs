//! The paths on which nodes of 0.1.0 report. Their reports are refused, which is an outage to them: they keep
//! their limits and their outbox. `status` names them.

use std::time::Duration;

use api::calls::{Access, Call};
use axum::extract::{Request, State};
use axum::response::Response;
use axum::routing::post;
use ledger::{Observation, Refusal};
use serde::{Deserialize, Serialize};

use super::agents::turn_at_munged;
use super::call::{CallRoutes, Routes, serve};
use super::sync::check_name;
use crate::Server;
use crate::error::ApiError;

/// An agent comes back within a second or two of a refusal, which is too often on a large site.
const AGENT_PAUSE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Sender {
    node: String,
}

#[derive(Serialize, Deserialize)]
struct FromHook {
    report: Sender,
}

#[derive(Serialize, Deserialize)]
struct FromAgent {
    sync: FromHook,
}

impl Call for FromHook {
    const PATH: &str = "/v1/sync";
    const ACCESS: Access = Access::Daemon;
    type Reply = ();
}

impl Call for FromAgent {
    const PATH: &str = "/v1/sync/agent";
    const ACCESS: Access = Access::Daemon;
    type Reply = ();
}

pub fn routes() -> Routes {
    Routes::new()
        .call(|server, _, call: FromHook| refuse(server, call.report.node))
        .route(FromAgent::PATH, post(from_agent))
}

async fn from_agent(
    State(server): State<&'static Server>,
    request: Request,
) -> Result<Response, ApiError> {
    let turn = turn_at_munged(request.headers()).await?;
    let response = serve(server, request, async |server, _, call: FromAgent| {
        drop(turn);
        let refusal = refuse(server, call.sync.report.node).await;
        tokio::time::sleep(AGENT_PAUSE).await;
        refusal
    });
    Ok(response.await)
}

async fn refuse(server: &Server, node: String) -> Result<(), ApiError> {
    check_name(&node)?;
    let why = format!(
        "{node} runs an earlier release of gpupower than gpupowerd, and keeps its limits and its \
         records until you upgrade it"
    );
    let observation = Observation::OutdatedNode(node);
    server.engine.observe(observation).await?;
    Err(Refusal(why).into())
}
