//! The calls with which admins change groups, pools, nodes and the site.

use std::time::Duration;

use api::calls::{
    Call, ChangeGroup, ChangePools, CutDomain, EndMaintenance, ForgetNodes, ReloadConfig,
    ReloadTopology, RemoveTopology, ResetDomain, SetGpuPolicy, SetMode, SetNodes, SetSteering,
    StartMaintenance,
};
use host::system::user_name;
use ledger::{Actor, AdminCommand, ConfiguredTopology, Ledger, Refusal, Reload, views};
use libpower::pool::PoolChange;
use libpower::protocol::operation::Operation;

use super::accounts;
use super::call::{CallRoutes, Reply, Routes};
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::error::ApiError;
use crate::tasks::config_watch;
use crate::{Server, time_zones, topology};

pub fn routes() -> Routes {
    Routes::new()
        .call(reload_topology)
        .call(remove_topology)
        .call(reload_config)
        .call(change_pools)
        .call(cut_domain)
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
        .merge(command(|call: StartMaintenance| {
            AdminCommand::StartMaintenance {
                nodes: call.nodes,
                length: call.length_ms.map(Duration::from_millis),
                dry_run: call.dry_run,
            }
        }))
        .merge(command(|EndMaintenance { nodes }| {
            AdminCommand::EndMaintenance { nodes }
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
    let done = server
        .engine
        .change(move |state, now| Ok(action(&mut state.ledger, Actor { name: &name, now })?))
        .await?;
    server.queue.catch_up().await;
    Ok(done)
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

async fn reload_config(
    server: &'static Server,
    caller: Caller,
    _: ReloadConfig,
) -> Reply<ReloadConfig> {
    let name = blocking(move || user_name(caller.uid)).await;
    // As a task of its own, it is finished even if the caller hangs up.
    let reload = tokio::spawn(config_watch::reload(server, name));
    let reloaded = reload.await.map_err(|_| ApiError::Unconfirmed)?;
    server.queue.catch_up().await;
    reloaded
}

async fn change_pools(
    server: &'static Server,
    caller: Caller,
    call: ChangePools,
) -> Reply<ChangePools> {
    let change = call.change;
    if let PoolChange::Bind { .. } | PoolChange::SetDefaults { .. } = change {
        accounts::refresh(server).await;
    }
    apply(server, caller, AdminCommand::ChangePools { change }).await
}

async fn cut_domain(server: &Server, caller: Caller, call: CutDomain) -> Reply<CutDomain> {
    refuse_under_dps(server)?;
    let CutDomain { cut, dry_run } = call;
    let zone = cut.every.as_ref().and_then(|every| every.time_zone.clone());
    let zones = blocking(move || time_zones::read(zone)).await;
    act(server, caller, move |ledger, actor| {
        ledger.observe(zones, actor.now);
        ledger.apply(AdminCommand::CutDomain { cut, dry_run }, actor)
    })
    .await
}

async fn reload_topology(
    server: &Server,
    caller: Caller,
    call: ReloadTopology,
) -> Reply<ReloadTopology> {
    let reload = if call.force {
        Reload::Forced
    } else {
        Reload::Asked
    };
    let configured = topology::read_again(server.config).await;
    act(server, caller, move |ledger, actor| {
        ledger.load_topology(configured, reload, actor)
    })
    .await?;
    topology::learn_slurm_nodes(&server.engine, server.config).await?;
    server.engine.read(views::topology_view).await
}

async fn remove_topology(
    server: &Server,
    caller: Caller,
    _: RemoveTopology,
) -> Reply<RemoveTopology> {
    let ConfiguredTopology::NotSet = topology::read_again(server.config).await else {
        let why = "the next start would load the topology again; first take server.topology out \
                   of the server's gpupower.toml, and see that the file is valid";
        return Err(Refusal(why.to_owned()).into());
    };
    apply(server, caller, AdminCommand::RemoveTopology).await
}
