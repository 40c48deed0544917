//! PrologSlurmctld and EpilogSlurmctld.

use std::time::Duration;

use api::calls::{Call, EndJob, StartJob};
use api::client::Client;
use host::config::Config;
use host::slurm::Slurm;
use libpower::hostlist::expand;
use libpower::job::{Job, JobName};
use libpower::ledger::{Admission, Gpus, JobStart};
use libpower::units::JobId;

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

fn gpus_of(slurm: &Slurm, job: JobId) -> Gpus {
    match slurm.allocation(job).map_err(log::problem) {
        Ok(nodes)
            if nodes
                .iter()
                .all(|node| node.gpus.is_empty() && !node.shares) =>
        {
            Gpus::None
        }
        Ok(nodes) => Gpus::At(
            nodes
                .into_iter()
                .map(|node| (node.node, node.gpus))
                .collect(),
        ),
        Err(()) => Gpus::Unknown,
    }
}

pub fn prolog(config: &Config, mut job: Job) -> u8 {
    let slurm = Slurm::new(&config.slurm, TIME_LIMIT);
    let (id, alias) = (job.id, environment::alias());
    if job.qos.is_none() && !config.policy.priorities.qos.is_empty() {
        job.qos = slurm.qos(id).map_err(log::problem).ok().flatten();
    }
    let mut start = StartJob {
        start: JobStart {
            job,
            title: environment::variable("SLURM_JOB_NAME")
                .map(|title| title.chars().take(LONGEST_TITLE).collect()),
            alias,
            request: environment::request().0,
            nodes: environment::variable("SLURM_JOB_NODELIST")
                .and_then(|nodes| expand(&nodes).ok())
                .unwrap_or_default(),
            // Under a topology the server would ask anyway.
            gpus: if config.server.topology.is_some() {
                gpus_of(&slurm, id)
            } else {
                Gpus::NotAsked
            },
            ..JobStart::default()
        },
    };
    let mut admission = call(config, &start);
    if admission == Some(Admission::AskForGpus) {
        start.start.gpus = gpus_of(&slurm, id);
        admission = call(config, &start);
    }

    let Some(Admission::Refused { reason, for_good }) = admission else {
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

pub fn prolog_limit(config: &Config) -> Duration {
    config.hook.deadline.0
}
