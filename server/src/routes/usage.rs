//! Answers `gpupower report` from the ledger and the history together.

use api::calls::ShowUsage;
use host::system::now;
use ledger::views;
use libpower::usage::Usage;
use tokio::sync::Semaphore;

use super::call::Reply;
use crate::Server;
use crate::auth::Caller;
use crate::blocking::blocking;

/// Anyone may ask for a report, and the hooks need the other blocking threads.
static USAGE_QUERIES: Semaphore = Semaphore::const_new(2);

pub async fn report(server: &'static Server, caller: Caller, call: ShowUsage) -> Reply<ShowUsage> {
    let permit = USAGE_QUERIES.acquire().await;
    let engine = &server.engine;
    let history = blocking(|| server.history.snapshot()).await?;
    // The ledger and the history are read at one moment, so that each job is in exactly one.
    let begun = engine.change_then(
        |_, _| Ok(()),
        move |state, ()| {
            let now = now();
            let idle = state.idle.so_far(views::installed_gpus(&state.ledger), now);
            history
                .take_now()
                .map(|()| (state.ledger.snapshot(), history, idle, now))
        },
    );
    let (ledger, history, idle, taken) = begun.await??;
    let counts_modules = views::counts_modules(&ledger);
    let mut report = blocking(move || {
        let _permit = permit;
        let mut usage = Usage::new(call.by, call.window, caller.visible_uid());
        views::add_running_jobs(&ledger, &mut usage, taken);
        drop(ledger);
        usage.add_idle(&idle);
        history.add_to(&mut usage).map(|()| usage.finish())
    })
    .await?;
    if counts_modules {
        let notice = "on Grace nodes the energy is the whole module's, with its CPU and memory, counted once";
        report.notices.push(notice.to_owned());
    }
    if let Some(retention) = server.config.history.retention
        && now().since(call.window.from) > retention.0
    {
        report.notices.push(format!(
            "what ended more than {retention} ago is left out, because history.retention deletes \
             it"
        ));
    }
    Ok(report)
}
