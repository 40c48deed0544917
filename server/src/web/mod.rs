//! The web page: its files, its sessions, and the calls that only it needs.

mod charts;
mod files;
mod gres;
mod login;
mod samples;
mod sessions;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use api::calls::web::{
    JobPage, JobRow, ListAccounts, ListBranches, ProfileName, SearchJobs, ShowViewer, Viewer,
};
use axum::Router;
use axum::middleware::map_response;
use axum::routing::post;
use host::system::user_name;
use ledger::Ledger;
use libpower::profile::ProfileId;
use tokio::sync::Semaphore;

use crate::engine::Fault;
use crate::http::{Caller, Routes, blocking};
use crate::jobs::reports_of;
use crate::store::search::{RunSearch, SEARCHED_RUNS};
use crate::{Server, accounts};

pub use login::session_user;

const MOST_JOBS: u32 = 200;

/// Anyone may search, and the hooks need the other blocking threads.
static SEARCH_TURN: Semaphore = Semaphore::const_new(1);

#[derive(Default)]
pub struct Web {
    links: sessions::Tickets,
    sessions: sessions::Tickets,
    gres: gres::LastCheck,
}

pub fn routes() -> Router<Arc<Server>> {
    files::routes()
        .route("/web/login", post(login::log_in))
        .route("/web/logout", post(login::log_out))
        .layer(map_response(files::confine))
        .call(login::make_link)
        .call(show_viewer)
        .call(charts::show_power)
        .call(charts::show_job_draw)
        .call(
            |server, _, ListBranches {}| async move { server.engine.read(Ledger::branches).await },
        )
        .call(search_jobs)
        .call(gres::check)
        .call(list_accounts)
}

pub fn start(server: &Arc<Server>) {
    tokio::spawn(charts::record(Arc::clone(server)));
}

async fn show_viewer(_: Arc<Server>, caller: Caller, _: ShowViewer) -> Result<Viewer, Fault> {
    let profiles = ProfileId::named().map(|(id, _)| ProfileName {
        id,
        name: id.to_string(),
    });
    Ok(Viewer {
        profiles: profiles.collect(),
        user: blocking(move || user_name(caller.uid)).await,
        is_admin: caller.is_admin,
    })
}

async fn search_jobs(
    server: Arc<Server>,
    caller: Caller,
    call: SearchJobs,
) -> Result<JobPage, Fault> {
    let limit = call.limit.min(MOST_JOBS);
    let search = RunSearch {
        text: call.text,
        state: call.state,
        owner: (!caller.is_admin).then_some(caller.uid),
        offset: call.offset,
        limit: limit + 1,
    };
    let (turn, reader) = (SEARCH_TURN.acquire().await, Arc::clone(&server));
    let mut runs = blocking(move || {
        let _turn = turn;
        reader.history.search(&search)
    })
    .await?;
    let has_more = runs.len() > limit as usize;
    runs.truncate(limit as usize);
    let rows = reports_of(&server, runs)
        .await?
        .into_iter()
        .map(|mut job| JobRow {
            gpus: std::mem::take(&mut job.gpus).len(),
            job,
        });
    Ok(JobPage {
        jobs: rows.collect(),
        has_more,
        searched_runs: SEARCHED_RUNS,
    })
}

async fn list_accounts(
    server: Arc<Server>,
    _: Caller,
    _: ListAccounts,
) -> Result<BTreeSet<String>, Fault> {
    accounts::refresh(&server, Duration::ZERO).await?;
    let known = |ledger: &Ledger, _| {
        let pools = ledger.pools();
        let bound = pools.iter().flat_map(|(_, pool)| &pool.accounts);
        pools.account_tree.keys().chain(bound).cloned().collect()
    };
    server.engine.read(known).await
}
