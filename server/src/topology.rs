//! Hands the ledger the topology that the config names, and the nodes that Slurm has.

use std::time::Duration;

use host::config::Config;
use host::topology::TopologyError;
use ledger::{Actor, ConfiguredTopology, Reload, views};
use libpower::hostlist::fold;
use libpower::topology::SlurmNodes;
use slurm::commands::Slurm;
use slurm::known_nodes::{KnownNodesError, known_nodes};
use tracing::{debug, error};

use crate::StartError;
use crate::blocking::blocking;
use crate::engine::Engine;
use crate::error::ApiError;

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(3);

fn read(config: &Config) -> Result<ConfiguredTopology, TopologyError> {
    let Some(path) = &config.server.topology else {
        return Ok(ConfiguredTopology::NotSet);
    };
    let file = host::topology::read(path, Default::default())?;
    Ok(ConfiguredTopology::File {
        topology: file.topology,
        without_base_load: fold(file.without_base_load),
    })
}

/// The config is read again for the topology's path, so that a first budget needs no restart.
pub async fn read_again(config: &Config) -> ConfiguredTopology {
    let path = config.path.clone();
    let configured = blocking(move || {
        let config =
            Config::load_ignoring_environment(Some(&path)).map_err(|error| error.to_string())?;
        read(&config).map_err(|error| error.to_string())
    });
    let configured = configured.await;
    configured.unwrap_or_else(ConfiguredTopology::Unreadable)
}

/// A broken file stops the server only if there is no earlier topology. Running with that one is safer than
/// leaving the nodes without a server.
pub async fn load_at_start(engine: &Engine, config: &Config) -> Result<(), StartError> {
    let configured = match read(config) {
        Ok(configured) => configured,
        Err(error) => {
            let has_none = engine.read(|ledger, _| views::topology(ledger).domains().is_empty());
            if has_none.await? {
                return Err(error.into());
            }
            ConfiguredTopology::Unreadable(error.to_string())
        }
    };
    // A refusal goes to the log and to `gpupower status`.
    let loaded = engine.change(|state, now| {
        let (ledger, name) = (&mut state.ledger, "gpupowerd");
        Ok(ledger.load_topology(configured, Reload::Unattended, Actor { name, now }))
    });
    if let Err(refusal) = loaded.await? {
        error!("{refusal}");
    }
    Ok(())
}

pub async fn slurm_nodes(config: &Config) -> Result<SlurmNodes, KnownNodesError> {
    let slurm = Slurm::new(&config.slurm, SLURM_TIME_LIMIT);
    blocking(move || known_nodes(&slurm)).await
}

/// Where Slurm's nodes cannot be learned, the ledger keeps those that it has.
pub async fn learn_slurm_nodes(engine: &Engine, config: &Config) -> Result<(), ApiError> {
    match slurm_nodes(config).await {
        Ok(nodes) => {
            let stored = engine.change(|state, now| {
                state.ledger.set_slurm_nodes(nodes, now);
                Ok(())
            });
            stored.await
        }
        Err(error) => {
            debug!("cannot learn Slurm's nodes: {error}");
            Ok(())
        }
    }
}
