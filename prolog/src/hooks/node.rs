//! Prolog and Epilog, and the restore that an admin runs by hand.

use std::hash::{BuildHasher, RandomState};
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use api::client::Client;
use api::hook_time::{self, Hook};
use host::config::Config;
use host::node_files::{FileError, NodeFiles};
use host::slurm::Slurm;
use host::system::{node_name, now};
use libpower::converge::Exchange;
use libpower::hold::{EndedBy, Ending, Hold, HoldId};
use libpower::job::Job;
use libpower::meter::Meter;
use libpower::node::Record;
use libpower::pool::DEFAULT_POOL;
use libpower::request::Request;
use libpower::sync::{Mode, Report};
use libpower::text::quote;
use libpower::units::JobId;
use libpower::wish::Ruling;

use crate::converge::{Link, Step, confirm, release_gone};
use crate::entry::Status;
use crate::nvml::Driver;
use crate::station::{SLURM_TIME_LIMIT, Station, open_driver};
use crate::{HookError, environment, log, mapping, probe};

pub type OpenDriver<'a> = &'a dyn Fn() -> Result<Driver, String>;

/// How long a hook may wait for a raise. The rest of its deadline is for the last exchange.
pub fn wait_limit(config: &Config) -> Instant {
    Instant::now() + config.hook.deadline.0 * 7 / 10
}

/// The process ends with the hook, and that lets go of NVML sooner than unloading it would.
fn until_exit(station: Station) -> ManuallyDrop<Station> {
    ManuallyDrop::new(station)
}

pub fn prolog(config: &Config, job: &Job, driver: OpenDriver) -> Result<(), HookError> {
    let wait_until = wait_limit(config);
    let devices = Some(environment::devices())
        .filter(|devices| !devices.is_empty())
        .unwrap_or_else(|| devices_by_slurm(config, job));
    if devices.is_empty() {
        return Ok(());
    }
    let mut station = until_exit(Station::new(config, &node_name(), driver())?);
    let mut hold = new_hold(&mut station, job, &devices);
    crate::dps::brief(&station, &mut hold);
    let gone = station.holds_gone_by_slurm(Some(job.id));
    let open = |record: &mut Record| {
        release_gone(record, &gone);
        record.open(hold.clone(), now());
    };
    let link = if config.server.url.is_some() {
        Link::AboutToAsk
    } else {
        Link::Down
    };
    let report = station
        .converge(Step {
            change: &open,
            ..Step::after(link)
        })
        .inspect_err(|error| record_failure(&station, &hold, error))?;
    let running: Vec<_> = report.holds.iter().map(|hold| hold.job.id).collect();
    station.files.prune(&running).unwrap_or_else(log::problem);
    if let Some(launcher) = environment::launcher(config) {
        station
            .files
            .set_launcher(&launcher)
            .unwrap_or_else(log::problem);
    }
    exchange(&station, report, Some((job.id, wait_until)))
}

/// After a restart of slurmctld, Slurm 22.05 tells Prolog of no GPUs although the job has some.
fn devices_by_slurm(config: &Config, job: &Job) -> Vec<String> {
    let nodes = Slurm::new(&config.slurm, SLURM_TIME_LIMIT)
        .allocation(job.id)
        .unwrap_or_default();
    let here = nodes
        .into_iter()
        .filter(|allocation| allocation.node == node_name());
    here.flat_map(|allocation| allocation.gpus)
        .map(|index| index.to_string())
        .collect()
}

fn new_hold(station: &mut Station, job: &Job, devices: &[String]) -> Hold {
    let gres = station.load_gres();
    let (inventory, order) = station.survey(gres.as_ref());
    // From 24.11, Prolog is told only the last type of a job that has GPUs of several.
    let all_types = gres
        .as_ref()
        .is_ok_and(|gres| gres.has_several_types())
        .then(|| devices_by_slurm(station.config, job));
    let devices = all_types
        .as_deref()
        .filter(|all| all.len() > devices.len())
        .unwrap_or(devices);
    let (request, mut notices) = environment::request();
    let has_asked = request != Request::NONE || !notices.is_empty() || job.pool.is_some();
    // A shard job's environment looks like a whole GPU's, so Slurm is asked. In doubt, the GPU counts as shared.
    let in_shares = environment::variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
        .is_some_and(|share| share != "100")
        || gres.is_ok_and(|gres| gres.shares_gpus()) && {
            let nodes = station
                .slurm
                .allocation(job.id)
                .map_err(log::problem)
                .unwrap_or_default();
            !nodes.iter().any(|node| {
                node.node == station.files.node && !node.gpus.is_empty() && !node.shares
            })
        };
    let (mut gpus, unmapped) = mapping::job_gpus(
        devices,
        &environment::indices("SLURM_JOB_GPUS"),
        &inventory,
        &order,
        in_shares,
    );
    unmapped.iter().for_each(log::problem);
    let has_unknown_gpus = !unmapped.is_empty();
    notices.extend(unmapped);
    let started = now();
    for gpu in &mut gpus {
        gpu.meter = Meter::start(station.counters(&gpu.uuid), started);
    }
    let awaits_ruling = station.config.server.url.is_some();
    let no_such_pool = job
        .pool
        .as_ref()
        .filter(|pool| !awaits_ruling && *pool != DEFAULT_POOL);
    let refusal = no_such_pool.map(|pool| {
        format!(
            "there is no pool {}, because this cluster runs no gpupowerd",
            quote(pool)
        )
    });
    let id = HoldId(format!(
        "{:012x}-{:016x}",
        started.0,
        RandomState::new().hash_one(job.id)
    ));
    Hold {
        id,
        node: station.files.node.clone(),
        job: job.clone(),
        request,
        has_asked,
        started,
        gpus,
        has_unknown_gpus,
        notices,
        awaits_ruling,
        ruling: Ruling {
            refusal,
            ..Ruling::default()
        },
        ..Hold::default()
    }
}

/// Leaves word for the user and the server when the record is out of reach.
fn record_failure(station: &Station, hold: &Hold, error: &FileError) {
    let mut hold = Hold {
        gpus: Vec::new(),
        has_unknown_gpus: true,
        awaits_ruling: false,
        ..hold.clone()
    };
    hold.add_notice(format!("the GPUs are left untouched: {error}"));
    station.files.publish(&hold).unwrap_or_else(log::problem);
    hold.ending = Some(Ending {
        at: now(),
        by: EndedBy::LostRecord,
    });
    if station.config.server.url.is_some() {
        station.files.post(&hold).unwrap_or_else(log::problem);
    }
}

/// Epilog also runs for jobs without GPUs, which must never load NVML.
pub fn has_work_at_epilog(config: &Config, job: &Job) -> bool {
    let has_hold = |record: Record| {
        record
            .holds
            .iter()
            .any(|hold| Record::is_ended_by_epilog(hold, job))
    };
    !environment::devices().is_empty()
        || NodeFiles::new(&config.state_dir, &node_name())
            .and_then(|files| files.read_record())
            .is_ok_and(has_hold)
}

pub fn epilog(config: &Config, job: &Job, driver: OpenDriver) -> Result<(), HookError> {
    let station = until_exit(Station::with_known_gpus(config, &node_name(), driver())?);
    let end = |record: &mut Record| {
        record.end_holds(EndedBy::Epilog, now(), |hold| {
            Record::is_ended_by_epilog(hold, job)
        })
    };
    let link = if config.server.url.is_some() {
        Link::Pending
    } else {
        Link::Down
    };
    let report = station.converge(Step {
        change: &end,
        ..Step::after(link)
    });
    // A Prolog that could not reach the record left its hold in the job's file alone.
    for hold in station
        .files
        .job_holds(job.id)
        .unwrap_or_default()
        .into_iter()
        .filter(|hold| hold.is_open() && hold.gpus.is_empty())
    {
        station
            .files
            .publish(&Hold {
                ending: Some(Ending {
                    at: now(),
                    by: EndedBy::Epilog,
                }),
                ..hold
            })
            .unwrap_or_else(log::problem);
    }
    let report = report?;
    hook_time::tell_with_next_call(Hook::Epilog);
    exchange(&station, report, None)
}

/// Reports and applies until the server has seen the result.
/// `starting` is a job whose settings are yet to be applied, and how long it may wait for a raise.
pub fn exchange(
    station: &Station,
    mut report: Report,
    starting: Option<(JobId, Instant)>,
) -> Result<(), HookError> {
    let Some(client) = Client::of(station.config) else {
        return Ok(());
    };
    let go_on_alone = |error| match &starting {
        Some(_) => station
            .converge(Step::after(Link::Down))
            .map_or_else(HookError::from, |_| HookError::from(error)),
        None => HookError::from(error),
    };
    let client = client.map_err(go_on_alone)?;
    let mut untimed = starting.map(|_| Hook::Prolog);
    let mut exchange = Exchange::new(starting.map(|(job, _)| job));
    let mut applied = None;
    while !exchange.is_over() {
        let answer = match applied.filter(|applied| exchange.only_confirms(applied, &report)) {
            Some(applied) => confirm(&client, report, &applied),
            None => station.sync(&client, report, exchange.wait).map(Some),
        };
        let Some((desired, sent)) = answer.map_err(go_on_alone)? else {
            break;
        };
        let is_known = desired.has_inventory && sent.inventory.is_some();
        let time_left = starting.map_or(Duration::ZERO, |(_, until)| {
            until.saturating_duration_since(Instant::now())
        });
        if !exchange.must_apply(&desired, &sent, time_left) {
            break;
        }
        applied = Some(desired.clone());
        report = station.converge(Step::after(Link::answered(desired, sent)))?;
        // This process has one view of its GPUs, and has sent it.
        report.inventory.take_if(|_| is_known);
        if let Some(hook) = untimed.take_if(|_| exchange.wait.is_zero()) {
            hook_time::tell_with_next_call(hook);
        }
    }
    Ok(())
}

/// Works without the server, and lasts until the node's next exchange with it or its next job.
pub fn restore(config: &Config, node: &str) -> Result<Status, HookError> {
    if config.dps.is_some() {
        return Err(HookError::Incomplete("DPS owns these GPUs' settings, so nothing is written; remove [dps] from gpupower.toml first".to_owned()));
    }
    let station = Station::new(config, node, open_driver(config))?;
    let mode = station
        .files
        .read_record()
        .map(|record| record.desired.mode)
        .unwrap_or_default();
    let report = station.converge(Step {
        change: &|record| record.desired.mode = Mode::Restore,
        ..Step::after(Link::Down)
    })?;
    let resume = |record: &mut Record| {
        record.desired.mode = mode;
        // Or the next step would put the running jobs' settings back.
        record.holds.iter_mut().for_each(Hold::give_up_settings);
    };
    station.converge(Step {
        change: &resume,
        ..Step::after(Link::AboutToAsk)
    })?;
    let unrestored = report
        .gpus
        .iter()
        .find(|gpu| gpu.found_limit.is_some() || gpu.fault.is_some());
    match report.problem.or(unrestored.map(|gpu| {
        format!(
            "{}: {}",
            gpu.uuid,
            gpu.fault.as_deref().unwrap_or("not restored")
        )
    })) {
        Some(problem) => Err(HookError::Incomplete(format!(
            "{node} is not wholly restored: {problem}"
        ))),
        None => Ok(probe::print(&format!(
            "{node}: every GPU is as it was found"
        ))),
    }
}
