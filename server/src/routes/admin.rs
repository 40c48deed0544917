//! The calls with which admins change groups, pools, nodes and the site.

use std::time::Duration;

use api::calls::{
    Call, ChangeGroup, ChangePools, CutDomain, ForgetNodes, ReloadTopology, ResetDomain,
    SetGpuPolicy, SetMode, SetNodes, SetSteering,
};
use host::config::Config;
use host::system::user_name;
use ledger::{Actor, AdminCommand, Ledger, Refusal, views};
use libpower::pool::PoolChange;
use libpower::protocol::operation::Operation;

use super::accounts;
use super::call::{CallRoutes, Reply, Routes};
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::error::ApiError;
use crate::{Server, read_topology};

pub fn routes() -> Routes {
    Routes::new()
        .call(reload_topology)
        .call(change_pools)
        .merge(command(|call: ChangeGroup| AdminCommand::ChangeGroup {
            name: call.group,
            change: call.change,
            terms: call.terms,
        }))
        .merge(command(|SetGpuPolicy { policies, dry_run }| {
            AdminCommand::SetGpuPolicy { policies, dry_run }
        }))
        .merge(command(|SetNodes { nodes, change }| {
            AdminCommand::SetNodes { nodes, change }
        }))
        .merge(command(|CutDomain { cut, dry_run }| {
            AdminCommand::CutDomain { cut, dry_run }
        }))
        .merge(command(
            |ResetDomain {
                 domain,
                 cut,
                 dry_run,
             }| {
                AdminCommand::ResetDomain {
                    domain,
                    cut,
                    dry_run,
                }
            },
        ))
        .merge(command(|SetMode { mode, nodes }| AdminCommand::SetMode {
            mode,
            nodes,
        }))
        .merge(command(|SetSteering { on }| AdminCommand::SetSteering {
            on,
        }))
        .merge(command(|ForgetNodes { nodes }| AdminCommand::ForgetNodes {
            nodes,
        }))
}

/// The route of a call that is no more than a command for the ledger.
fn command<C: Call<Reply = Operation>>(of_call: fn(C) -> AdminCommand) -> Routes {
    Routes::new().call(move |server, caller, call| apply(server, caller, of_call(call)))
}

pub async fn apply(
    server: &Server,
    caller: Caller,
    command: AdminCommand,
) -> Result<Operation, ApiError> {
    match command {
        AdminCommand::ResetDomain { .. }
        | AdminCommand::SetSteering { .. }
        | AdminCommand::ForgetNodes { .. }
        | AdminCommand::ChangePools { .. } => {}
        _ => refuse_under_dps(server)?,
    }
    act(server, caller, |ledger, actor| ledger.apply(command, actor)).await
}

/// Makes a change, which the events record under the caller's name.
pub async fn act<T: Send + 'static>(
    server: &Server,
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

async fn change_pools(server: &Server, caller: Caller, call: ChangePools) -> Reply<ChangePools> {
    let change = call.change;
    if let PoolChange::Bind { .. } | PoolChange::SetDefaults { .. } = change {
        accounts::refresh(server, Duration::ZERO).await?;
    }
    apply(server, caller, AdminCommand::ChangePools { change }).await
}

async fn reload_topology(
    server: &Server,
    caller: Caller,
    _: ReloadTopology,
) -> Reply<ReloadTopology> {
    // The config is read again for the topology's path, so that a first budget needs no restart.
    let path = server.config.path.clone();
    let topology = blocking(move || {
        let config =
            Config::load_ignoring_environment(Some(&path)).map_err(|error| error.to_string())?;
        read_topology(&config).map_err(|error| error.to_string())
    })
    .await
    .map_err(|why| Refusal(format!("{why}\nThe old topology stays in force")))?;
    act(server, caller, |ledger, actor| {
        ledger.set_topology(topology, actor);
        Ok(())
    })
    .await?;
    server.engine.read(views::topology_view).await
}
