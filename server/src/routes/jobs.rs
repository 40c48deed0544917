//! The calls that start, change and end jobs. A user changes only their own.

use std::ops::ControlFlow::{Break, Continue};

use api::calls::{EndJob, SetJob, StartJob};
use ledger::{AdminCommand, Observation, Refusal};
use libpower::protocol::admission::Admission;

use super::admin::apply;
use super::call::Reply;
use super::{accounts, reading};
use crate::Server;
use crate::auth::Caller;
use crate::tasks::endings;

pub async fn start(server: &'static Server, _: Caller, call: StartJob) -> Reply<StartJob> {
    let cluster = call.start.job.cluster.as_deref();
    server.auth.cluster.refuse_another(cluster)?;
    let (job, lacks_qos) = (call.start.job.id, call.start.job.qos.is_none());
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
    if lacks_qos && admission == Admission::Admitted {
        server.qos_lookup.add(job);
    }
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
    if call.has_failed {
        endings::mark_failed(server, call.job.clone()).await?;
    } else {
        server.endings.add(call.job.clone());
    }
    server.engine.observe(Observation::JobEnded(call.job)).await
}
