//! The calls behind a form and its confirmation. Neither changes anything.

use api::calls::web::{Planned, Preview, PreviewChange, ShowSettings, Subject};
use ledger::{Actor, AdminCommand, Refusal, views};

use crate::Server;
use crate::auth::Caller;
use crate::auth::pass::check_admin;
use crate::blocking::blocking;
use crate::routes::admin::refuse_under_dps;
use crate::routes::call::Reply;
use crate::routes::reading;

pub async fn show_settings(
    server: &Server,
    caller: Caller,
    call: ShowSettings,
) -> Reply<ShowSettings> {
    let settings = server.engine.read(move |ledger, _| match call.subject {
        Subject::Job(job) => Ok(vec![views::job_setting(ledger, job, caller.visible_uid())?]),
        Subject::Nodes(nodes) => views::node_settings(ledger, &nodes),
    });
    Ok(settings.await??)
}

/// Makes the change on a copy of the ledger, so that it is judged exactly as the real one will be.
pub async fn preview(server: &Server, caller: Caller, call: PreviewChange) -> Reply<PreviewChange> {
    refuse_under_dps(server)?;
    let (planned, owner) = (call.planned, caller.visible_uid());
    let job = match planned {
        Planned::Set {
            subject: Subject::Job(job),
            ..
        } => Some(job),
        _ => check_admin(caller.is_admin).map(|()| None)?,
    };
    let copied = reading::read(server, caller, move |ledger, privacy, now| {
        if let Some(job) = job {
            views::job_setting(ledger, job, owner)?;
        }
        Ok((ledger.snapshot(), privacy, now))
    });
    let (mut before, privacy, now) = copied.await?;
    let preview = blocking(move || {
        before.replan(now);
        let (mut after, actor) = (before.snapshot(), Actor { name: "", now });
        let mut doubts = Vec::new();
        let mut operation = match planned {
            Planned::SteeringOff => {
                let losses = views::losses_without_steering(&before);
                return Ok(Preview { losses, doubts });
            }
            Planned::Assign(share) => after.assign(&share, None, actor)?.operation,
            Planned::Set { subject, change } => {
                let nodes = match &subject {
                    Subject::Job(job) => views::nodes_of_job(&before, *job),
                    Subject::Nodes(nodes) => nodes.clone(),
                };
                doubts.extend(
                    change
                        .iter()
                        .flat_map(|it| views::doubts(&before, &nodes, it)),
                );
                let command = match subject {
                    Subject::Job(job) => AdminCommand::SetJob { job, change, owner },
                    Subject::Nodes(nodes) => AdminCommand::SetNodes { nodes, change },
                };
                after.apply(command, actor)?
            }
        };
        after.replan(now);
        operation.losses = views::losses(&before, &after);
        privacy.redact_operation(&mut operation);
        Ok::<_, Refusal>(Preview {
            losses: operation.losses,
            doubts,
        })
    });
    Ok(preview.await?)
}
