//! Prolog and Epilog.

use std::time::Duration;

use host::config::Config;
use host::system::node_name;
use libpower::job::Job;
use libpower::node::Record;
use slurm::environment;

use super::perform::perform;
use crate::node::Node;
use crate::task::{Prolog, Task, Work};
use crate::{guard, log, new_allocation};

/// For the bookkeeping that is left when NVML has hung for a whole deadline.
const TIME_TO_RECORD: Duration = Duration::from_secs(4);

/// Lets Slurm go on at the deadline, whatever `work` is waiting for.
fn within_deadline(config: &Config, job: &Job, work: impl FnOnce(Node)) {
    let work = || match Node::new(config.clone(), &node_name()) {
        Ok(node) => work(node),
        Err(error) => log::problem(format_args!("job {}: {error}", job.id)),
    };
    if let Err(failure) = guard::wait_at_most(config.hook.deadline.0 + TIME_TO_RECORD, work) {
        log::problem(format_args!(
            "job {}: the hook {failure}, so Slurm goes on without waiting for it",
            job.id
        ));
    }
}

pub fn prolog(config: &Config, job: Job) {
    let is_wrapped = environment::is_wrapped();
    within_deadline(config, &job, |node| {
        let mut devices = environment::devices();
        if devices.names.is_empty() {
            // After a restart of slurmctld, Slurm 22.05 tells Prolog of no GPUs although the job has some.
            devices = new_allocation::devices_of(
                &new_allocation::allocation(&node, job.id).unwrap_or_default(),
            );
        }
        if devices.names.is_empty() {
            return;
        }
        if let Some(launcher) = environment::launcher(config) {
            node.files
                .set_launcher(&launcher)
                .unwrap_or_else(log::problem);
        }
        config.keep_as_last_good().unwrap_or_else(log::problem);
        let (request, notices) = environment::request();
        let prolog = Prolog {
            job: job.clone(),
            request,
            notices,
            devices,
            dps: crate::dps::outcome_of(config, &job),
            is_wrapped,
        };
        perform(node, Task::new(job.id, Work::Prolog(Box::new(prolog))));
    });
}

pub fn epilog(config: &Config, job: Job) {
    within_deadline(config, &job, |node| {
        let devices = environment::devices();
        let has_allocation = |record: Record| {
            record
                .allocations
                .iter()
                .any(|allocation| Record::is_ended_by_epilog(allocation, &job))
        };
        // Epilog also runs for jobs without GPUs, which must never load NVML.
        if !devices.names.is_empty() || node.files.read_record().is_ok_and(has_allocation) {
            perform(node, Task::new(job.id, Work::Epilog(job.clone(), devices)));
        }
    });
}
