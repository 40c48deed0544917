//! Answers `gpupower report` from the ledger and the history together.

use std::sync::Arc;

use api::calls::ShowUsage;
use host::system::now;
use libpower::usage::{Usage, UsageReport};
use tokio::sync::Semaphore;

use crate::Server;
use crate::engine::{Fault, State};
use crate::http::{Caller, blocking};

/// Anyone may ask for a report, and the hooks need the other blocking threads.
static TURNS: Semaphore = Semaphore::const_new(2);

pub async fn report(
    server: Arc<Server>,
    caller: Caller,
    ShowUsage { by, window }: ShowUsage,
) -> Result<UsageReport, Fault> {
    let turn = TURNS.acquire().await;
    let reader = Arc::clone(&server);
    // Both are read between two batches, so that a job that ends meanwhile is in exactly one.
    let begin = move |state: &mut State, ()| {
        let (owner, now) = ((!caller.is_admin).then_some(caller.uid), now());
        let mut usage = Usage::new(by, window, owner);
        state.ledger.add_running_jobs(&mut usage, now);
        usage.add_idle(&state.idle.so_far(state.ledger.installed_gpus(), now));
        reader.history.snapshot().map(|history| (usage, history))
    };
    let (mut usage, history) = server.engine.change_then(|_, _| Ok(()), begin).await??;
    let add_up = move || {
        let _turn = turn;
        history.add_to(&mut usage).map(|()| usage.finish())
    };
    let mut report = blocking(add_up).await?;
    if server
        .engine
        .read(|ledger, _| ledger.counts_modules())
        .await?
    {
        let notice = "on Grace nodes the energy is the whole module's, with its CPU and memory, counted once";
        report.notices.push(notice.to_owned());
    }
    if let Some(retention) = server.config.history.retention
        && now().since(window.from) > retention.0
    {
        report.notices.push(format!(
            "what ended more than {retention} ago is left out, because history.retention deletes \
             it"
        ));
    }
    Ok(report)
}
