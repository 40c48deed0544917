//! The calls about jobs. A user sees and changes only their own.

use std::collections::HashMap;
use std::ops::ControlFlow::{Break, Continue};

use api::calls::{EndJob, ListJobs, SetJob, ShowJob, StartJob};
use ledger::{AdminCommand, Ledger, Observation, Refusal, views};
use libpower::allocation::NodeAllocation;
use libpower::protocol::admission::Admission;
use libpower::run::{Run, RunReport};

use super::admin::apply;
use super::call::Reply;
use super::{accounts, reading};
use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;
use crate::error::ApiError;
use crate::store::StoredRun;

pub async fn start(server: &'static Server, _: Caller, call: StartJob) -> Reply<StartJob> {
    let cluster = call.start.job.cluster.as_deref();
    server.auth.cluster.refuse_another(cluster)?;
    let engine = &server.engine;
    // Most jobs wait for the ledger only this once.
    let first_try = engine.change(|state, now| {
        Ok(match accounts::doubts_about(&state.ledger, &call.start) {
            None => Break(state.ledger.admit(call.start, now)),
            Some(doubts) => Continue((call.start, doubts)),
        })
    });
    let admission = match first_try.await? {
        Break(admission) => admission,
        Continue((start, doubts)) => {
            let awaits_account = accounts::refresh_for(server, doubts).await;
            let admission = engine.change(|state, now| Ok(state.ledger.admit(start, now)));
            let mut admission = admission.await?;
            // A batch job is then requeued, and its account is known at its next start.
            if awaits_account && let Admission::Refused { for_good, .. } = &mut admission {
                *for_good = false;
            }
            admission
        }
    };
    server.queue.notice_change();
    Ok(admission)
}

pub async fn set(server: &Server, caller: Caller, call: SetJob) -> Reply<SetJob> {
    let SetJob { job, change } = call;
    let owner = caller.visible_uid();
    let privacy = reading::read(server, caller, |_, privacy, _| Ok(privacy)).await?;
    // Another user's job gets the same answer as one that does not exist.
    if privacy.hides_text(&format!("job {job}")) {
        return Err(Refusal(format!("you have no job {job} that is running on a GPU")).into());
    }
    let command = AdminCommand::SetJob { job, change, owner };
    let mut operation = apply(server, caller, command).await?;
    privacy.redact_operation(&mut operation);
    Ok(operation)
}

pub async fn end(server: &Server, _: Caller, call: EndJob) -> Reply<EndJob> {
    server
        .auth
        .cluster
        .refuse_another(call.job.cluster.as_deref())?;
    server.queue.notice_change();
    server.engine.observe(Observation::JobEnded(call.job)).await
}

/// The reports of stored runs, with the latest telemetry of those that are running.
pub async fn reports_of(
    server: &Server,
    mut runs: Vec<StoredRun>,
) -> Result<Vec<RunReport>, ApiError> {
    let refreshed = server.engine.read(move |ledger, now| {
        for (run, allocations) in &mut runs {
            copy_live_totals(ledger, run, allocations);
        }
        (runs, now)
    });
    let (runs, now) = refreshed.await?;
    let runs = runs.into_iter();
    let reports = runs.map(move |(run, allocations)| RunReport::new(run, allocations, now));
    Ok(blocking(|| reports.collect()).await)
}

/// A running job's totals change with every report, so only the ledger has the latest.
fn copy_live_totals(ledger: &Ledger, run: &Run, allocations: &mut [NodeAllocation]) {
    let open = views::open_allocations(ledger, run.id);
    let live: HashMap<_, _> = open.map(|live| (&live.id, live)).collect();
    for allocation in allocations {
        if let Some(live) = live.get(&allocation.id) {
            for (gpu, live) in allocation.gpus.iter_mut().zip(&live.gpus) {
                gpu.totals = live.totals;
            }
        }
    }
}

pub async fn show(server: &'static Server, caller: Caller, call: ShowJob) -> Reply<ShowJob> {
    let found =
        blocking(move || server.history.latest_run(call.job, call.only_latest_period)).await?;
    if let Some((run, _)) = &found
        && !caller.is_admin
        && run.job.uid != caller.uid
    {
        if server.auth.cluster.has_private_jobs() {
            return Ok(None);
        }
        let why = format!("job {} belongs to another user", call.job);
        return Err(ApiError::denied(why));
    }
    Ok(reports_of(server, Vec::from_iter(found)).await?.pop())
}

pub async fn list(server: &'static Server, caller: Caller, call: ListJobs) -> Reply<ListJobs> {
    let owner = caller.visible_uid();
    let runs = blocking(move || {
        server
            .history
            .runs(&call.filter, owner, call.offset, call.limit)
    })
    .await?;
    reports_of(server, runs).await
}
