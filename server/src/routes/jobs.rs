//! The calls about jobs. A user sees and changes only their own.

use std::collections::HashMap;
use std::sync::Arc;

use api::calls::{EndJob, ListJobs, SetJob, ShowJob, StartJob};
use axum::Router;
use ledger::{AdminCommand, Ledger, Observation, views};
use libpower::allocation::NodeAllocation;
use libpower::protocol::admission::Admission;
use libpower::protocol::operation::Operation;
use libpower::run::{Run, RunReport};

use super::accounts;
use super::admin::apply;
use super::call::CallRoutes;
use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::error::ApiError;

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
) -> Result<Admission, ApiError> {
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
) -> Result<Operation, ApiError> {
    let owner = caller.visible_uid();
    apply(server, caller, AdminCommand::SetJob { job, change, owner }).await
}

async fn end_job(server: Arc<Server>, _: Caller, EndJob { job }: EndJob) -> Result<(), ApiError> {
    server.engine.observe(Observation::JobEnded(job)).await
}

/// The reports of stored runs, with the latest telemetry of those that are running.
pub async fn reports_of(
    server: &Server,
    mut runs: Vec<(Run, Vec<NodeAllocation>)>,
) -> Result<Vec<RunReport>, ApiError> {
    let refreshed = server.engine.read(move |ledger, now| {
        for (run, allocations) in &mut runs {
            copy_live_meters(ledger, run, allocations);
        }
        (runs, now)
    });
    let (runs, now) = refreshed.await?;
    Ok(runs
        .into_iter()
        .map(|(run, allocations)| RunReport::new(run, allocations, now))
        .collect())
}

/// A running job's meters change with every report, so only the ledger has the latest.
fn copy_live_meters(ledger: &Ledger, run: &Run, allocations: &mut [NodeAllocation]) {
    let open = views::open_allocations(ledger, run.id).into_iter();
    let live: HashMap<_, _> = open
        .map(|allocation| (&allocation.id, allocation))
        .collect();
    for allocation in allocations {
        if let Some(live) = live.get(&allocation.id) {
            for (gpu, live) in allocation.gpus.iter_mut().zip(&live.gpus) {
                gpu.meter = live.meter;
            }
        }
    }
}

async fn show_job(
    server: Arc<Server>,
    caller: Caller,
    ShowJob { job }: ShowJob,
) -> Result<Option<RunReport>, ApiError> {
    let reader = Arc::clone(&server);
    let found = blocking(move || reader.history.latest_run(job)).await?;
    if let Some((run, _)) = &found
        && !caller.is_admin
        && run.job.uid != caller.uid
    {
        return Err(ApiError::denied(format!(
            "job {job} belongs to another user"
        )));
    }
    Ok(reports_of(&server, Vec::from_iter(found)).await?.pop())
}

async fn list_jobs(
    server: Arc<Server>,
    caller: Caller,
    ListJobs { filter, limit }: ListJobs,
) -> Result<Vec<RunReport>, ApiError> {
    let reader = Arc::clone(&server);
    let runs = blocking(move || reader.history.runs(&filter, caller.visible_uid(), limit)).await?;
    reports_of(&server, runs).await
}
