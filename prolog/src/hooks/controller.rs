//! PrologSlurmctld and EpilogSlurmctld.

use std::time::{Duration, Instant};

use api::calls::{Call, EndJob, StartJob};
use api::client::Client;
use api::hook_time::{Hook, HookTime};
use dps::Note;
use host::config::{Config, DpsConfig};
use host::system::now;
use libpower::dps::{DpsResult, DpsSettings, DpsStage, can_be_met};
use libpower::effective::EffectiveRequest;
use libpower::hostlist::expand;
use libpower::job::{Job, JobName};
use libpower::protocol::admission::{Admission, Gpus, JobStart};
use libpower::rules::JobPolicy;
use libpower::units::JobId;
use slurm::commands::{AllocatedGres, Slurm, SlurmError};
use slurm::environment;
use slurm::licence::FIRST_IN_LINE;
use tracing::{debug, warn};

use crate::node::SLURM_TIME_LIMIT;
use crate::outcome::{Status, log_error};

const SERVER_TIME_LIMIT: Duration = Duration::from_secs(2);
/// One look-up of the QOS and three of the GPUs, and a refusal's notice, its ban on requeues and the two for its comment.
const MOST_SLURM_COMMANDS: u32 = 8;
const LONGEST_TITLE: usize = 256;

/// A server that is down stops no job: Prolog creates a missing group.
fn call<C: Call>(config: &Config, call: &C, times: &[HookTime]) -> Option<C::Reply> {
    Client::of(config)?
        .and_then(|client| client.call_timed(call, SERVER_TIME_LIMIT, times))
        .inspect(|_| debug!("the server answered {}", C::PATH))
        .map_err(log_error)
        .ok()
}

fn gpus_of(slurm: &Slurm, job: JobId) -> Gpus {
    match slurm.allocation(job).map_err(log_error) {
        Ok(nodes) if !nodes.iter().any(AllocatedGres::has_gpus) => Gpus::None,
        Ok(nodes) => Gpus::At(nodes.into_iter().map(|it| (it.node, it.gpus)).collect()),
        Err(()) => Gpus::Unknown,
    }
}

pub fn prolog_limit(config: &Config) -> Duration {
    let of_dps = config.dps.as_ref().map(|dps| dps.timeout.0);
    config.hook.deadline.0 + of_dps.unwrap_or_default() + SLURM_TIME_LIMIT * MOST_SLURM_COMMANDS
}

pub fn prolog(config: &Config, mut job: Job, began: Instant) -> Status {
    let slurm = Slurm::new(&config.slurm, SLURM_TIME_LIMIT);
    let id = job.id;
    let alias = environment::alias();
    if job.qos.is_none() && config.policy.depends_on_qos() {
        job.qos = slurm.qos(id).map_err(log_error).ok().flatten();
    }
    let title = environment::variable("SLURM_JOB_NAME");
    let nodes = environment::variable("SLURM_JOB_NODELIST").and_then(|nodes| expand(&nodes).ok());
    let start = JobStart {
        job,
        title: title.map(|title| title.chars().take(LONGEST_TITLE).collect()),
        alias,
        request: environment::request().0,
        nodes: nodes.unwrap_or_default(),
        // Under a topology the server would ask anyway.
        gpus: if config.server.topology.is_some() || config.dps.is_some() {
            gpus_of(&slurm, id)
        } else {
            Gpus::NotAsked
        },
        dps: DpsStage::Unused,
    };
    let may_have_gpus = start.gpus != Gpus::None;
    let asked = StartJob { start };
    let times = &[HookTime {
        hook: Hook::PrologSlurmctld,
        elapsed: began.elapsed(),
    }];
    let admission = match &config.dps {
        Some(dps) if dps.cpu_jobs || may_have_gpus => admit_by_dps(config, dps, asked, times),
        _ => admit(config, &slurm, asked, times),
    };

    let Some(Admission::Refused { reason, for_good }) = admission else {
        return Status::Done;
    };
    warn!("job {id}: {reason}");
    // Only srun and salloc have a terminal.
    let notice = format!(
        "gpupower: {reason}\ngpupower: that is why job {id} does not start; ignore any message \
         below about booting nodes"
    );
    slurm.notify(id, &notice).ok();
    if for_good {
        let name = alias.unwrap_or(JobName::Plain(id));
        slurm.forbid_requeue(name).unwrap_or_else(log_error);
        // A batch job that never starts has no output file, so its owner looks in scontrol and sacct.
        let comment = format!(
            "gpupower refused this job: {}",
            reason.replace(['\'', '"', '\\'], "")
        );
        slurm
            .add_admin_comment(id, name, &comment)
            .unwrap_or_else(log_error);
    }
    Status::Faulted
}

fn admit(
    config: &Config,
    slurm: &Slurm,
    mut asked: StartJob,
    times: &[HookTime],
) -> Option<Admission> {
    let admission = call(config, &asked, times);
    if admission != Some(Admission::AskForGpus) {
        return admission;
    }
    asked.start.gpus = gpus_of(slurm, asked.start.job.id);
    call(config, &asked, &[])
}

/// The server, if it is there, chooses the settings by the job's pool and records the outcome.
fn admit_by_dps(
    config: &Config,
    dps: &DpsConfig,
    mut asked: StartJob,
    times: &[HookTime],
) -> Option<Admission> {
    asked.start.dps = DpsStage::Planned;
    let advice = call(config, &asked, times);
    let start = &asked.start;
    let policy = &config.policy;
    let settings = match &advice {
        Some(Admission::Refused { .. }) => return advice,
        Some(Admission::AskDps {
            bundle,
            priority,
            profiles,
        }) => DpsSettings::new(bundle, *priority, *profiles),
        _ => {
            let mut job_policy = JobPolicy::default();
            policy.defaults().apply(&start.job, &mut job_policy.rules);
            let effective = EffectiveRequest::of_job(start.request, &job_policy);
            let priority = policy.priorities.of(&start.job);
            DpsSettings::new(
                &policy.bundle_for(effective).name,
                priority,
                effective.request.profiles,
            )
        }
    };
    let mut note = Note {
        outcome: crate::dps::establish(config, dps, start, settings.clone()),
        request: start.request,
        restart_count: start.job.restart_count,
        at_ms: now(),
    };
    let slurm = crate::dps::patient_slurm(config);
    match note.leave(&slurm, start.job.id, start.alias) {
        // Its nodes would fail it for lack of the note. Refused here, it is requeued.
        Err(error @ SlurmError::Timeout { .. }) if note.request.strict => {
            note.outcome = note.outcome.short_of(DpsResult::Failed, error);
        }
        result => result.unwrap_or_else(log_error),
    }
    let refusal = note.outcome.refusal(&note.request);
    if refusal.is_none()
        && let Some(notice) = note.outcome.notice()
    {
        warn!("job {}: {notice}", start.job.id);
    }
    // A DPS that has dropped a setting would drop it at every try.
    let has_dropped_settings = note.outcome.settings != Some(settings);
    asked.start.dps = DpsStage::Tried(note.outcome);
    let recorded = advice.and_then(|_| call(config, &asked, &[]));
    let refused = refusal.map(|reason| Admission::Refused {
        reason,
        for_good: has_dropped_settings || !can_be_met(&note.request),
    });
    refused.or(recorded)
}

pub fn epilog(config: &Config, job: Job, began: Instant) -> Status {
    if config.dps.is_some() {
        crate::dps::start_cleanup(config);
    }
    let times = &[HookTime {
        hook: Hook::EpilogSlurmctld,
        elapsed: began.elapsed(),
    }];
    let has_failed = environment::number("SLURM_JOB_EXIT_CODE").is_some_and(|code| code != 0);
    let is_server_down = call(config, &EndJob { job, has_failed }, times).is_none();
    if is_server_down && config.queue.licence.is_some() {
        // The job that it is for could not start before its time. Mostly there is none.
        let slurm = Slurm::new(&config.slurm, SLURM_TIME_LIMIT);
        slurm.delete_reservation(FIRST_IN_LINE).ok();
    }
    Status::Done
}
