//! PrologSlurmctld and EpilogSlurmctld.

use std::time::Duration;

use api::calls::{Call, EndJob, StartJob};
use api::client::Client;
use host::config::Config;
use host::slurm::Slurm;
use libpower::job::{Job, JobName};
use libpower::ledger::{Admission, JobStart};

use crate::{environment, log};

const TIME_LIMIT: Duration = Duration::from_secs(2);
const LONGEST_TITLE: usize = 256;
const GO_ON: u8 = 0;
const REFUSE: u8 = 1;

/// A server that is down stops no job: Prolog creates a missing group, and the server notices a missed ending.
fn call<C: Call>(config: &Config, call: &C) -> Option<C::Reply> {
    Client::of(config)?
        .and_then(|client| client.call(call, TIME_LIMIT))
        .map_err(log::problem)
        .ok()
}

pub fn prolog(config: &Config, mut job: Job) -> u8 {
    let slurm = Slurm::new(&config.slurm, TIME_LIMIT);
    let (id, alias) = (job.id, environment::alias());
    // Asking Slurm costs more than all the rest, so it is done only where a budget needs the answer.
    let mut gpus = Vec::new();
    if config.server.topology.is_some()
        && let Ok(nodes) = slurm.allocation(id).map_err(log::problem)
    {
        if nodes
            .iter()
            .all(|node| node.gpus.is_empty() && !node.shares)
        {
            return GO_ON;
        }
        gpus = nodes
            .into_iter()
            .map(|node| (node.node, node.gpus))
            .collect();
    }
    if job.qos.is_none() && !config.policy.priorities.qos.is_empty() {
        job.qos = slurm.qos(id).map_err(log::problem).ok().flatten();
    }
    let title = environment::variable("SLURM_JOB_NAME")
        .map(|title| title.chars().take(LONGEST_TITLE).collect());
    let start = JobStart {
        job,
        title,
        alias,
        request: environment::request().0,
        gpus,
    };

    let Some(Admission::Refused { reason, for_good }) = call(config, &StartJob { start }) else {
        return GO_ON;
    };
    log::problem(format_args!("job {id}: {reason}"));
    // Only srun and salloc have a terminal. A batch job's owner reads the reason in `gpupower job`.
    slurm.notify(id, &format!("gpupower: {reason}")).ok();
    if for_good {
        slurm
            .forbid_requeue(alias.unwrap_or(JobName::Plain(id)))
            .unwrap_or_else(log::problem);
    }
    REFUSE
}

pub fn epilog(config: &Config, job: Job) -> u8 {
    call(config, &EndJob { job });
    GO_ON
}
