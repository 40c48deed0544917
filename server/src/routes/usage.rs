//! Answers `gpupower report` from the ledger and the history together.

use api::calls::{CompareRuns, ShowPilot, ShowUsage};
use host::system::now;
use ledger::{Ledger, views};
use libpower::accounts::AccountTree;
use libpower::report::ComparisonReport;
use libpower::units::Timestamp;
use libpower::usage::{Findings, Grouping, IdleStretch, Pilot, Usage};
use tokio::sync::Semaphore;

use super::accounts;
use super::call::Reply;
use crate::Server;
use crate::auth::Caller;
use crate::blocking::{blocking, blocking_limited};
use crate::error::ApiError;
use crate::store::{HistorySnapshot, StoreError};
use crate::tasks::{endings, qos};

/// Anyone may ask for a report, and the hooks need the other blocking threads.
static USAGE_QUERIES: Semaphore = Semaphore::const_new(2);

/// The ledger and the history at one moment, so that each allocation is in exactly one.
pub struct Moment {
    pub ledger: Ledger,
    pub history: HistorySnapshot,
    /// The idle energy that is not stored yet.
    idle: IdleStretch,
    pub now: Timestamp,
}

pub async fn read_together<R: Send + 'static>(
    server: &'static Server,
    read: impl FnOnce(Moment) -> Result<R, StoreError> + Send + 'static,
) -> Result<R, ApiError> {
    let permit = USAGE_QUERIES.acquire().await;
    let history = blocking(|| server.history.snapshot()).await?;
    let begun = server.engine.change_then(
        |_, _| Ok(()),
        move |state, ()| {
            let now = now();
            let idle = state.idle.so_far(views::installed_gpus(&state.ledger), now);
            let ledger = state.ledger.snapshot();
            history.take_now().map(|()| Moment {
                ledger,
                history,
                idle,
                now,
            })
        },
    );
    let moment = begun.await??;
    let answer = blocking(move || {
        let _permit = permit;
        read(moment)
    });
    Ok(answer.await?)
}

pub async fn report(server: &'static Server, caller: Caller, call: ShowUsage) -> Reply<ShowUsage> {
    let query = call.query;
    if query.groups_by(Grouping::Qos) {
        qos::look_up(server).await;
    }
    let mut tree = AccountTree::new();
    if query.account.is_some() || query.groups_by(Grouping::Account) {
        tree = accounts::tree(server, caller).await?;
    }
    let newer_keys = [
        Grouping::Qos,
        Grouping::Partition,
        Grouping::Model,
        Grouping::Cap,
    ];
    let needs_new_labels = query.with_waste || newer_keys.into_iter().any(|by| query.groups_by(by));
    let report = read_together(
        server,
        move |Moment {
                  ledger,
                  history,
                  idle,
                  now,
              }| {
            let counts_modules = views::counts_modules(&ledger);
            let mut usage = Usage::new(query, caller.visible_uid(), tree, &history.tariffs()?);
            views::add_running_jobs(&ledger, &mut usage, now);
            drop(ledger);
            usage.add_idle(&idle);
            history.add_to(&mut usage)?;
            let mut report = usage.finish();
            if counts_modules {
                report.notices.push(
                    "on Grace nodes the energy is the whole module's, with its CPU and \
                     memory, counted once"
                        .to_owned(),
                );
            }
            if needs_new_labels && history.has_old_labels()? {
                report.notices.push(
                    "the server is still reading the jobs from before its upgrade, so some \
                     lack their names or their waste here; ask again in a few minutes"
                        .to_owned(),
                );
            }
            Ok(report)
        },
    );
    let mut report = report.await?;
    if let Some(retention) = server.config.history.retention
        && now().since(report.since_ms) > retention.0
    {
        report.notices.push(format!(
            "what ended more than {retention} ago is left out, because history.retention deletes \
             it"
        ));
    }
    Ok(report)
}

pub async fn pilot(server: &'static Server, caller: Caller, call: ShowPilot) -> Reply<ShowPilot> {
    let owner = caller.visible_uid();
    let report = read_together(server, move |moment| {
        let mut pilot = Pilot::new(call.window);
        for run in views::runs_with_gpus(&moment.ledger) {
            if owner.is_none_or(|owner| owner == run.job.uid) {
                for allocation in views::open_allocations(&moment.ledger, run.id) {
                    let (time, findings) = Findings::of(allocation, moment.now);
                    pilot.add(run.id, time, &findings);
                }
            }
        }
        moment.history.finish_pilot(pilot, owner)
    });
    report.await
}

pub async fn compare(
    server: &'static Server,
    caller: Caller,
    call: CompareRuns,
) -> Reply<CompareRuns> {
    endings::look_up(server).await;
    let accounts = match call.filter.account {
        Some(_) => accounts::tree(server, caller).await?,
        None => AccountTree::new(),
    };
    blocking_limited(&USAGE_QUERIES, move || {
        let (runs, has_more) =
            server
                .history
                .runs_to_compare(&call.filter, caller.visible_uid(), &accounts)?;
        let mut report = ComparisonReport::of(runs);
        if has_more {
            report.notices.push(
                "only the newest runs were compared; narrow the report with --since, --user \
                 or --account"
                    .to_owned(),
            );
        }
        Ok(report)
    })
    .await
}
