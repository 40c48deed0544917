//! The calls that only read the cluster's state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::calls::{
    GroupStatus, ListEvents, ListGpus, ListGroups, ListNodes, ListPools, ShowOperation, ShowStatus,
    ShowTopology,
};
use axum::Router;
use ledger::views;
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
                .read(move |ledger, now| views::gpus(ledger, nodes.as_deref(), now));
            Ok(views.await??)
        })
        .call(|server, _, ListNodes { nodes }| async move {
            let views = server
                .engine
                .read(move |ledger, now| views::nodes(ledger, nodes.as_deref(), now));
            Ok(views.await??)
        })
        .call(|server, _, ListPools { only }| async move {
            let views = server
                .engine
                .read(move |ledger, _| views::pool_views(ledger, only.as_deref()));
            Ok(views.await??)
        })
        .call(|server, _, ListGroups { only_active }| async move {
            let views = server
                .engine
                .read(move |ledger, _| views::groups(ledger, only_active));
            views.await
        })
        .call(|server, _, call: GroupStatus| async move {
            let operation = server.engine.read(move |ledger, _| {
                views::latest_operation(ledger, &call.group, call.operation_type.as_deref())
            });
            Ok(operation.await??)
        })
        .call(show_operation)
        .call(|server, _, ShowStatus {}| async move { server.engine.read(views::status).await })
        .call(|server, _, ShowTopology {}| async move {
            server.engine.read(views::topology_view).await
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
        let operation = server
            .engine
            .read(move |ledger, _| views::operation(ledger, &id).cloned());
        let operation = operation.await??;
        if operation.completed || Instant::now() >= deadline {
            return Ok(operation);
        }
        tokio::time::sleep(OPERATION_POLL).await;
    }
}
