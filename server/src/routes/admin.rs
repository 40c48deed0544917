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
use ledger::{Actor, AdminCommand, Ledger, Refusal, views};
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
            let ChangeGroup {
                group: name,
                change,
                terms,
            } = call;
            apply(
                server,
                caller,
                AdminCommand::ChangeGroup {
                    name,
                    change,
                    terms,
                },
            )
        })
        .call(|server, caller, SetGpuPolicy { policies, dry_run }| {
            apply(
                server,
                caller,
                AdminCommand::SetGpuPolicy { policies, dry_run },
            )
        })
        .call(reload_topology)
        .call(change_pools)
        .call(|server, caller, SetNodes { nodes, change }| {
            apply(server, caller, AdminCommand::SetNodes { nodes, change })
        })
        .call(|server, caller, CutDomain { cut, dry_run }| {
            apply(server, caller, AdminCommand::CutDomain { cut, dry_run })
        })
        .call(|server, caller, ResetDomain { domain, dry_run }| {
            apply(
                server,
                caller,
                AdminCommand::ResetDomain { domain, dry_run },
            )
        })
        .call(|server, caller, SetMode { mode, nodes }| {
            apply(server, caller, AdminCommand::SetMode { mode, nodes })
        })
        .call(|server, caller, SetSteering { on }| {
            apply(server, caller, AdminCommand::SetSteering { on })
        })
        .call(|server, caller, ForgetNodes { nodes }| {
            apply(server, caller, AdminCommand::ForgetNodes { nodes })
        })
}

pub async fn apply(
    server: Arc<Server>,
    caller: Caller,
    command: AdminCommand,
) -> Result<Operation, ApiError> {
    match command {
        AdminCommand::ResetDomain { .. }
        | AdminCommand::SetSteering { .. }
        | AdminCommand::ForgetNodes { .. }
        | AdminCommand::ChangePools { .. } => {}
        _ => refuse_under_dps(&server)?,
    }
    act(server, caller, |ledger, actor| ledger.apply(command, actor)).await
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

/// For a change of limits or profiles.
pub fn refuse_under_dps(server: &Server) -> Result<(), Refusal> {
    if server.config.dps.is_some() {
        let why = "DPS owns the limits and profiles on this cluster ([dps] in gpupower.toml); \
                   make this change with dpsctl";
        return Err(Refusal(why.to_owned()));
    }
    Ok(())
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
    apply(server, caller, AdminCommand::ChangePools { change }).await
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
    server.engine.read(views::topology_view).await
}
