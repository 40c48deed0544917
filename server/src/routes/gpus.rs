//! The calls about single GPUs: the inventory and assignments.

use std::time::Duration;

use api::calls::inventory::{AssignGpu, FindGpus, ShowGpu, UnassignGpu};
use ledger::views::{self, GpuSearch};
use libpower::protocol::gpu_filter::GpuStatus;

use libpower::protocol::obstacle::Obstacle;
use libpower::text::is_plain_name;
use slurm::commands::{NodeState, Slurm, SlurmError};
use tokio::sync::Semaphore;

use super::admin::{act, refuse_under_dps};
use super::call::Reply;
use super::reading;
use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::error::ApiError;

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(5);

/// Each word of a filter is tried on every GPU, on the ledger's thread.
const LONGEST_FILTER: usize = 1024;

/// Any user can cause a query, and slurmctld must not be flooded.
static SLURM_QUERIES: Semaphore = Semaphore::const_new(4);

/// Just after a start, a node that is up cannot be told from one that is down.
pub async fn wait_for_agents(server: &Server) -> Result<(), ApiError> {
    server.engine.wait_while(views::is_warming_up, None).await
}

/// Asks Slurm about one node. It gives nothing if Slurm fails or is slow.
async fn query_slurm<T: Send + 'static>(
    server: &Server,
    node: &str,
    query: fn(&Slurm, Option<&str>) -> Result<T, SlurmError>,
) -> Option<T> {
    if !is_plain_name(node) {
        return None;
    }
    let permit = tokio::time::timeout(SLURM_TIME_LIMIT, SLURM_QUERIES.acquire());
    let permit = permit.await.ok()?;
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    let node = node.to_owned();
    blocking(move || {
        let _permit = permit;
        query(&slurm, Some(&node)).ok()
    })
    .await
}

async fn slurm_state(server: &Server, node: &str) -> Option<NodeState> {
    query_slurm(server, node, Slurm::node_states)
        .await?
        .remove(node)
}

pub async fn find(server: &Server, caller: Caller, call: FindGpus) -> Reply<FindGpus> {
    let mut filter = call.filter;
    let models: usize = filter.models.iter().map(|model| model.len() + 1).sum();
    if filter.search.len() + models + filter.states.len() > LONGEST_FILTER {
        return Err(ApiError::BadRequest(format!(
            "a filter's search, models and states may have {LONGEST_FILTER} characters together; \
             shorten it, and give long lists of nodes in `nodes`"
        )));
    }
    let page = reading::read(server, caller, move |ledger, privacy, now| {
        let nodes = views::selected_nodes(ledger, filter.nodes.take().as_deref())?;
        let search = GpuSearch {
            filter,
            shown: call.offset..call.offset.saturating_add(call.limit.unwrap_or(usize::MAX)),
            with_node_names: call.with_node_names,
            privacy,
        };
        Ok(views::find_gpus(ledger, &search, &nodes, now))
    });
    page.await
}

pub async fn show(server: &Server, caller: Caller, call: ShowGpu) -> Reply<ShowGpu> {
    let viewer = caller.visible_uid();
    let details = reading::read(server, caller, move |ledger, privacy, now| {
        let mut details = views::gpu_details(ledger, &call.node, call.index, viewer, now)?;
        privacy.redact_details(&mut details);
        Ok(details)
    });
    let mut details = details.await?;
    let node = details.gpu.node.clone();
    if details.gpu.state != GpuStatus::Down
        && let Some(state) = slurm_state(server, &node).await
        && state.is_closed()
    {
        details.notices.push(if state.is_down() {
            Obstacle::DownInSlurm(state.reason).to_string()
        } else {
            format!(
                "the node is drained in Slurm ({}), so it takes no jobs until `scontrol update \
                 NodeName={node} State=RESUME`",
                state.reason
            )
        });
    }
    // No hook runs when a job is suspended, so only Slurm knows its state.
    if details.workloads.iter().any(|it| it.job_id.is_some())
        && let Some(jobs) = query_slurm(server, &node, Slurm::placed_jobs).await
    {
        for job in jobs {
            let workloads = details.workloads.iter_mut();
            for workload in workloads.filter(|it| it.job_id == Some(job.id)) {
                workload.state.clone_from(&job.state);
            }
        }
    }
    Ok(details)
}

pub async fn assign(server: &Server, caller: Caller, call: AssignGpu) -> Reply<AssignGpu> {
    let share = call.share;
    wait_for_agents(server).await?;
    let state = slurm_state(server, share.node.as_deref().unwrap_or_default()).await;
    let down = state.filter(NodeState::is_down).map(|it| it.reason);
    refuse_under_dps(server)?;
    act(server, caller, move |ledger, actor| {
        ledger.assign(&share, down, actor)
    })
    .await
}

pub async fn unassign(server: &Server, caller: Caller, call: UnassignGpu) -> Reply<UnassignGpu> {
    let done = act(server, caller, move |ledger, actor| {
        ledger.unassign(&call.share, actor)
    });
    done.await
}
