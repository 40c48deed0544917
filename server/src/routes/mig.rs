//! The calls that plan, start and show MIG partitioning. `tasks::mig` carries it out.

use std::time::{Duration, Instant};

use api::calls::inventory::{PlanMig, SetMig, ShowMig};
use ledger::{Refusal, views};
use libpower::gpu::DetectedGpu;
use libpower::job::SlurmJob;
use libpower::protocol::mig::{ConfLines, MigRequest};
use slurm::commands::Slurm;
use slurm::conf::new_lines::conf_lines;
use slurm::files::SlurmFiles;

use super::admin::act;
use super::call::Reply;
use super::gpus::wait_for_agents;
use super::request_log;
use libpower::hostlist::fold;
use libpower::protocol::mig::{MigChangeView, NodeVerdict};
use slurm::commands::NodeState;

use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::engine::Engine;
use crate::error::ApiError;
use crate::tasks::mig::{CHANGE_STARTED, MOST_JOBS_ASKED_ABOUT};

const SLURM_TIME_LIMIT: Duration = Duration::from_secs(4);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

async fn plan_around(engine: &Engine, request: MigRequest, jobs: Vec<SlurmJob>) -> Reply<PlanMig> {
    let plan = engine.read(move |ledger, now| views::mig_plan(ledger, &request, &jobs, now));
    Ok(plan.await??)
}

/// The jobs that Slurm has given GPUs of the nodes that would change.
async fn jobs_in_the_way(server: &Server, request: &MigRequest) -> Result<Vec<SlurmJob>, ApiError> {
    wait_for_agents(server).await?;
    let plan = plan_around(&server.engine, request.clone(), Vec::new()).await?;
    let nodes: Vec<String> = plan.nodes_to_change().cloned().collect();
    if nodes.is_empty() {
        return Ok(Vec::new());
    }
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    let jobs = blocking(move || slurm.gpu_jobs(&nodes, MOST_JOBS_ASKED_ABOUT)).await;
    let why = "partitioning needs Slurm, to keep jobs off the nodes";
    Ok(jobs.map_err(|error| Refusal(format!("{why}: {error}")))?)
}

pub async fn plan(server: &Server, _: Caller, call: PlanMig) -> Reply<PlanMig> {
    let jobs = jobs_in_the_way(server, &call.request).await?;
    plan_around(&server.engine, call.request, jobs).await
}

pub async fn set(server: &'static Server, caller: Caller, call: SetMig) -> Reply<SetMig> {
    let jobs = jobs_in_the_way(server, &call.request).await?;
    // This runs in a task of its own, because a handler is cancelled when its caller hangs up.
    let start = tokio::spawn(async move {
        let id = act(server, caller, move |ledger, actor| {
            ledger.start_partitioning(&call.request, &jobs, actor)
        })
        .await;
        CHANGE_STARTED.notify_one();
        id
    });
    start.await.map_err(|_| ApiError::Unconfirmed)?
}

pub async fn show(server: &'static Server, _: Caller, call: ShowMig) -> Reply<ShowMig> {
    let wait = Duration::from_millis(call.wait_ms).min(LONGEST_WAIT);
    request_log::note_wait(wait);
    let deadline = Some(Instant::now() + wait);
    let engine = &server.engine;
    engine.wait_while(views::is_partitioning, deadline).await?;
    let found = engine.read(move |ledger, _| {
        let change = views::mig_change(ledger, call.id)?;
        let nodes = if change.completed {
            views::partitioned_nodes(ledger, &change)
        } else {
            Vec::new()
        };
        Ok::<_, Refusal>((change, nodes))
    });
    let (mut change, nodes) = found.await??;
    if !nodes.is_empty() {
        change.lines = blocking(move || lines_for(server, &nodes)).await;
    }
    let slurm = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT);
    Ok(blocking(move || MigChangeView {
        next_steps: next_steps(&slurm, &change),
        ..change
    })
    .await)
}

fn next_steps(slurm: &Slurm, change: &MigChangeView) -> Vec<String> {
    let mut steps = Vec::new();
    if change
        .nodes
        .iter()
        .any(|node| node.result == NodeVerdict::NeedsReset)
    {
        steps.push(
            "After the reset, `gpupower mig status` prints those nodes' lines for Slurm."
                .to_owned(),
        );
    }
    if change.lines.slurm_conf.is_empty() {
        return steps;
    }
    steps.push(
        "Once the files have these lines, restart slurmctld and the nodes' slurmd, and run \
         `gpupower gres check`."
            .to_owned(),
    );
    let states = slurm.node_states(None);
    let mut done = Vec::from_iter(
        change
            .nodes
            .iter()
            .filter(|it| it.result == NodeVerdict::Done),
    );
    done.retain(|it| match &states {
        Ok(states) => states.get(&it.node).is_some_and(NodeState::is_closed),
        Err(_) => change.keep_drained,
    });
    steps.push(match fold(done.iter().map(|it| &it.node)) {
        none if none.is_empty() => {
            "Until then Slurm hands out the GPUs by its old lines.".to_owned()
        }
        nodes => format!(
            "Then resume the nodes that are left drained, with `scontrol update \
             NodeName={nodes} State=RESUME`."
        ),
    });
    steps
}

fn lines_for(server: &Server, nodes: &[(String, Vec<DetectedGpu>)]) -> ConfLines {
    let path = Slurm::new(&server.config.slurm, SLURM_TIME_LIMIT).conf_path();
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
