//! `gpupower-hook check-names`, which the plugin starts when a job names a pool or a bundle.
//!
//! It prints a line for a name that is wrong. Where the server does not answer it prints nothing, and the job is
//! checked at its start.

use std::time::Duration;

use api::calls::{ListPools, ShowConfig};
use api::client::Client;
use host::config::Config;
use libpower::effective::EffectiveRequest;
use libpower::pool::DEFAULT_POOL;
use libpower::request::POOL_VARIABLE;
use libpower::text::{join, quote};
use slurm::environment;

use crate::outcome::{self, Status};

const SERVER_TIME_LIMIT: Duration = Duration::from_millis(400);

pub fn check_names(config: &Config) -> Status {
    let Ok(client) = Client::of(config).transpose() else {
        return Status::Done;
    };
    let objection =
        unknown_bundle(config, client.as_ref()).or_else(|| unknown_pool(client.as_ref()));
    objection.map_or(Status::Done, |line| outcome::print(&line))
}

fn unknown_bundle(config: &Config, client: Option<&Client>) -> Option<String> {
    let request = environment::request().0;
    request.bundle?;
    let policy = match client {
        Some(client) => &client.call(&ShowConfig {}, SERVER_TIME_LIMIT).ok()?.policy,
        None => &config.policy,
    };
    let why = policy
        .named_bundle(EffectiveRequest::plain(request))
        .err()?;
    Some(format!("--gpu-power-bundle: {why}"))
}

/// An admin may yet make the pool while the job waits, so this is only a warning.
fn unknown_pool(client: Option<&Client>) -> Option<String> {
    let name = environment::variable(&format!("SPANK_{POOL_VARIABLE}"))?;
    let mut known = vec![DEFAULT_POOL.to_owned()];
    if let Some(client) = client {
        let pools = client
            .call(&ListPools { only: None }, SERVER_TIME_LIMIT)
            .ok()?;
        known = Vec::from_iter(pools.into_iter().map(|pool| pool.name));
    }
    if known.contains(&name) {
        return None;
    }
    Some(format!(
        "warning: there is no pool {}, so this job will be refused when its turn comes; the pools are {}",
        quote(&name),
        join(known, ", ")
    ))
}
