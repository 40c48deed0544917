//! The calls of `gpupower budget`.

use std::time::{Duration, Instant};

use api::calls::{SetBudget, ShowBudget, UnsetBudget};
use ledger::{AdminCommand, ConfiguredTopology, Ledger, Refusal, views};
use libpower::protocol::settings::BUDGET_DOMAIN;
use libpower::units::Watts;

use super::admin::{act, apply, refuse_under_dps};
use super::call::{CallRoutes, Reply, Routes};
use crate::auth::Caller;
use crate::error::ApiError;
use crate::{Server, topology};

const FIRST_READING: Duration = Duration::from_secs(7);

pub fn routes() -> Routes {
    Routes::new()
        .call(set)
        .call(|server, caller, UnsetBudget {}| apply(server, caller, AdminCommand::UnsetBudget))
        .call(|server, _, ShowBudget {}| server.engine.read(views::budget))
}

async fn set(server: &Server, caller: Caller, call: SetBudget) -> Reply<SetBudget> {
    refuse_under_dps(server)?;
    refuse_beside_file(server).await?;
    let command = AdminCommand::SetBudget {
        limit: call.limit_w,
        base_load: match call.base_load_w {
            Some(watts) => watts,
            None => metered_base_load(server).await?,
        },
        dry_run: call.dry_run,
    };
    let slurm_nodes = topology::slurm_nodes(server.config).await;
    act(server, caller, move |ledger, actor| {
        match slurm_nodes {
            Ok(nodes) => ledger.set_slurm_nodes(nodes, actor.now),
            // A budget in force already has its nodes.
            Err(_) if views::budget(ledger, actor.now).is_some() => {}
            Err(error) => {
                return Err(Refusal(format!(
                    "the server cannot learn which GPU nodes Slurm has: {error}. Mend that, or \
                     name the nodes in a topology file"
                )));
            }
        }
        ledger.apply(command, actor)
    })
    .await
}

async fn refuse_beside_file(server: &Server) -> Result<(), Refusal> {
    match topology::read_again(server.config).await {
        ConfiguredTopology::NotSet => Ok(()),
        ConfiguredTopology::File { .. } => Err(Refusal(
            "server.topology in gpupower.toml names a topology file, which gives the budget; edit \
             that and run `gpupower topology reload`, or take the key out and run `gpupower \
             topology remove` first"
                .to_owned(),
        )),
        ConfiguredTopology::Unreadable(why) => Err(Refusal(format!(
            "a budget needs a valid gpupower.toml without server.topology, and the server finds \
             this: {why}"
        ))),
    }
}

async fn metered_base_load(server: &Server) -> Result<Watts, ApiError> {
    if server.config.meters.contains_key(BUDGET_DOMAIN) {
        // The meter may have come with a reload or a start a moment ago.
        let deadline = Instant::now() + FIRST_READING;
        let is_unread = |ledger: &Ledger| views::metered_base_load(ledger) == Ok(None);
        server.engine.wait_while(is_unread, Some(deadline)).await?;
        let metered = server
            .engine
            .read(|ledger, _| views::metered_base_load(ledger));
        if let Some(watts) = metered.await?? {
            return Ok(watts);
        }
    }
    let mut why = "give --base-load: the most that one node draws apart from its GPUs, often 1 to \
                   2.5 kW for a node with eight. To find it, run a heavy job on a node, read the \
                   node's watts from its PDU or with `ipmitool dcmi power reading`, and take off \
                   its GPUs' draw, which `gpupower gpus -n NODE` shows. A meter on the domain `cluster` \
                   gives the figure too"
        .to_owned();
    if let Some(budget) = server.engine.read(views::budget).await? {
        why += &format!(". The budget in force has {}", budget.base_load_w);
    }
    Err(Refusal(why).into())
}
