//! The calls that only read the cluster's state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::calls::{
    GroupStatus, ListEvents, ListGpus, ListGroups, ListNodes, ListPools, ShowOperation, ShowStatus,
    ShowTopology,
};
use axum::Router;
use ledger::Ledger;
use libpower::protocol::operation::Operation;

use super::call::CallRoutes;
use super::request_log;
use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::error::ApiError;

const LONGEST_WAIT: Duration = Duration::from_secs(120);
const OPERATION_POLL: Duration = Duration::from_millis(20);

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .call(|server, _, ListGpus { nodes }| async move {
            let views = server
                .engine
                .read(move |ledger, _| ledger.gpu_views(nodes.as_deref()));
            Ok(views.await??)
        })
        .call(|server, _, ListNodes { nodes }| async move {
            let views = server
                .engine
                .read(move |ledger, now| ledger.node_views(nodes.as_deref(), now));
            Ok(views.await??)
        })
        .call(|server, _, ListPools { only }| async move {
            let views = server
                .engine
                .read(move |ledger, _| ledger.pool_views(only.as_deref()));
            Ok(views.await??)
        })
        .call(|server, _, ListGroups { only_active }| async move {
            let views = server
                .engine
                .read(move |ledger, _| ledger.group_views(only_active));
            views.await
        })
        .call(|server, _, call: GroupStatus| async move {
            let operation = server.engine.read(move |ledger, _| {
                ledger.latest_operation(&call.group, call.operation_type.as_deref())
            });
            Ok(operation.await??)
        })
        .call(show_operation)
        .call(|server, _, ShowStatus {}| async move { server.engine.read(Ledger::status).await })
        .call(|server, _, ShowTopology {}| async move {
            server.engine.read(Ledger::topology_view).await
        })
        .call(|server, _, ListEvents { since_ms, limit }| {
            blocking(move || Ok(server.history.events(since_ms, limit)?))
        })
}

async fn show_operation(
    server: Arc<Server>,
    _: Caller,
    ShowOperation { id, wait_ms }: ShowOperation,
) -> Result<Operation, ApiError> {
    let wait = Duration::from_millis(wait_ms).min(LONGEST_WAIT);
    request_log::note_wait(wait);
    let deadline = Instant::now() + wait;
    loop {
        let id = id.clone();
        let operation = server.engine.read(move |ledger, _| {
            if ledger.is_in_progress(&id) && Instant::now() < deadline {
                return None;
            }
            Some(ledger.operation(&id))
        });
        if let Some(operation) = operation.await? {
            return Ok(operation?);
        }
        tokio::time::sleep(OPERATION_POLL).await;
    }
}
