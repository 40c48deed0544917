//! Prolog and Epilog.

use std::time::Duration;

use host::config::Config;
use host::system::node_name;
use libpower::allocation::JobDevices;
use libpower::job::Job;
use libpower::node::Record;
use slurm::environment;
use tracing::{error, warn};

use super::perform::perform;
use crate::node::NodeContext;
use crate::outcome::log_error;
use crate::task::{Prolog, Work};
use crate::{guard, new_allocation};

/// For the bookkeeping that is left when NVML has hung for a whole deadline.
const TIME_TO_RECORD: Duration = Duration::from_secs(4);

/// Lets Slurm go on at the deadline, whatever `work` is waiting for.
fn within_deadline(config: &Config, job: &Job, work: impl FnOnce(NodeContext)) {
    let id = job.id;
    let limit = config.hook.deadline.0 + TIME_TO_RECORD;
    let waited = guard::wait_at_most(limit, || {
        match NodeContext::new(config.clone(), &node_name()) {
            Ok(node) => work(node),
            Err(error) => error!("job {id}: {error}"),
        }
    });
    if let Err(failure) = waited {
        warn!("job {id}: the hook {failure}, so Slurm goes on without waiting for it");
    }
}

/// After a restart of slurmctld, Slurm 22.05 tells a hook of no GPUs although the job has some.
fn devices(node: &NodeContext, job: &Job) -> JobDevices {
    let told = environment::devices();
    if told.is_of_gpu_job() {
        return told;
    }
    new_allocation::devices_of(&new_allocation::allocated_gres(node, job.id).unwrap_or_default())
}

pub fn prolog(config: &Config, job: Job) {
    let is_wrapped = environment::is_wrapped();
    within_deadline(config, &job, |mut node| {
        let devices = devices(&node, &job);
        if !devices.is_of_gpu_job() {
            return;
        }
        if let Some(launcher) = environment::launcher(config) {
            node.files.set_launcher(&launcher).unwrap_or_else(log_error);
        }
        config.keep_as_last_good().unwrap_or_else(log_error);
        let (request, notices) = environment::request();
        let prolog = Prolog {
            job: job.clone(),
            request,
            notices,
            devices,
            dps: crate::dps::outcome_of(config, &job),
            is_wrapped,
            has_other_nodes: environment::node_count() > 1,
        };
        perform(&mut node, job.id, Work::Prolog(Box::new(prolog)));
    });
}

pub fn epilog(config: &Config, job: Job) {
    within_deadline(config, &job, |mut node| {
        let record = node.record();
        let mut allocations = record.allocations.iter();
        let has_allocation = allocations.any(|it| Record::is_ended_by_epilog(it, &job));
        let devices = if has_allocation || record.inventory.gpus.is_empty() {
            environment::devices()
        } else {
            devices(&node, &job)
        };
        // Epilog also runs for jobs without GPUs, which must never load NVML.
        if has_allocation || devices.is_of_gpu_job() {
            perform(&mut node, job.id, Work::Epilog(job.clone(), devices));
        }
    });
}
