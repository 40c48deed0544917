//! The calls that only read the cluster's state.

use std::time::{Duration, Instant};

use api::calls::{
    Call, GroupStatus, ListCuts, ListEvents, ListGpus, ListGroups, ListNodes, ListPools,
    ShowConfig, ShowOperation, ShowStatus, ShowTopology,
};
use ledger::{Ledger, Refusal, views};
use libpower::privacy::{Privacy, jobs_named_in};
use libpower::protocol::gpus::{GpuView, NodeView};
use libpower::protocol::operation::Operation;
use libpower::text::quote;
use libpower::units::Timestamp;

use super::call::{CallRoutes, Reply, Routes};
use super::{reading, request_log};
use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::tasks::config_watch;

const LONGEST_WAIT: Duration = Duration::from_secs(120);

pub fn routes() -> Routes {
    Routes::new()
        .merge(view(list_gpus))
        .merge(view(list_nodes))
        .merge(view(|ledger, ListCuts { domain }, _, now| {
            views::cuts(ledger, domain.as_deref(), now)
        }))
        .merge(view(|ledger, ListPools { only }, privacy, _| {
            views::pool_views(ledger, only.as_deref(), &privacy)
        }))
        .merge(view(|ledger, ListGroups { only_active }, privacy, _| {
            let mut groups = views::groups(ledger, only_active);
            groups.retain(|group| !group.job_id.is_some_and(|job| privacy.hides(job)));
            Ok(groups)
        }))
        .merge(view(group_status))
        .call(show_status)
        .call(|server, _, ShowConfig {}| async move {
            config_watch::look_now(server).await;
            server.engine.read(|ledger, _| views::config(ledger)).await
        })
        .call(|server, _, ShowTopology {}| server.engine.read(views::topology_view))
        .call(show_operation)
        .call(list_events)
}

type View<C> = fn(&Ledger, C, Privacy, Timestamp) -> Result<<C as Call>::Reply, Refusal>;

/// The route of a call that one look at the ledger answers.
fn view<C: Call>(view: View<C>) -> Routes {
    Routes::new().call(move |server, caller, call| {
        reading::read(server, caller, move |ledger, privacy, now| {
            view(ledger, call, privacy, now)
        })
    })
}

fn list_gpus(
    ledger: &Ledger,
    call: ListGpus,
    privacy: Privacy,
    now: Timestamp,
) -> Result<Vec<GpuView>, Refusal> {
    let mut gpus = views::gpus(ledger, call.nodes.as_deref(), now)?;
    for gpu in &mut gpus {
        privacy.redact_gpu(gpu);
    }
    Ok(gpus)
}

fn list_nodes(
    ledger: &Ledger,
    call: ListNodes,
    privacy: Privacy,
    now: Timestamp,
) -> Result<Vec<NodeView>, Refusal> {
    let mut nodes = views::nodes(ledger, call.nodes.as_deref(), now)?;
    for problem in nodes.iter_mut().flat_map(|node| &mut node.problem) {
        privacy.redact_text(problem);
    }
    Ok(nodes)
}

fn group_status(
    ledger: &Ledger,
    call: GroupStatus,
    privacy: Privacy,
    _: Timestamp,
) -> Result<Operation, Refusal> {
    // The answer is the same whether or not there is such a job.
    if privacy.hides_text(&call.group) {
        let group = quote(&call.group);
        return Err(Refusal(format!(
            "none of your running jobs has the resource group {group}"
        )));
    }
    let mut operation =
        views::latest_operation(ledger, &call.group, call.operation_type.as_deref())?;
    privacy.redact_operation(&mut operation);
    Ok(operation)
}

async fn show_status(server: &'static Server, caller: Caller, _: ShowStatus) -> Reply<ShowStatus> {
    config_watch::look_now(server).await;
    let faults = [server.auth.faults(), server.queue.faults().await].concat();
    let status = reading::read(server, caller, |ledger, privacy, now| {
        let mut status = views::status(ledger, now);
        status.healthy &= faults.is_empty();
        status.faults.extend(faults);
        privacy.redact_status(&mut status);
        Ok(status)
    });
    status.await
}

async fn list_events(
    server: &'static Server,
    caller: Caller,
    call: ListEvents,
) -> Reply<ListEvents> {
    let confined = server.auth.confined_uid(caller);
    let events = blocking(move || {
        let mut events = server
            .history
            .events(call.since_ms, call.before_id, call.limit)?;
        if let Some(uid) = confined {
            let named = events.iter().flat_map(|event| jobs_named_in(&event.what));
            let privacy = server.history.privacy_of(uid, named.collect())?;
            for event in &mut events {
                privacy.redact_event(event);
            }
        }
        Ok(events)
    });
    events.await
}

async fn show_operation(
    server: &Server,
    caller: Caller,
    call: ShowOperation,
) -> Reply<ShowOperation> {
    let wait = Duration::from_millis(call.wait_ms).min(LONGEST_WAIT);
    request_log::note_wait(wait);
    let id = call.id.clone();
    let is_open =
        move |ledger: &Ledger| views::operation(ledger, &id).is_ok_and(|it| !it.completed);
    server
        .engine
        .wait_while(is_open, Some(Instant::now() + wait))
        .await?;
    let operation = reading::read(server, caller, move |ledger, privacy, _| {
        let mut operation = views::operation(ledger, &call.id)?.clone();
        privacy.redact_operation(&mut operation);
        Ok(operation)
    });
    operation.await
}
