//! The calls with which admins change groups, pools, nodes and the site.

use std::sync::Arc;
use std::time::Duration;

use api::calls::{
    ChangeGroup, ChangePools, CutDomain, ForgetNodes, ReloadTopology, ResetDomain, SetGpuPolicy,
    SetMode, SetNodes, SetSteering,
};
use axum::Router;
use host::config::Config;
use host::system::user_name;
use ledger::{Actor, Ledger, Refusal};
use libpower::pool::PoolChange;
use libpower::protocol::operation::Operation;
use libpower::protocol::status::TopologyView;

use super::accounts;
use super::call::CallRoutes;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::error::ApiError;
use crate::{Server, read_topology};

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .call(|server, caller, call: ChangeGroup| {
            govern(server, caller, move |ledger, actor| {
                ledger.change_group(&call.group, call.change, call.terms, actor)
            })
        })
        .call(|server, caller, SetGpuPolicy { policies, dry_run }| {
            govern(server, caller, move |ledger, actor| {
                ledger.set_gpu_policy(&policies, dry_run, actor)
            })
        })
        .call(reload_topology)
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
}

/// Makes a change, which the events record under the caller's name.
pub async fn act<T: Send + 'static>(
    server: Arc<Server>,
    caller: Caller,
    action: impl FnOnce(&mut Ledger, Actor) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, ApiError> {
    let name = blocking(move || user_name(caller.uid)).await;
    server
        .engine
        .change(move |state, now| Ok(action(&mut state.ledger, Actor { name: &name, now })?))
        .await
}

/// Like `act`, for a change of limits or profiles. It is refused under DPS, which owns them.
pub async fn govern<T: Send + 'static>(
    server: Arc<Server>,
    caller: Caller,
    action: impl FnOnce(&mut Ledger, Actor) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, ApiError> {
    if server.config.dps.is_some() {
        let why = "DPS owns the limits and profiles on this cluster ([dps] in gpupower.toml); \
                   make this change with dpsctl";
        return Err(Refusal(why.to_owned()).into());
    }
    act(server, caller, action).await
}

async fn change_pools(
    server: Arc<Server>,
    caller: Caller,
    ChangePools { change }: ChangePools,
) -> Result<Operation, ApiError> {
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

async fn reload_topology(
    server: Arc<Server>,
    caller: Caller,
    _: ReloadTopology,
) -> Result<TopologyView, ApiError> {
    // The config is read again for the topology's path, so that a first budget needs no restart.
    let path = server.config.path.clone();
    let topology = blocking(move || {
        let config =
            Config::load_ignoring_environment(Some(&path)).map_err(|error| error.to_string())?;
        read_topology(&config).map_err(|error| error.to_string())
    })
    .await
    .map_err(|why| Refusal(format!("{why}\nThe old topology stays in force")))?;
    act(Arc::clone(&server), caller, |ledger, actor| {
        ledger.set_topology(topology, actor);
        Ok(())
    })
    .await?;
    server.engine.read(Ledger::topology_view).await
}
