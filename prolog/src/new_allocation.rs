//! Makes a job's allocation, from what Prolog was told or, if that was lost, from what Slurm shows.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use host::system::node_time;
use libpower::allocation::{
    AllocatedGpu, AllocationId, JobDevices, LocalAllocation, LocalState, NodeAllocation,
    Unidentified,
};
use libpower::clock::Uptime;
use libpower::pool::DEFAULT_POOL;
use libpower::protocol::sync::Generation;
use libpower::request::Request;
use libpower::text::quote;
use libpower::units::{JobId, Timestamp};
use slurm::commands::{AllocatedGres, SlurmError};
use slurm::conf::settings::settings;
use slurm::files::SlurmFiles;
use slurm::node_gres::NodeGres;
use tracing::warn;

use crate::node::NodeContext;
use crate::outcome::log_error;
use crate::task::Prolog;
use crate::{hidden, mapping};

const LEFT_IDLE: &str = "this node is inside a power budget, so such a GPU stays at its idle limit until \
                         the node's agent has identified it";

const LEFT_WITHOUT: &str = "Slurm has named none of the GPUs that this job asked for here, so none is set \
                            or measured; Slurm 22.05 does that just after a restart of slurmctld";

/// The job's part of this node, by Slurm's controller.
pub fn allocated_gres(node: &NodeContext, job: JobId) -> Result<AllocatedGres, SlurmError> {
    let mut parts = node.slurm.allocation(job)?.into_iter();
    let here = parts.find(|part| part.node == node.files.node);
    Ok(here.unwrap_or_default())
}

pub fn devices_of(allocation: &AllocatedGres) -> JobDevices {
    JobDevices {
        names: allocation.gpus.iter().map(ToString::to_string).collect(),
        indices: allocation.gpus.clone(),
        is_mps_share: false,
        is_left_without: allocation.is_left_without,
    }
}

/// The job's GPUs, and a notice for each that could not be identified.
pub fn gpus_of(
    node: &mut NodeContext,
    job: JobId,
    devices: &JobDevices,
) -> (Vec<AllocatedGpu>, Vec<String>) {
    let gres = node.load_gres();
    let (inventory, order) = node.map_devices(gres.as_ref());
    let has_several_types = gres.as_ref().is_ok_and(NodeGres::has_several_types);
    let shares_gpus = gres.as_ref().is_ok_and(NodeGres::shares_gpus);
    let mut names = devices.names.clone();
    let mut in_shares = devices.is_mps_share;
    if has_several_types || shares_gpus {
        let part = allocated_gres(node, job).map_err(log_error);
        let part = part.unwrap_or_default();
        // From 24.11, Prolog is told only the last type of a job that has GPUs of several.
        if has_several_types && part.gpus.len() > names.len() {
            names = devices_of(&part).names;
        }
        // A shard job's environment looks like a whole GPU's. In doubt, the GPU counts as shared.
        in_shares |= shares_gpus && (part.gpus.is_empty() || part.shares);
    }
    // Slurm's order may depend on GPUs that a device cgroup hides. Those that it leaves are the job's.
    if order.is_err()
        && let Some(driver) = &node.driver
    {
        let visible = Vec::from_iter(inventory.gpus.iter().filter(|gpu| driver.has_listed(gpu)));
        if visible.len() == names.len()
            && visible.iter().all(|gpu| gpu.slices.is_empty())
            && hidden::denied_gpus() > 0
        {
            names = visible.iter().map(|gpu| gpu.uuid.clone()).collect();
        }
    }
    mapping::job_gpus(&names, &devices.indices, &inventory, &order, in_shares)
}

/// Whether Slurm runs other Prolog scripts, which may come after this one.
fn has_other_prologs(node: &NodeContext) -> bool {
    let Ok(files) = SlurmFiles::load(&node.slurm.conf_path(), None) else {
        return true;
    };
    let prologs = Vec::from_iter(settings(&files.slurm_conf).filter(|pair| pair.is("Prolog")));
    !matches!(prologs[..], [only] if !only.value.contains('*'))
}

/// Does what the server would do, for as long as that has not answered.
fn apply_site_settings(node: &NodeContext, allocation: &mut NodeAllocation) {
    let record = node.record();
    let mut policy = &node.config.policy;
    if node.has_server() {
        policy = record.desired.policy_or(policy);
    } else {
        let tariff = node.config.energy.tariff();
        allocation.tariff = tariff.has_rates().then(|| Box::new(tariff));
        if allocation.job.qos.is_none() && !policy.defaults().qos.is_empty() {
            allocation.job.qos = node
                .slurm
                .qos(allocation.job.id)
                .map_err(log_error)
                .ok()
                .flatten();
        }
    }
    policy
        .defaults()
        .apply(&allocation.job, &mut allocation.job_policy.rules);
}

/// A node that the server has not yet answered goes by its config.
fn may_be_budgeted(node: &NodeContext) -> bool {
    let desired = node.record().desired;
    desired.budgeted || desired.generation == Generation(0) && node.expects_budget()
}

pub fn of_prolog(node: &mut NodeContext, prolog: &Prolog, began: &Uptime) -> LocalAllocation {
    let Prolog { job, request, .. } = prolog;
    let (gpus, mut unmapped) = gpus_of(node, job.id, &prolog.devices);
    unmapped.iter().for_each(log_error);
    let is_left_idle = !unmapped.is_empty() && may_be_budgeted(node);
    if is_left_idle {
        unmapped.push(LEFT_IDLE.to_owned());
    }
    let now = node_time();
    let age_ms = now.uptime.uptime_ns.saturating_sub(began.uptime_ns) / 1_000_000;
    let started = Timestamp(now.wall.0.saturating_sub(age_ms));
    let random = RandomState::new().hash_one(job.id);
    let mut allocation = NodeAllocation {
        id: AllocationId(format!("{:012x}-{random:016x}", now.wall.0)),
        node: node.files.node.clone(),
        job: job.clone(),
        request: *request,
        has_asked: *request != Request::NONE
            || !prolog.notices.is_empty()
            || job.pool.is_some()
            || is_left_idle,
        started,
        start_uptime: Some(began.clone()),
        gpus,
        has_unknown_gpus: !unmapped.is_empty(),
        notices: [&prolog.notices[..], &unmapped].concat(),
        awaits_job_policy: node.has_server(),
        ..NodeAllocation::default()
    };
    if prolog.devices.is_left_without {
        (allocation.has_asked, allocation.has_unknown_gpus) = (true, true);
        allocation.add_notice(LEFT_WITHOUT.to_owned());
    }
    if node.has_server()
        && job.cluster.is_some()
        && let Some(other) = job.other_cluster(node.slurm.cluster_name().as_deref())
    {
        allocation.has_asked = true;
        allocation.add_notice(format!(
            "this job belongs to the Slurm cluster {}, and this node to another, so gpupowerd \
             grants it no power and keeps no record of it",
            quote(other)
        ));
    }
    if let Some(pool) = &job.pool
        && !node.has_server()
        && pool != DEFAULT_POOL
    {
        let pool = quote(pool);
        let why = format!("there is no pool {pool}, because this cluster runs no gpupowerd");
        allocation.job_policy.refusal = Some(why);
    }
    if prolog.has_other_nodes && !node.has_server() {
        allocation.clock_obstacle =
            Some("a job's nodes can move together only through gpupowerd".to_owned());
    }
    apply_site_settings(node, &mut allocation);
    if let Some(outcome) = &prolog.dps {
        let gpus_here = node.inventory.as_ref().map_or(0, |seen| seen.gpus.len());
        allocation.note_dps(outcome.clone(), gpus_here);
    }
    let mut local = LocalState {
        needs_check: prolog.dps.is_none() && (prolog.is_wrapped || has_other_prologs(node)),
        ..LocalState::default()
    };
    if !unmapped.is_empty() {
        local.unidentified = Some(Unidentified {
            devices: prolog.devices.clone(),
            notices: unmapped,
        });
    }
    LocalAllocation { allocation, local }
}

/// The allocation of a job that has been running for `elapsed` without one.
pub fn adopted(node: &mut NodeContext, prolog: &Prolog, elapsed: Duration) -> LocalAllocation {
    let mut began = host::system::uptime();
    began.uptime_ns = began.uptime_ns.saturating_sub(elapsed.as_nanos() as u64);
    let mut new = of_prolog(node, prolog, &began);
    new.allocation.adopted = true;
    // The job's first task may bring its options.
    new.local.needs_check = prolog.request == Request::NONE;
    if !prolog.devices.is_of_gpu_job() {
        let notice = "its GPUs are left untouched: Slurm does not show which ones it shares";
        new.allocation.has_unknown_gpus = true;
        new.allocation.add_notice(notice.to_owned());
    }
    new
}

/// `None` if the job has no GPUs here. Only `request` comes from elsewhere than Slurm's controller.
pub fn by_slurm(
    node: &mut NodeContext,
    id: JobId,
    request: Request,
) -> Result<Option<LocalAllocation>, SlurmError> {
    let part = allocated_gres(node, id)?;
    if !part.has_gpus() {
        return Ok(None);
    }
    let mut shown = node.slurm.show_job(id)?;
    if !shown.is_running {
        return Ok(None);
    }
    shown.job.account = node.slurm.account(id)?;
    warn!("job {id}: adopted, because its Prolog was lost");
    let prolog = Prolog {
        job: shown.job,
        request,
        devices: devices_of(&part),
        ..Prolog::default()
    };
    Ok(Some(adopted(node, &prolog, shown.elapsed)))
}
