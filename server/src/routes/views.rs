//! The calls that only read the cluster's state.

use std::time::{Duration, Instant};

use api::calls::{
    Call, GroupStatus, ListCuts, ListEvents, ListGpus, ListGroups, ListNodes, ListPools,
    ShowOperation, ShowStatus, ShowTopology,
};
use ledger::{Ledger, Refusal, views};
use libpower::units::Timestamp;

use super::call::{CallRoutes, Reply, Routes};
use super::request_log;
use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;

const LONGEST_WAIT: Duration = Duration::from_secs(120);
const OPERATION_POLL: Duration = Duration::from_millis(20);

pub fn routes() -> Routes {
    Routes::new()
        .merge(view(|ledger, ListGpus { nodes }, now| {
            views::gpus(ledger, nodes.as_deref(), now)
        }))
        .merge(view(|ledger, ListNodes { nodes }, now| {
            views::nodes(ledger, nodes.as_deref(), now)
        }))
        .merge(view(|ledger, ListCuts { domain }, now| {
            views::cuts(ledger, domain.as_deref(), now)
        }))
        .merge(view(|ledger, ListPools { only }, _| {
            views::pool_views(ledger, only.as_deref())
        }))
        .merge(view(|ledger, ListGroups { only_active }, _| {
            Ok(views::groups(ledger, only_active))
        }))
        .merge(view(|ledger, call: GroupStatus, _| {
            views::latest_operation(ledger, &call.group, call.operation_type.as_deref())
        }))
        .call(|server, _, ShowStatus {}| server.engine.read(views::status))
        .call(|server, _, ShowTopology {}| server.engine.read(views::topology_view))
        .call(show_operation)
        .call(|server, _, ListEvents { since_ms, limit }| {
            blocking(move || Ok(server.history.events(since_ms, limit)?))
        })
}

/// The route of a call that one look at the ledger answers.
fn view<C: Call>(view: fn(&Ledger, C, Timestamp) -> Result<C::Reply, Refusal>) -> Routes {
    Routes::new().call(move |server, _, call| async move {
        let engine = &server.engine;
        let reply = engine.read(move |ledger, now| view(ledger, call, now));
        Ok(reply.await??)
    })
}

async fn show_operation(server: &Server, _: Caller, call: ShowOperation) -> Reply<ShowOperation> {
    let wait = Duration::from_millis(call.wait_ms).min(LONGEST_WAIT);
    request_log::note_wait(wait);
    let deadline = Instant::now() + wait;
    let engine = &server.engine;
    loop {
        let id = call.id.clone();
        let operation = engine.read(move |ledger, _| views::operation(ledger, &id).cloned());
        let operation = operation.await??;
        if operation.completed || Instant::now() >= deadline {
            return Ok(operation);
        }
        tokio::time::sleep(OPERATION_POLL).await;
    }
}
