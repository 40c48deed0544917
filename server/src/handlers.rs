//! The routes, and the calls that only hand over to the ledger.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::calls::{
    ChangeGroup, ChangePools, CutDomain, ForgetNodes, GroupStatus, ListEvents, ListGpus,
    ListGroups, ListNodes, ListPools, ReloadTopology, ResetDomain, SetGpuPolicy, SetMode, SetNodes,
    SetSteering, ShowOperation, ShowStatus, ShowTopology, SyncNode,
};
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use host::config::Config;
use host::system::user_name;
use ledger::{Actor, Ledger, Refusal};
use libpower::pool::PoolChange;
use libpower::protocol::operation::Operation;
use libpower::protocol::status::TopologyView;
use libpower::protocol::sync::DesiredState;
use libpower::text::{is_plain_name, quote};

use crate::engine::{Fault, State};
use crate::http::{Caller, Routes, Turn, blocking};
use crate::{Server, accounts, read_topology};

const LONGEST_WAIT: Duration = Duration::from_secs(120);
const OPERATION_POLL: Duration = Duration::from_millis(20);
const HEALTH: &str = concat!(
    r#"{"ok":true,"version":""#,
    env!("CARGO_PKG_VERSION"),
    r#""}"#
);

pub fn router(server: Arc<Server>) -> Router {
    Router::new()
        .route(
            "/v1/health",
            get(async || ([(CONTENT_TYPE, "application/json")], HEALTH)),
        )
        .merge(crate::inventory::routes())
        .merge(crate::jobs::routes())
        .merge(crate::metrics::routes())
        .merge(crate::openapi::routes())
        .merge(crate::web::routes())
        .reports(sync)
        .call(crate::usage::report)
        .call(crate::backup::start)
        .call(crate::backup::read)
        .call(|server, _, ListGpus { nodes }| async move {
            Ok(server
                .engine
                .read(move |ledger, _| ledger.gpu_views(nodes.as_deref()))
                .await??)
        })
        .call(|server, _, ListNodes { nodes }| async move {
            Ok(server
                .engine
                .read(move |ledger, now| ledger.node_views(nodes.as_deref(), now))
                .await??)
        })
        .call(|server, _, ListGroups { only_active }| async move {
            server
                .engine
                .read(move |ledger, _| ledger.group_views(only_active))
                .await
        })
        .call(
            |server,
             _,
             GroupStatus {
                 group,
                 operation_type,
             }| async move {
                Ok(server
                    .engine
                    .read(move |ledger, _| {
                        ledger.latest_operation(&group, operation_type.as_deref())
                    })
                    .await??)
            },
        )
        .call(show_operation)
        .call(|server, _, ShowStatus {}| async move { server.engine.read(Ledger::status).await })
        .call(|server, _, ShowTopology {}| async move {
            server.engine.read(Ledger::topology_view).await
        })
        .call(|server, _, ListEvents { since_ms, limit }| {
            blocking(move || Ok(server.history.events(since_ms, limit)?))
        })
        .call(
            |server,
             caller,
             ChangeGroup {
                 group,
                 change,
                 terms,
             }| {
                govern(server, caller, move |ledger, actor| {
                    ledger.change_group(&group, change, terms, actor)
                })
            },
        )
        .call(|server, caller, SetGpuPolicy { policies, dry_run }| {
            govern(server, caller, move |ledger, actor| {
                ledger.set_gpu_policy(&policies, dry_run, actor)
            })
        })
        .call(reload_topology)
        .call(|server, _, ListPools { only }| async move {
            Ok(server
                .engine
                .read(move |ledger, _| ledger.pool_views(only.as_deref()))
                .await??)
        })
        .call(change_pools)
        .call(|server, caller, SetNodes { nodes, change }| {
            govern(server, caller, move |ledger, actor| {
                ledger.set_nodes(&nodes, change, actor)
            })
        })
        .call(|server, caller, CutDomain { cut, dry_run }| {
            govern(server, caller, move |ledger, actor| {
                ledger.cut_domain(cut, dry_run, actor)
            })
        })
        .call(|server, caller, ResetDomain { domain, dry_run }| {
            act(server, caller, move |ledger, actor| {
                ledger.reset_domain(&domain, dry_run, actor)
            })
        })
        .call(|server, caller, SetMode { mode, nodes }| {
            govern(server, caller, move |ledger, actor| {
                ledger.set_mode(mode, nodes.as_deref(), actor)
            })
        })
        .call(|server, caller, SetSteering { on }| {
            act(server, caller, move |ledger, actor| {
                ledger.set_steering(on, actor)
            })
        })
        .call(|server, caller, ForgetNodes { nodes }| {
            act(server, caller, move |ledger, actor| {
                ledger.forget_nodes(&nodes, actor)
            })
        })
        .with_state(server)
}

/// An admin's change, logged under their name.
pub async fn act<T: Send + 'static>(
    server: Arc<Server>,
    caller: Caller,
    action: impl FnOnce(&mut Ledger, Actor) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Fault> {
    let name = blocking(move || user_name(caller.uid)).await;
    server
        .engine
        .change(move |state, now| Ok(action(&mut state.ledger, Actor { name: &name, now })?))
        .await
}

/// A change of limits or profiles, which under DPS no node would carry out.
pub async fn govern<T: Send + 'static>(
    server: Arc<Server>,
    caller: Caller,
    action: impl FnOnce(&mut Ledger, Actor) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Fault> {
    if server.config.dps.is_some() {
        return Err(Refusal("DPS owns the limits and profiles on this cluster ([dps] in gpupower.toml); make this change with dpsctl".to_owned()).into());
    }
    act(server, caller, action).await
}

fn bounded(wait_ms: u64) -> Duration {
    Duration::from_millis(wait_ms).min(LONGEST_WAIT)
}

async fn sync(
    server: Arc<Server>,
    turn: Turn,
    SyncNode { report, wait_ms }: SyncNode,
) -> Result<DesiredState, Fault> {
    if !is_plain_name(&report.node) {
        return Err(Fault::BadRequest(format!(
            "{} is not a node's name",
            quote(&report.node)
        )));
    }
    let (node, known) = (report.node.clone(), report.generation);
    let take = move |State {
                         ledger,
                         store,
                         idle,
                         ..
                     }: &mut State,
                     now| {
        idle.observe(&report, now);
        Ok(ledger.take_report(report, now, |allocation| store.past_of(allocation))?)
    };
    let answer = move |state: &mut State, ()| {
        let desired = state.ledger.desired(&node);
        let news = (wait_ms > 0 && desired.generation <= known)
            .then(|| state.watch(node, desired.generation));
        (desired, news)
    };
    let answered = server.engine.change_then(take, answer).await?;
    let wait = bounded(wait_ms).saturating_sub(turn.arrived.elapsed());
    drop(turn);
    match answered {
        (desired, Some(news)) => Ok(tokio::time::timeout(wait, news)
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or(desired)),
        (desired, None) => Ok(desired),
    }
}

async fn change_pools(
    server: Arc<Server>,
    caller: Caller,
    ChangePools { change }: ChangePools,
) -> Result<Operation, Fault> {
    if matches!(
        change,
        PoolChange::Bind { .. } | PoolChange::SetDefaults { .. }
    ) {
        accounts::refresh(&server, Duration::ZERO).await?;
    }
    act(server, caller, move |ledger, actor| {
        ledger.change_pools(change, actor)
    })
    .await
}

async fn show_operation(
    server: Arc<Server>,
    _: Caller,
    ShowOperation { id, wait_ms }: ShowOperation,
) -> Result<Operation, Fault> {
    let deadline = Instant::now() + bounded(wait_ms);
    loop {
        let id = id.clone();
        let if_ready = move |ledger: &Ledger, _| {
            (!ledger.is_in_progress(&id) || Instant::now() >= deadline)
                .then(|| ledger.operation(&id))
        };
        if let Some(operation) = server.engine.read(if_ready).await? {
            return Ok(operation?);
        }
        tokio::time::sleep(OPERATION_POLL).await;
    }
}

async fn reload_topology(
    server: Arc<Server>,
    caller: Caller,
    _: ReloadTopology,
) -> Result<TopologyView, Fault> {
    // The config is read again for the topology's name alone, so that a budget can be turned on without a restart.
    let path = server.config.path.clone();
    let read = move || {
        let config =
            Config::load_ignoring_environment(Some(&path)).map_err(|error| error.to_string())?;
        read_topology(&config).map_err(|error| error.to_string())
    };
    let topology = blocking(read)
        .await
        .map_err(|why| Refusal(format!("{why}\nThe old topology stays in force")))?;
    let adopt = |ledger: &mut Ledger, actor: Actor| {
        ledger.set_topology(topology, actor);
        Ok(())
    };
    act(Arc::clone(&server), caller, adopt).await?;
    server.engine.read(Ledger::topology_view).await
}
