//! The calls about single GPUs: the inventory, assignments and partitioning.

mod mig;

use std::sync::Arc;
use std::time::Duration;

use api::calls::inventory::{AssignGpu, FindGpus, ShowGpu, UnassignGpu};
use axum::Router;
use libpower::protocol::gpu_details::GpuDetails;
use libpower::protocol::gpu_filter::GpuStatus;
use libpower::protocol::gpus::GpuPage;
use libpower::protocol::groups::Assigned;
use libpower::protocol::obstacle::Obstacle;
use libpower::text::is_plain_name;
use slurm::commands::{Slurm, SlurmError};
use tokio::sync::Semaphore;

use crate::Server;
use crate::engine::Fault;
use crate::handlers::{act, govern};
use crate::http::{Caller, Routes, blocking};

const GLANCE_TIME_LIMIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(50);

/// Any user can ask for a glance at Slurm, and a slow slurmctld must not tie up the threads that MUNGE needs.
static GLANCES: Semaphore = Semaphore::const_new(2);

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .call(find_gpus)
        .call(show_gpu)
        .call(assign)
        .call(|server, caller, UnassignGpu { share }| {
            act(server, caller, move |ledger, actor| {
                ledger.unassign(&share, actor)
            })
        })
        .call(mig::plan)
        .call(mig::set)
        .call(mig::show)
}

pub fn start(server: &Arc<Server>) {
    tokio::spawn(mig::carry_out_changes(Arc::clone(server)));
}

/// Just after a start, a node that is up cannot be told from one that is down.
async fn hear_agents(server: &Server) -> Result<(), Fault> {
    while server
        .engine
        .read(|ledger, _| ledger.is_warming_up())
        .await?
    {
        tokio::time::sleep(POLL).await;
    }
    Ok(())
}

/// Slurm's word on one node, where an answer can do without it.
async fn glance<T: Send + 'static>(
    server: &Server,
    node: &str,
    ask: fn(&Slurm, Option<&str>) -> Result<T, SlurmError>,
) -> Option<T> {
    let node = is_plain_name(node).then(|| node.to_owned())?;
    let turn = tokio::time::timeout(GLANCE_TIME_LIMIT, GLANCES.acquire())
        .await
        .ok()?;
    let slurm = Slurm::new(&server.config.slurm, GLANCE_TIME_LIMIT);
    blocking(move || {
        let _turn = turn;
        ask(&slurm, Some(&node)).ok()
    })
    .await
}

/// The reason, if Slurm shows the node down.
async fn down_in_slurm(server: &Server, node: &str) -> Option<String> {
    let state = glance(server, node, Slurm::node_states)
        .await?
        .remove(node)?;
    state.is_down().then_some(state.reason)
}

async fn find_gpus(server: Arc<Server>, _: Caller, call: FindGpus) -> Result<GpuPage, Fault> {
    let page = server.engine.read(move |ledger, now| {
        ledger.find_gpus(
            &call.filter,
            call.offset,
            call.limit,
            call.with_node_names,
            now,
        )
    });
    Ok(page.await??)
}

async fn show_gpu(
    server: Arc<Server>,
    caller: Caller,
    ShowGpu { node, index }: ShowGpu,
) -> Result<GpuDetails, Fault> {
    let viewer = (!caller.is_admin).then_some(caller.uid);
    let details = server
        .engine
        .read(move |ledger, now| ledger.gpu_details(&node, index, viewer, now));
    let mut details = details.await??;
    let node = details.gpu.node.clone();
    if details.gpu.state != GpuStatus::Down {
        let down = down_in_slurm(&server, &node)
            .await
            .map(Obstacle::DownInSlurm);
        details.notices.extend(down.map(|down| down.to_string()));
    }
    // No hook tells of a job that is suspended.
    if details.workloads.iter().any(|it| it.job_id.is_some()) {
        for job in glance(&server, &node, Slurm::placed_jobs)
            .await
            .into_iter()
            .flatten()
        {
            let workloads = details.workloads.iter_mut();
            for workload in workloads.filter(|it| it.job_id == Some(job.id)) {
                workload.state.clone_from(&job.state);
            }
        }
    }
    Ok(details)
}

async fn assign(
    server: Arc<Server>,
    caller: Caller,
    AssignGpu { share }: AssignGpu,
) -> Result<Assigned, Fault> {
    hear_agents(&server).await?;
    let down = down_in_slurm(&server, share.node.as_deref().unwrap_or_default()).await;
    govern(server, caller, move |ledger, actor| {
        ledger.assign(&share, down, actor)
    })
    .await
}
