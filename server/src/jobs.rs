//! The calls about jobs. A user sees and changes only their own.

use std::sync::Arc;

use api::calls::{EndJob, ListJobs, SetJob, ShowJob, StartJob};
use axum::Router;
use ledger::{Actor, Ledger, Refusal};
use libpower::allocation::NodeAllocation;
use libpower::protocol::admission::Admission;
use libpower::protocol::operation::Operation;
use libpower::run::{Run, RunReport};

use crate::engine::{Fault, State};
use crate::handlers::govern;
use crate::http::{Caller, Routes, blocking};
use crate::{Server, accounts};

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .call(start_job)
        .call(end_job)
        .call(show_job)
        .call(list_jobs)
        .call(set_job)
}

async fn start_job(
    server: Arc<Server>,
    _: Caller,
    StartJob { start }: StartJob,
) -> Result<Admission, Fault> {
    accounts::refresh_for(&server, &start).await?;
    server
        .engine
        .change(|state, now| Ok(state.ledger.admit(start, now)))
        .await
}

async fn set_job(
    server: Arc<Server>,
    caller: Caller,
    SetJob { job, change }: SetJob,
) -> Result<Operation, Fault> {
    let set = move |ledger: &mut Ledger, actor: Actor| {
        if !caller.is_admin && ledger.running(job)?.job.uid != caller.uid {
            return Err(Refusal(format!(
                "permission denied: job {job} belongs to another user"
            )));
        }
        ledger.set_job(job, change, actor)
    };
    govern(server, caller, set).await
}

async fn end_job(server: Arc<Server>, _: Caller, EndJob { job }: EndJob) -> Result<(), Fault> {
    let end = move |state: &mut State, now| {
        state.ledger.end_job(&job, now);
        Ok(())
    };
    server.engine.change(end).await
}

/// Adds the running jobs' latest telemetry, which is not stored.
pub async fn reports_of(
    server: &Server,
    mut runs: Vec<(Run, Vec<NodeAllocation>)>,
) -> Result<Vec<RunReport>, Fault> {
    let refresh = move |ledger: &Ledger, now| {
        for (run, allocations) in &mut runs {
            let live: std::collections::HashMap<_, _> = ledger
                .open_allocations_of(run.id)
                .into_iter()
                .map(|allocation| (&allocation.id, allocation))
                .collect();
            for (allocation, live) in allocations
                .iter_mut()
                .filter_map(|allocation| live.get(&allocation.id).map(|live| (allocation, live)))
            {
                allocation
                    .gpus
                    .iter_mut()
                    .zip(&live.gpus)
                    .for_each(|(gpu, live)| gpu.meter = live.meter);
            }
        }
        (runs, now)
    };
    let (runs, now) = server.engine.read(refresh).await?;
    Ok(runs
        .into_iter()
        .map(|(run, allocations)| RunReport::new(run, allocations, now))
        .collect())
}

async fn show_job(
    server: Arc<Server>,
    caller: Caller,
    ShowJob { job }: ShowJob,
) -> Result<Option<RunReport>, Fault> {
    let reader = Arc::clone(&server);
    let found = blocking(move || reader.history.latest_run(job)).await?;
    if found
        .as_ref()
        .is_some_and(|(run, _)| !caller.is_admin && run.job.uid != caller.uid)
    {
        return Err(Fault::Forbidden(format!(
            "permission denied: job {job} belongs to another user"
        )));
    }
    Ok(reports_of(&server, Vec::from_iter(found)).await?.pop())
}

async fn list_jobs(
    server: Arc<Server>,
    caller: Caller,
    ListJobs { filter, limit }: ListJobs,
) -> Result<Vec<RunReport>, Fault> {
    let reader = Arc::clone(&server);
    let owner = (!caller.is_admin).then_some(caller.uid);
    let runs = blocking(move || reader.history.runs(&filter, owner, limit)).await?;
    reports_of(&server, runs).await
}
