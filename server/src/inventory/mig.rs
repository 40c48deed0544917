//! Partitioning's dealings with Slurm. The ledger holds the change, so a restart picks up any step again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use api::calls::inventory::{PlanMig, SetMig, ShowMig};
use ledger::{Ledger, Refusal};
use libpower::gpu::DetectedGpu;
use libpower::gpu::mig::ChangeId;
use libpower::job::SlurmJob;
use libpower::protocol::mig::{ConfLines, MigChangeView, MigPhase, MigPlan, MigRequest};
use slurm::commands::Slurm;
use slurm::conf::new_lines::conf_lines;
use slurm::files::SlurmFiles;
use tokio::sync::Notify;

use super::{POLL, hear_agents};
use crate::Server;
use crate::engine::{Fault, State};
use crate::handlers::act;
use crate::http::{Caller, blocking};

const PLAN_TIME_LIMIT: Duration = Duration::from_secs(4);
const SLURM_TIME_LIMIT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Each takes a command of its own, and one is enough to refuse. The ledger names the rest.
const MOST_JOBS_ASKED_ABOUT: usize = 20;

static CHANGE_STARTED: Notify = Notify::const_new();

/// Marks the nodes that one change has drained, and so the only ones that it may resume.
fn drain_reason(change: ChangeId) -> String {
    format!("gpupower: MIG partitioning {}", change.0)
}

/// The jobs that Slurm has given GPUs of the nodes that would change.
async fn jobs_in_the_way(server: &Server, request: &MigRequest) -> Result<Vec<SlurmJob>, Fault> {
    hear_agents(server).await?;
    let request = request.clone();
    let plan = server
        .engine
        .read(move |ledger, now| ledger.mig_plan(&request, &[], now));
    let nodes: Vec<String> = plan.await??.nodes_to_change().cloned().collect();
    if nodes.is_empty() {
        return Ok(Vec::new());
    }
    let slurm = Slurm::new(&server.config.slurm, PLAN_TIME_LIMIT);
    let jobs = blocking(move || slurm.gpu_jobs(&nodes, MOST_JOBS_ASKED_ABOUT)).await;
    let unknown = |error| {
        Refusal(format!(
            "partitioning needs Slurm, to keep jobs off the nodes: {error}"
        ))
    };
    Ok(jobs.map_err(unknown)?)
}

pub async fn plan(
    server: Arc<Server>,
    _: Caller,
    PlanMig { request }: PlanMig,
) -> Result<MigPlan, Fault> {
    let jobs = jobs_in_the_way(&server, &request).await?;
    let plan = server
        .engine
        .read(move |ledger, now| ledger.mig_plan(&request, &jobs, now));
    Ok(plan.await??)
}

pub async fn set(
    server: Arc<Server>,
    caller: Caller,
    SetMig { request }: SetMig,
) -> Result<ChangeId, Fault> {
    let jobs = jobs_in_the_way(&server, &request).await?;
    // In a task of its own, because a caller that hangs up cancels this one.
    let start = tokio::spawn(async move {
        let id = act(server, caller, move |ledger, actor| {
            ledger.start_partitioning(&request, &jobs, actor)
        })
        .await;
        CHANGE_STARTED.notify_one();
        id
    });
    start.await.map_err(|_| Fault::NotStored)?
}

pub async fn show(
    server: Arc<Server>,
    _: Caller,
    ShowMig { id, wait_ms }: ShowMig,
) -> Result<MigChangeView, Fault> {
    let deadline = Instant::now() + Duration::from_millis(wait_ms).min(LONGEST_WAIT);
    let is_waiting = |ledger: &Ledger, _| ledger.is_partitioning();
    while Instant::now() < deadline && server.engine.read(is_waiting).await? {
        tokio::time::sleep(POLL).await;
    }
    let look = move |ledger: &Ledger, _| {
        let change = ledger.mig_change(id)?;
        let nodes = change.completed.then(|| ledger.partitioned_nodes(&change));
        Ok::<_, Refusal>((change, nodes))
    };
    let (mut change, nodes) = server.engine.read(look).await??;
    if let Some(nodes) = nodes.filter(|nodes| !nodes.is_empty()) {
        change.lines = blocking(move || lines_for(&server, &nodes)).await;
    }
    Ok(change)
}

fn lines_for(server: &Server, nodes: &[(String, Vec<DetectedGpu>)]) -> ConfLines {
    let path = Slurm::new(&server.config.slurm, PLAN_TIME_LIMIT).conf_path();
    let (files, unread) = match SlurmFiles::load(&path, None) {
        Ok(files) => (files, None),
        Err(error) => (SlurmFiles::default(), Some(error)),
    };
    let mut lines = conf_lines(&files.slurm_conf, &files.gres_conf, nodes);
    if let Some(error) = unread {
        lines.notes = vec![format!(
            "gpupowerd {error}, so put each Gres= on the nodes' own lines in slurm.conf"
        )];
    }
    lines
}

pub async fn carry_out_changes(server: Arc<Server>) {
    loop {
        match advance(&server).await {
            Ok(Some(pause)) => tokio::time::sleep(pause).await,
            Ok(None) => CHANGE_STARTED.notified().await,
            // The engine has logged why it could not store the step.
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

/// Takes the next step of the change in progress, if there is one, and gives the pause before another.
async fn advance(server: &Server) -> Result<Option<Duration>, Fault> {
    let Some((id, phase, nodes)) = server.engine.read(|ledger, _| ledger.mig_work()).await? else {
        return Ok(None);
    };
    let (slurm, reason) = (
        Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT),
        drain_reason(id),
    );
    match phase {
        MigPhase::Draining => {
            // In this order: no job can start after the look, and any that started before it shows.
            let jobs = blocking(move || {
                slurm.drain(&nodes, &reason)?;
                slurm.gpu_jobs(&nodes, MOST_JOBS_ASKED_ABOUT)
            });
            let jobs = jobs.await.map_err(|error| error.to_string());
            let begin = |state: &mut State, now| {
                state.ledger.begin_partitioning(jobs, now);
                Ok(())
            };
            server.engine.change(begin).await?;
        }
        MigPhase::Resuming => {
            let resumed = blocking(move || slurm.undrain(&nodes, &reason)).await;
            let has_failed = resumed.is_err();
            let end = |state: &mut State, now| {
                state
                    .ledger
                    .end_partitioning(resumed.map_err(|error| error.to_string()), now);
                Ok(())
            };
            server.engine.change(end).await?;
            if has_failed {
                return Ok(Some(RETRY_PAUSE));
            }
        }
        MigPhase::Partitioning | MigPhase::Finished => {}
    }
    Ok(Some(POLL))
}
