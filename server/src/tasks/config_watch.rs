//! Reloads the config when asked to, and notices a file that is broken or is not what is in force.

use std::collections::BTreeMap;
use std::time::Duration;

use host::config::{Config, ConfigChanges};
use ledger::{Actor, AdminCommand, Observation, Refusal, views};
use libpower::protocol::config::ConfigReload;
use slurm::commands::Slurm;
use tokio::signal::unix::Signal;
use tokio::sync::Mutex;
use tracing::{error, info, warn};

use crate::Server;
use crate::auth::Tokens;
use crate::blocking::blocking;
use crate::error::ApiError;
use crate::live_config::timing_of;

const INTERVAL: Duration = Duration::from_secs(1);
const SLURM_TIME_LIMIT: Duration = Duration::from_secs(6);

/// The fault that was last logged. Whoever reads the file holds it, so that no older reading follows a newer one.
static FAULT: Mutex<Option<String>> = Mutex::const_new(None);

pub async fn run(server: &'static Server) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        look(server).await;
    }
}

pub async fn reload_on_hangup(server: &'static Server, mut hangup: Signal) {
    while hangup.recv().await.is_some() {
        if let Err(error) = reload(server, "SIGHUP".to_owned()).await {
            error!("{error}");
        }
    }
}

/// Lets an answer show an edit that was made a moment ago. A file that hangs does not hold it up for long.
pub async fn look_now(server: &'static Server) {
    if FAULT.try_lock().is_ok() {
        tokio::time::timeout(INTERVAL, tokio::spawn(look(server)))
            .await
            .ok();
    }
}

async fn look(server: &'static Server) {
    let mut known = FAULT.lock().await;
    let fault = match blocking(move || server.config.read_again()).await {
        Ok(new) => fault_of(&server.config.reloaded_by_server(new).1),
        Err(error) => Some(views::broken_config(&error.to_string())),
    };
    if fault.is_none() && known.is_none() {
        return;
    }
    // It is told each time, because a ledger that has been loaded again has forgotten it.
    let observation = Observation::ConfigError(fault.clone());
    if server.engine.observe(observation).await.is_ok() && fault != *known {
        match &fault {
            Some(fault) => warn!("{fault}"),
            None => info!("the config can be read, and is in force"),
        }
        *known = fault;
    }
}

fn fault_of(changes: &ConfigChanges) -> Option<String> {
    let mut parts = Vec::new();
    for (keys, remedy) in [
        (&changes.live, "run `gpupower config reload`"),
        (&changes.need_restart, "restart gpupowerd"),
    ] {
        if !keys.is_empty() {
            parts.push(format!("in {}; {remedy} to apply that", keys.join(", ")));
        }
    }
    if parts.is_empty() {
        return None;
    }
    Some(format!(
        "gpupower.toml differs from the config in force {}",
        parts.join(". It also differs ")
    ))
}

/// Applies all that can be applied, or on an error nothing. The events record it under `name`.
pub async fn reload(server: &'static Server, name: String) -> Result<ConfigReload, ApiError> {
    let known = FAULT.lock().await;
    let prepared = blocking(move || prepare(server.config)).await;
    let (config, tokens, command, changes) =
        prepared.map_err(|why| Refusal(format!("{why}\nThe old config stays in force")))?;
    let tariff = config.energy.tariff();
    let stored = server.engine.change_then(
        move |state, now| {
            let operation = state.ledger.apply(command, Actor { name: &name, now })?;
            state.store.note_tariff(&tariff, now)?;
            Ok(operation)
        },
        // On the engine's thread, no later batch comes between the ledger's part and this.
        move |_, operation| {
            host::log::set_level(config.log.level);
            server.auth.replace_tokens(tokens);
            server.config.replace(config);
            operation
        },
    );
    let operation = stored.await?;
    blocking(move || server.auth.admins.replace_admins(server.config)).await;
    if let Err(error) = blocking(move || server.config.keep_as_last_good()).await {
        warn!("{error}");
    }
    drop(known);
    look(server).await;
    Ok(ConfigReload {
        applied: changes.live.into_iter().map(str::to_owned).collect(),
        need_restart: changes
            .need_restart
            .into_iter()
            .map(str::to_owned)
            .collect(),
        operation,
    })
}

/// Does all of a reload that can fail or block.
fn prepare(
    old: &Config,
) -> Result<(Config, Tokens, AdminCommand, ConfigChanges), Box<dyn std::error::Error + Send + Sync>>
{
    let file = old.read_again()?;
    let names_other_topology = file.server.topology != old.server.topology;
    let (config, changes) = old.reloaded_by_server(file);
    let tokens = Tokens::read(&config)?;
    let priorities = &config.policy.priorities;
    let mut qos = BTreeMap::new();
    if !priorities.qos.is_empty() && priorities.qos != old.policy.priorities.qos {
        qos = Slurm::new(&config.slurm, SLURM_TIME_LIMIT).qos_of_running_jobs()?;
    }
    let mut message = describe(&changes);
    if names_other_topology {
        message += "; server.topology takes effect only through `gpupower topology reload`";
    }
    let command = AdminCommand::ReloadConfig {
        policy: Box::new(config.policy.clone()),
        timing: timing_of(&config),
        qos,
        message,
    };
    Ok((config, tokens, command, changes))
}

fn describe(changes: &ConfigChanges) -> String {
    let mut message = match &changes.live[..] {
        [] => "reloaded the config, which had no change to apply".to_owned(),
        keys => format!("reloaded the config, and applied {}", keys.join(", ")),
    };
    if !changes.need_restart.is_empty() {
        let keys = changes.need_restart.join(", ");
        message += &format!("; {keys} will change only when gpupowerd restarts");
    }
    message
}
